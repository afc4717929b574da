"""A PyTorch module in training mode."""

import copy
import io
import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.jit._trace import TopLevelTracedModule
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.tensors import Arrays
from accelc.runtime.training.check import batch_of
from accelc.runtime.training.recipe import SEED, Training
from accelc.runtime.training.step import rows_in
from accelc.sources.framework import model_errors
from accelc.sources.layouts import BATCH, Layout
from accelc.sources.pytorch.model import TorchModel
from accelc.sources.samples import plain_inputs
from accelc.training.frameworks.torch_devices import steady_loss
from accelc.training.frameworks.torch_objects import Loss, groups_of, own_loss
from accelc.training.frameworks.torch_steps import TorchReference
from accelc.training.frameworks.traced import Traced
from accelc.training.network import DETACH, Network, OwnLoss, as_for_training
from accelc.training.options import TrainingOptions
from accelc.training.reference import StepPlan


class TorchTraining:
    """Works on a copy, so that a live model is left as it was."""

    def __init__(self, source: TorchModel) -> None:
        self.source = copy.copy(source)
        self._loss: Loss | None = None
        self._live_names = {id(weight): name for name, weight in source.module.named_parameters()}
        with model_errors("The model cannot be copied for training"):
            self.source.module = self._module = _copy_of(source.module)
        if isinstance(self._module, torch.fx.GraphModule | TopLevelTracedModule):
            message = "This model's mode was settled when it was saved, so any batch norm and dropout stay in that."
            warnings.warn(message, AccelcWarning, 2)
        else:
            _start_training(self._module)
        state = self._module.state_dict()
        self._weights = {name: tensor.numpy(force=True).copy() for name, tensor in state.items()}
        self._parameters = tuple(name for name, item in self._module.named_parameters() if item.requires_grad)

    def completed(self, options: TrainingOptions) -> TrainingOptions:
        if isinstance(options.optimizer, str) and options.has_own_optimizer:
            raise InputError("--optimizer model is for Keras, whose models hold their optimiser.")
        return (
            replace(options, groups=groups_of(options.optimizer, self._live_names))
            if options.has_own_optimizer
            else options
        )

    def own_loss(self, loss: Loss, shape: tuple[int, ...]) -> OwnLoss:
        self._loss = loss
        return own_loss(loss, shape)

    def network(self, layout: Layout, example: Arrays) -> Network:
        module = self._module
        names: dict[int, str] = {}
        state = module.state_dict(keep_vars=True)
        aliases = {name: first for name, item in state.items() if (first := names.setdefault(id(item), name)) != name}
        norms: dict[str, Any] = {name: part for name, part in module.named_modules() if _is_learning_norm(part)}
        momenta = {names[id(part.running_mean)]: _momentum(name, part) for name, part in norms.items()}
        try:
            for part in norms.values():
                part.eval()  # it is exported as for inference, and `momenta` has it train
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                with model_errors("The model itself fails in training mode"), (padding := NotingPadding()):
                    self.source.outputs({name: torch.tensor(array) for name, array in example.items()})
                conversion = self.source.exported(self._marked_outputs, layout, example)
        finally:
            for part in norms.values():
                part.train()
        return Network(
            as_for_training(conversion.model, conversion.parameters),
            self._weights,
            self._parameters,
            momenta,
            counters={names[id(part.num_batches_tracked)]: names[id(part.running_mean)] for part in norms.values()},
            aliases=aliases,
            padding_rows={
                name: padding.rows[item.data_ptr()] for name, item in state.items() if item.data_ptr() in padding.rows
            },
        )

    def reference(self, network: Network, plan: StepPlan) -> TorchReference:
        return TorchReference(self._module.state_dict(keep_vars=True), self.source.outputs, plan, own_loss=self._loss)

    def takes_gradients(self, layout: Layout) -> bool:
        with (noted := _NotingAutograd()), suppress(Exception), torch.random.fork_rng(devices=[]), torch.enable_grad():
            self.source.outputs({name: torch.tensor(array) for name, array in plain_inputs(layout).items()})
        return noted.was_called

    def _marked_outputs(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        is_scripted = any(isinstance(part, torch.jit.ScriptModule) for part in self._module.modules())
        with nullcontext() if is_scripted else MarkingDetached():
            return self.source.outputs(tensors)


class MarkingDetached(TorchFunctionMode):
    """The exporter forgets `detach` and `no_grad`, which change no value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
            return result
        is_new = all(result is not argument for argument in args)
        if func in (torch.Tensor.detach, torch.detach) or (is_new and not torch.is_grad_enabled()):
            return torch.onnx.ops.symbolic(DETACH, [result], dtype=result.dtype, shape=result.shape, version=1)
        return result


class _NotingAutograd(TorchFunctionMode):
    was_called = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_called |= func is torch.autograd.grad
        return func(*args, **(kwargs or {}))


class NotingPadding(TorchDispatchMode):
    """The exporter also forgets which row of an embedding gets no gradient."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.embedding.default and len(args) > 2 and args[2] >= 0:
            self.rows[args[0].data_ptr()] = args[2]
        return func(*args, **(kwargs or {}))


def trace(source: TorchModel, feeds: Arrays, training: Training | None) -> Traced:
    """`feeds` may lack inputs that no output depends on, and may hold more than inputs."""
    module = TorchTraining(source).source if training else source
    layout = Layout(source.inputs).resized({BATCH: rows_in(feeds)})
    tensors = {name: torch.tensor(feeds.get(name, array)) for name, array in plain_inputs(layout).items()}
    given = {name: tensor for name, tensor in tensors.items() if name in feeds}
    state = dict(module.module.named_parameters()) | dict(module.module.named_buffers())
    arrays = {name: tensor.numpy(force=True).copy() for name, tensor in state.items()}
    names: list[str] = []

    def flat(*_: torch.Tensor) -> tuple[torch.Tensor, ...]:  # the tracer knows its arguments wherever they turn up
        outputs = module.outputs(tensors)
        names[:] = outputs
        return tuple(outputs.values())

    program = io.BytesIO()
    with model_errors("The model cannot be traced"), warnings.catch_warnings(action="ignore"):
        with nullcontext() if training else source.running():
            script = torch.jit.trace(flat, (*given.values(), *state.values()), check_trace=False)  # type: ignore[no-untyped-call]
        torch.jit.save(script, program)
        traced = Traced(program.getvalue(), tuple(given), arrays, tuple(names))
        if training and SEED in training.step_inputs:
            return replace(traced, steady_loss=steady_loss(traced, torch.device("cpu"), batch_of(feeds), training))
    return traced


def _start_training(module: torch.nn.Module) -> None:
    """As a training loop does. The user may have meant a batch norm to stay in eval mode, and so is told."""
    resting = {name: part for name, part in module.named_modules() if module.training and not part.training}
    module.train()
    if woken := [name for name, part in resting.items() if _is_learning_norm(part)]:
        message = f"Batch norm {woken[0]!r} was in eval mode, and will train. To keep it so, override `train`."
        warnings.warn(message, AccelcWarning, 2)


def _copy_of(module: torch.nn.Module) -> torch.nn.Module:
    with torch.no_grad():  # or a copy of TorchScript's parameters would depend on the originals
        twin = copy.deepcopy(module)
    for own, original in zip(twin.parameters(), module.parameters(), strict=True):
        own.requires_grad_(original.requires_grad)
    return twin


def _is_learning_norm(part: Any) -> bool:
    is_norm = isinstance(part, _BatchNorm) or getattr(part, "original_name", "").startswith("BatchNorm")
    return bool(is_norm and part.training and getattr(part, "track_running_stats", False))


def _momentum(name: str, norm: _BatchNorm) -> float:
    if norm.momentum is None:
        raise InputError(
            f"accelc cannot train batch norm {name!r}, whose momentum is None.", "Give it one, such as 0.1."
        )
    return norm.momentum
