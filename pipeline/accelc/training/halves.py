"""Cuts a graph that computes outputs and gradients at once into its forward and its backward pass."""

from collections.abc import Iterable
from functools import partial

import onnx_ir as ir

from accelc.graph.tidy import sweep
from accelc.graph.transposes import inverse
from accelc.runtime.runner import NEXT
from accelc.runtime.training.passes import GRADIENT, SAVED
from accelc.runtime.training.recipe import WEIGHT

_VIEWS = ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_CHANNELS_LAST = (0, 2, 3, 1)


def keep_forward(model: ir.Model, channels_last: bool = False) -> None:
    """What the backward pass needs becomes state. With `channels_last`, images are saved in that order."""
    graph, (saved, images) = model.graph, _saved(model.graph, channels_last)
    outputs = [value for value in graph.outputs if not _is_gradient(value)]
    for number, value in enumerate(saved):
        node = (
            ir.node("Transpose", [value], {"perm": _CHANNELS_LAST}) if value in images else ir.node("Identity", [value])
        )
        graph.append(node)
        outputs.append(_like(value, node.outputs[0], f"{NEXT}{SAVED}{number}", value in images))
    _keep(model, outputs)


def keep_backward(model: ir.Model, channels_last: bool = False) -> None:
    graph, (saved, images) = model.graph, _saved(model.graph, channels_last)
    outputs = [value for value in graph.outputs if _is_gradient(value)]
    graph.outputs[:] = outputs
    for number, value in enumerate(saved):
        graph.inputs.append(given := _like(value, ir.Value(), f"{SAVED}{number}", value in images))
        if value in images:
            graph.insert_before(graph[0], node := ir.node("Transpose", [given], {"perm": inverse(_CHANNELS_LAST)}))
            given = _like(value, node.outputs[0], f"{SAVED}{number}/image", False)
        value.replace_all_uses_with(given)
    _keep(model, outputs)


forward_by_channels = partial(keep_forward, channels_last=True)
backward_by_channels = partial(keep_backward, channels_last=True)


def _is_gradient(value: ir.Value) -> bool:
    return str(value.name).startswith(GRADIENT)


def _saved(graph: ir.Graph, channels_last: bool) -> tuple[list[ir.Value], set[ir.Value]]:
    """In one order for both passes. Weights and views are never saved, since the backward pass has them for nothing."""
    forward = _ancestors(value for value in graph.outputs if not _is_gradient(value))
    varying = {value for value in graph.inputs if not str(value.name).startswith(WEIGHT)}
    images: set[ir.Value] = set()
    for node in graph:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        result = node.outputs[0]
        follows_image = any(value in images and value.shape == result.shape for value in node.inputs if value)
        if channels_last and result.shape and len(result.shape) == 4 and (follows_image or "Conv" in node.op_type):
            images.add(result)

    def is_saved(value: ir.Value) -> bool:
        if (node := value.producer()) is None:
            return value in varying and not _is_gradient(value)
        return value in varying and value in forward and node.op_type not in _VIEWS

    needed = _ancestors(filter(_is_gradient, graph.outputs), stop=set(filter(is_saved, varying)))
    in_order = (*graph.inputs, *(value for node in graph for value in node.outputs))
    return [value for value in in_order if value in needed and is_saved(value)], images


def _ancestors(values: Iterable[ir.Value], stop: Iterable[ir.Value] = ()) -> set[ir.Value]:
    pending, ends = list(values), set(stop)
    found = set(pending)
    while pending:
        if (value := pending.pop()) not in ends and (node := value.producer()):
            new = set(filter(None, node.inputs)) - found
            found |= new
            pending += new
    return found


def _like(value: ir.Value, new: ir.Value, name: str, is_turned: bool) -> ir.Value:
    assert value.shape is not None
    new.name, new.type = name, value.type
    new.shape = ir.Shape([value.shape[axis] for axis in _CHANNELS_LAST] if is_turned else value.shape)
    return new


def _keep(model: ir.Model, outputs: list[ir.Value]) -> None:
    model.graph.outputs[:] = outputs
    sweep(model)
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.uses()]
