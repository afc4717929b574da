"""Operators that only move elements. Most become views, and no kernel at all."""

import numpy as np
import onnx_ir as ir

from accelc.engines.tvm.planner import Planner, Rule, attribute, is_float, optional_input, require, shape_of
from accelc.engines.tvm.views import View


def _constant(planner: Planner, node: ir.Node) -> None:
    tensor = ir.convenience.get_const_tensor(node.outputs[0])
    assert tensor is not None
    planner.views[node.outputs[0]] = View.of(tensor.numpy())


def _shape(planner: Planner, node: ir.Node) -> None:
    sizes = planner.view(node.inputs[0]).shape[attribute(node, "start") : attribute(node, "end")]
    planner.views[node.outputs[0]] = View.of(np.array(sizes, np.int64))


def _reshape(planner: Planner, node: ir.Node) -> None:
    view, shape = planner.view(node.inputs[0]), shape_of(node.outputs[0])
    planner.views[node.outputs[0]] = (view if view.can_reshape(shape) else planner.dense(view)).reshaped(shape)


def _transpose(planner: Planner, node: ir.Node) -> None:
    view = planner.view(node.inputs[0])
    planner.views[node.outputs[0]] = view.permuted(attribute(node, "perm", range(len(view.shape))[::-1]))


def _expand(planner: Planner, node: ir.Node) -> None:
    planner.views[node.outputs[0]] = planner.view(node.inputs[0]).broadcast(shape_of(node.outputs[0]))


def _slice(planner: Planner, node: ir.Node) -> None:
    view = planner.view(node.inputs[0])
    starts, ends = (planner.constant(value).tolist() for value in node.inputs[1:3])
    axes = planner.constant(node.inputs[3]).tolist() if optional_input(node, 3) else range(len(starts))
    steps = planner.constant(node.inputs[4]).tolist() if optional_input(node, 4) else [1] * len(starts)
    require(min(steps) > 0)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        view = view.sliced(axis, range(view.shape[axis])[start:end:step])
    planner.views[node.outputs[0]] = view.reshaped(shape_of(node.outputs[0]))


def _gather(planner: Planner, node: ir.Node) -> None:
    view, axis, indices = planner.view(node.inputs[0]), attribute(node, "axis", 0), planner.constant(node.inputs[1])
    require(indices.size == 1 and -view.shape[axis] <= indices.item() < view.shape[axis])
    index = indices.item() % view.shape[axis]
    planner.views[node.outputs[0]] = view.sliced(axis, range(index, index + 1)).reshaped(shape_of(node.outputs[0]))


def _split(planner: Planner, node: ir.Node) -> None:
    axis = attribute(node, "axis", 0)
    parts = planner.view(node.inputs[0]).split(axis, [shape_of(value)[axis] for value in node.outputs])
    planner.views.update(zip(node.outputs, parts, strict=True))


def _concat(planner: Planner, node: ir.Node) -> None:
    sources = [planner.view(value) for value in node.inputs]
    largest = max(sources, key=lambda source: source.size)
    order = largest.order if largest.shape[attribute(node, "axis")] > 1 else None
    planner.views[node.outputs[0]], parts = planner.concatenation(node, largest.dtype, order)
    for source, part in zip(sources, parts, strict=True):
        if source.size and source != part:
            planner.map(source, [part])


def _resize(planner: Planner, node: ir.Node) -> None:
    """Nearest neighbours by whole factors: a copy of a view that repeats each element."""
    view, shape = planner.view(node.inputs[0]), shape_of(node.outputs[0])
    rounding = (
        attribute(node, "coordinate_transformation_mode", "half_pixel"),
        attribute(node, "nearest_mode", "round_prefer_floor"),
    )
    require(is_float(node.inputs[0]) and attribute(node, "mode", "nearest") == "nearest")
    require(rounding in (("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")))
    require(all(new % old == 0 for new, old in zip(shape, view.shape, strict=True)))
    if (scales := optional_input(node, 2)) is not None:
        require(not np.any(planner.constant(scales) % 1))
    split = tuple(size for new, old in zip(shape, view.shape, strict=True) for size in (old, new // old))
    repeated = view.reshaped(tuple(size for old in view.shape for size in (old, 1))).broadcast(split)
    resized = planner.place(node.outputs[0], view.order)
    planner.map(repeated, [resized.reshaped(split)])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Concat": _concat,
    "Constant": _constant,
    "Expand": _expand,
    "Gather": _gather,
    "Resize": _resize,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
