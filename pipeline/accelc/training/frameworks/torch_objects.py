"""PyTorch's own optimisers and losses, as parts of a compiled step."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from accelc.runtime.errors import AccelcWarning, InputError, message_of
from accelc.runtime.tensors import TensorSpec, format_shape
from accelc.runtime.training.recipe import LABELS, Group, Optimizer
from accelc.sources.layouts import InputAxis, Layout, ModelInput
from accelc.sources.pytorch.exporter import export_module
from accelc.training.network import OUTPUT, OwnLoss, as_for_training

_KINDS: dict[type, Optimizer] = {optim.SGD: "sgd", optim.Adam: "adam", optim.AdamW: "adamw", optim.RMSprop: "rmsprop"}
_LACKING = ("amsgrad", "centered", "dampening", "maximize")
_USE_THE_BACKEND = 'torch.compile(model, backend="accelc") works with any optimiser.'

Loss = Callable[[Tensor, Tensor], Tensor]


def groups_of(optimizer: object, names: Mapping[int, str]) -> tuple[Group, ...]:
    """`names` has the model's weights, by their `id`."""
    if not isinstance(optimizer, optim.Optimizer) or type(optimizer) not in _KINDS:
        known = ", ".join(kind.__name__ for kind in _KINDS)
        raise InputError(f"A compiled step cannot take {type(optimizer).__name__}, only {known}.", _USE_THE_BACKEND)
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise InputError("A compiled step cannot call the optimiser's hooks.", _USE_THE_BACKEND)
    if optimizer.state:
        warnings.warn("The optimiser has taken steps, and the compiled one starts anew.", AccelcWarning, 2)
    return tuple(_group(_KINDS[type(optimizer)], settings, names) for settings in optimizer.param_groups)


def _group(kind: Optimizer, settings: Mapping[str, Any], names: Mapping[int, str]) -> Group:
    if lacking := next((name for name in _LACKING if settings.get(name)), None):
        raise InputError(f"A compiled step cannot honour the optimiser's {lacking}.", _USE_THE_BACKEND)
    if any(id(weight) not in names for weight in settings["params"]):
        raise InputError(
            "The optimiser has weights that are not this model's.", "Compile the live model that it is for."
        )
    momentum, beta = settings.get("betas") or (settings["momentum"], settings.get("alpha", 0))
    return Group(
        weights=tuple(names[id(weight)] for weight in settings["params"]),
        optimizer="adamw" if settings.get("decoupled_weight_decay") else kind,
        # A scheduler has changed `lr` by now, perhaps to the zero that a warm-up starts from.
        lr=float(settings.get("max_lr") or settings.get("initial_lr", settings["lr"])),
        momentum=float(momentum),
        weight_decay=float(settings["weight_decay"]),
        beta=float(beta),
        epsilon=float(settings.get("eps", 0)),
        nesterov=settings.get("nesterov", False),
    )


def own_loss(loss: Loss, shape: tuple[int, ...]) -> OwnLoss:
    """For a model whose first output has this shape. Its labels are the first of the usual kinds that it takes."""
    problems = []
    for labels, axis in _usual_labels(shape):
        if problem := _refusal(loss, shape, labels):
            problems.append(f"  With {labels.dtype} {format_shape(labels.shape)}: {problem}")
            continue
        example = {OUTPUT: np.full(shape, 0.5, np.float32), LABELS: np.zeros([*map(int, labels.shape)], labels.dtype)}
        layout = Layout(tuple(ModelInput(name, x.dtype, tuple(map(InputAxis, x.shape))) for name, x in example.items()))
        module = loss if isinstance(loss, torch.nn.Module) else torch.nn.Module()
        conversion = export_module(module, lambda given: {"loss": loss(*given.values())}, layout, example)
        return OwnLoss(as_for_training(conversion.model, ()), labels, axis)
    first = f"The loss takes an output of {format_shape(shape)} with none of the usual labels."
    raise InputError("\n".join([first, *problems]), "It is called as loss(output, labels), and must give one number.")


def leaves_of(result: Tensor) -> set[int]:
    """The ids of the tensors in which autograd's way back from it ends."""
    pending: list[Any] = [result.grad_fn] if result.grad_fn else []
    seen = set(pending)
    while pending:
        new = {node for node, _ in pending.pop().next_functions if node} - seen
        seen |= new
        pending += new
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _usual_labels(shape: tuple[int, ...]) -> Iterator[tuple[TensorSpec, int | None]]:
    """Each with the output's axis of classes, if they are classes."""
    axes = (len(shape) - 1, 1) if len(shape) == 3 else (1,)  # a sequence model gives [batch, position, class]
    for axis in (axis for axis in axes if len(shape) > 1 and shape[axis] > 1):
        yield TensorSpec(LABELS, shape[:axis] + shape[axis + 1 :], np.dtype(np.int64)), axis
    for own in dict.fromkeys((shape, shape[:1])):
        yield TensorSpec(LABELS, own, np.dtype(np.float32)), None


def _refusal(loss: Loss, shape: tuple[int, ...], labels: TensorSpec) -> str | None:
    """It is tried on a number of rows that no other axis has, so that nothing is broadcast by chance."""
    rows = max(shape) + 1 if shape[0] in shape[1:] else shape[0]
    output = torch.full((rows, *shape[1:]), 0.5, requires_grad=True)
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*target size")
            value = loss(output, torch.from_numpy(np.ones((rows, *map(int, labels.shape[1:])), labels.dtype)))
            torch.autograd.grad(value.reshape(()), output)
    except Exception as error:  # noqa: BLE001 (it is the answer)
        return f"{type(error).__name__}: {message_of(error)}"
    if leaves_of(value) - {id(output)}:
        raise InputError(
            "The loss reads weights, its own or the model's, and a compiled step would hold them constant there.",
            "Compute it in the model, and give --loss model. An L2 penalty is the optimiser's weight_decay.",
        )
    return None
