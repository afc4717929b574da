"""A graph that `torch.compile` has captured, as an export. Its weights are among its arguments, and so can change."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from accelc.graph.analysis import peak_bytes
from accelc.graph.reference import in_this_process
from accelc.graph.store import save_graph
from accelc.runtime.errors import CheckError, InputError
from accelc.runtime.files import write_arrays
from accelc.runtime.functions import MAIN, only
from accelc.runtime.tensors import Array, Arrays, Sample, Signature, TensorSpec
from accelc.runtime.training.passes import BACKWARD, FORWARD, GRADIENT, WholePass, observed
from accelc.runtime.training.recipe import SEED, WEIGHT, seed_of
from accelc.sources.code_hash import CodeHash
from accelc.sources.export import Export, Function
from accelc.sources.framework import model_errors
from accelc.sources.layouts import InputAxis, Layout, ModelInput
from accelc.sources.pytorch.attention import guard_hidden_rows
from accelc.sources.pytorch.exporter import export_module
from accelc.support.files import File
from accelc.training import symbols
from accelc.training.autodiff import gradients, trace
from accelc.training.frameworks.pytorch import MarkingDetached, NotingPadding
from accelc.training.frameworks.torch_fast_paths import WithoutFastPaths
from accelc.training.frameworks.torch_objects import leaves_of
from accelc.training.frameworks.torch_steps import GivenNoise
from accelc.training.network import as_for_training
from accelc.training.noise import uniform
from accelc.training.reference import nudged, scales_for
from accelc.training.rules.base import StepContext

NEW = "the new "
"""Before an argument's name, the output that the graph has changed it to."""
_TYPES = (torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


@dataclass(frozen=True)
class Result:
    """One of the graph's: a new tensor, which has a name; or else an argument, or a value that the sizes fix."""

    name: str = ""
    value: object = None
    has_gradient: bool = False
    argument: int | None = None
    shape: tuple[int, ...] = ()
    sources: frozenset[int] = frozenset()
    """The places of the arguments that its gradient reaches."""

    @classmethod
    def of(cls, number: int, result: object, arguments: Mapping[int, Tensor]) -> "Result":
        if not isinstance(result, Tensor):
            return cls(value=result)
        place = next((place for place, each in arguments.items() if each is result), None)
        if place is not None:
            return cls(argument=place)
        leaves = leaves_of(result)
        sources = frozenset(place for place, each in arguments.items() if id(each) in leaves)
        return cls(f"result {number}", has_gradient=result.requires_grad, shape=tuple(result.shape), sources=sources)


class CapturedGraph:
    """For arguments of these sizes. Raises `InputError` if it is of a kind that accelc cannot take.

    Attributes:
        names: By its place, the name of each argument that is a tensor. Those of weights begin with `WEIGHT`.
        changed, wanted: The names of those that it changes in place, and of those that get a gradient.
    """

    def __init__(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> None:
        self._module, self._arguments = module, [None if isinstance(each, Tensor) else each for each in arguments]
        given = {place: each for place, each in enumerate(arguments) if isinstance(each, Tensor)}
        if any(tensor.device.type != "cpu" or tensor.layout != torch.strided for tensor in given.values()):
            raise InputError("It takes a tensor that is sparse, or is not on PyTorch's CPU.")
        if module.state_dict():
            raise InputError("It holds weights that are not among its arguments.")
        if module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
            raise InputError(
                "It has activation checkpointing, and accelc would keep every activation. Switch that off."
            )
        self._gives_gradients = torch.is_grad_enabled()
        self._differentiable = {place for place, tensor in given.items() if tensor.requires_grad}
        copies = self._copies(given)
        versions = {place: tensor._version for place, tensor in copies.items()}
        with self._in_pytorch(), (norms := _Norms()), (padding := NotingPadding()):
            results = self._call(copies)
        self._require_supported(list(copies.values()), results)
        statistics = {id(tensor) for pair in norms.statistics for tensor in pair}
        changed = {
            place for place, each in copies.items() if each._version != versions[place] or id(each) in statistics
        }
        if changed & self._differentiable and self._gives_gradients:
            raise InputError("It changes in place a tensor that has a gradient.")
        placeholders = module.graph.find_nodes(op="placeholder")
        self.names = {place: _name(placeholders[place], given[place], place in changed) for place in given}
        self.changed = [self.names[place] for place in sorted(changed)]
        self.results = [Result.of(number, each, copies) for number, each in enumerate(results)]
        is_trained = any(result.has_gradient for result in self.results)
        self.wanted = [self.names[place] for place in sorted(self._differentiable) if is_trained]
        self._given = {self.names[place]: tensor.numpy(force=True) for place, tensor in given.items()}
        by_address = {copies[place].data_ptr(): name for place, name in self.names.items()}
        self._padding_rows = {by_address[at]: row for at, row in padding.rows.items() if at in by_address}

    @cached_property
    def fingerprint(self) -> str:
        """Of what it computes, and not of the values that it was given."""
        digest, modules = (
            CodeHash(),
            [each for each in self._module.modules() if isinstance(each, torch.fx.GraphModule)],
        )
        digest.add([(each.code, [node.target for node in each.graph.nodes]) for each in modules])
        digest.add([getattr(self._module, node.target) for node in self._module.graph.find_nodes(op="get_attr")])
        digest.add([(name, str(array.dtype), array.shape) for name, array in self._given.items()])
        digest.add((self._arguments, self.wanted, torch.__version__))
        return digest.hexdigest()

    def export(self, folder: Path, tolerance: float) -> Export:
        """Raises `CheckError` unless it gives PyTorch's results and gradients on its own arguments."""
        model, draws = self._whole_pass()
        random, names = np.random.default_rng(0), [str(value.name) for value in model.graph.inputs]
        seeds = {GRADIENT + own.name: own.shape for own in self.results if own.has_gradient}
        inputs = {name: np.array(array, order="C") for name, array in self._given.items()} | {SEED: seed_of(1)}
        inputs |= {name: random.standard_normal(shape, np.float32) for name, shape in seeds.items()}
        floats = [name for name, array in self._given.items() if array.dtype.kind == "f"]
        results = [str(value.name) for value in model.graph.outputs]
        seen, *others = (
            self._observed(each, draws, results)
            for each in (inputs, nudged(inputs, floats, 1), nudged(inputs, floats, -1))
        )
        weights = only(inputs, [name for name in names if name.startswith(WEIGHT)])
        sample = Sample(only(inputs, {*names} - weights.keys()), seen | scales_for(seen, others, self._given))
        function = Function(save_graph(model, folder), (sample,), WholePass(state_names=tuple(weights)))
        with in_this_process(function.graph) as loaded:
            if problem := function.driver.check(loaded, weights, function.samples, tolerance).problem:
                raise CheckError(f"Its export does not match PyTorch: {problem.removeprefix('in step 1, ')}.")
        write_arrays(folder / "weights.npz", weights)
        signature = Signature(_specs(model.graph.inputs, sample.inputs), _specs(model.graph.outputs, results))
        pieces = (FORWARD, BACKWARD) * bool(self.wanted)
        return Export({MAIN: function}, signature, File.at(folder / "weights.npz"), peak_bytes(model), pieces=pieces)

    def _whole_pass(self) -> tuple[ir.Model, list[symbols.Dims]]:
        """Also gives the shapes of the random numbers that it draws."""
        norms = _Norms(as_for_inference=True)
        model = self._converted(norms)
        context = StepContext(None, momenta=norms.momenta, padding_rows=self._padding_rows)
        inputs = {name: symbols.Tensor(array.shape, array.dtype, name) for name, array in self._given.items()}
        outputs = trace(model, inputs, context, for_gradients=bool(self.wanted or norms.momenta))
        outputs |= {NEW + name: updates[-1] for name, updates in context.statistics.items()}
        ends = [outputs[result.name] for result in self.results if result.has_gradient]
        seeds = [symbols.Tensor(own.shape, name=GRADIENT + own.name) for own in self.results if own.has_gradient]
        root = symbols.with_gradient(symbols.constant(0), ends, lambda _: seeds)
        found = gradients(root, root, [inputs[name] for name in self.wanted])
        return symbols.emit(outputs | {f"{GRADIENT}{own.name}": each for own, each in found.items()}), context.draws

    def _converted(self, norms: "_Norms") -> ir.Model:
        def outputs(given: dict[str, Tensor]) -> dict[str, Tensor]:
            own = {name: tensor.clone() if name in self.changed else tensor for name, tensor in given.items()}
            norms.names, norms.momenta = {id(tensor): name for name, tensor in own.items()}, {}
            with torch.enable_grad(), MarkingDetached(), norms, WithoutFastPaths():
                results = self._call({place: own[name] for place, name in self.names.items()})
            named = {own.name: each for own, each in zip(self.results, results, strict=True) if own.name}
            return named | {NEW + name: own[name] for name in self.changed}

        axes = {name: tuple(InputAxis(size, kind="fixed") for size in x.shape) for name, x in self._given.items()}
        layout = Layout(tuple(ModelInput(name, x.dtype, axes[name]) for name, x in self._given.items()))
        with self._in_pytorch():
            model = export_module(torch.nn.Module(), outputs, layout, self._given).model
        guard_hidden_rows(model, frozenset())
        return as_for_training(model, ())

    def _observed(self, inputs: Arrays, draws: Sequence[symbols.Dims], names: Sequence[str]) -> dict[str, Array]:
        """PyTorch's own results, with the graph's random numbers."""
        tensors = self._copies(
            {place: torch.from_numpy(np.asarray(inputs[name])) for place, name in self.names.items()}
        )
        by_name = {name: tensors[place] for place, name in self.names.items()}
        with self._in_pytorch():
            with GivenNoise(uniform(number, shape, inputs[SEED]) for number, shape in enumerate(draws)):
                results = {
                    own.name: each for own, each in zip(self.results, self._call(tensors), strict=True) if own.name
                }
            ends = [result.name for result in self.results if result.has_gradient]
            seeds = [torch.from_numpy(inputs[GRADIENT + name]) for name in ends]
            torch.autograd.backward([results[name] for name in ends], seeds) if ends else None
        results |= {NEW + name: by_name[name] for name in self.changed}
        results |= {GRADIENT + name: found for name in self.wanted if (found := by_name[name].grad) is not None}
        if sparse := next((name for name, each in results.items() if each.is_sparse), None):
            raise InputError(f"{sparse.removeprefix(GRADIENT)!r} has a sparse gradient. Drop sparse=True.")
        if lost := next((name for name in results if name not in names and results[name].any()), None):
            raise InputError(f"Its export gives no gradient for {lost.removeprefix(GRADIENT)!r}.")
        shapes = {GRADIENT + name: array for name, array in self._given.items()}
        return observed(
            {name: results[name].numpy(force=True) if name in results else 0 * shapes[name] for name in names}
        )

    def _copies(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        with torch.inference_mode(False):
            return {
                place: each.detach().clone().requires_grad_(place in self._differentiable)
                for place, each in tensors.items()
            }

    def _call(self, tensors: dict[int, Tensor]) -> Sequence[Any]:
        results: Sequence[Any] = self._module(*(tensors.get(place, each) for place, each in enumerate(self._arguments)))
        return results

    @contextmanager
    def _in_pytorch(self) -> Iterator[None]:
        """Leaves the script's random numbers as they were."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._gives_gradients),
            torch.random.fork_rng(devices=[]),
        ):
            with model_errors("It fails in PyTorch itself"), warnings.catch_warnings(action="ignore"):
                yield
            if torch.is_grad_enabled() != self._gives_gradients:
                raise InputError("It switches gradients on or off for the code that follows it.")

    @staticmethod
    def _require_supported(given: Sequence[Tensor], results: Sequence[Any]) -> None:
        tensors = [each for each in results if isinstance(each, Tensor) and all(each is not own for own in given)]
        if odd := next((each.dtype for each in (*given, *tensors) if each.dtype not in _TYPES), None):
            raise InputError(f"It takes or gives {odd}, and accelc's backend computes floats in float32.")
        if not all(each.numel() for each in (*given, *tensors)):
            raise InputError("It takes or gives an empty tensor.")
        memories = {each.untyped_storage().data_ptr() for each in given}
        if any(each.untyped_storage().data_ptr() in memories for each in tensors):
            raise InputError("It gives a view of one of its own arguments.")


class _Norms(TorchFunctionMode):
    """Notes the batch norms that learn, whose changes no version counts. An export has them as for inference."""

    def __init__(self, as_for_inference: bool = False) -> None:
        super().__init__()
        self._as_for_inference = as_for_inference
        self.statistics: list[tuple[Tensor, Tensor]] = []
        self.names: dict[int, str] = {}
        self.momenta: dict[str, float] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS and not kwargs["training"]:  # or the export would switch it on
            return args[0]
        if func is functional.batch_norm and kwargs["training"] and args[1] is not None:
            self.statistics.append(args[1:3])
            if self._as_for_inference:
                self.momenta[self.names[id(args[1])]], kwargs = kwargs["momentum"], kwargs | {"training": False}
        return func(*args, **kwargs)


def _name(placeholder: torch.fx.Node, tensor: Tensor, is_changed: bool) -> str:
    is_weight = isinstance(tensor, torch.nn.Parameter) or "_buffers_" in placeholder.name
    return WEIGHT * (is_weight and tensor.is_floating_point() and not is_changed) + placeholder.name


def _specs(values: Sequence[ir.Value], names: Any) -> tuple[TensorSpec, ...]:
    known = (value for value in values if value.name in names and value.shape is not None and value.dtype)
    return tuple(TensorSpec(str(each.name), each.shape.numpy(), each.dtype.numpy()) for each in known)  # type: ignore[union-attr]
