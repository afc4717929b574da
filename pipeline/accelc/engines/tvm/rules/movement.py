"""Operators that only move elements. Most become views, and no kernel at all."""

import numpy as np
import onnx_ir as ir

from accelc.engines.tvm.planner import Planner, Rule, require, shape_of
from accelc.engines.tvm.views import View
from accelc.graph.edits import attribute, optional_operand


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
    axes = planner.constant(node.inputs[3]).tolist() if optional_operand(node, 3) else range(len(starts))
    steps = planner.constant(node.inputs[4]).tolist() if optional_operand(node, 4) else [1] * len(starts)
    require(min(steps) > 0)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        view = view.sliced(axis, range(view.shape[axis])[start:end:step])
    planner.views[node.outputs[0]] = view.reshaped(shape_of(node.outputs[0]))


def _split(planner: Planner, node: ir.Node) -> None:
    axis = attribute(node, "axis", 0)
    parts = planner.view(node.inputs[0]).split(axis, [shape_of(value)[axis] for value in node.outputs])
    planner.views.update(zip(node.outputs, parts, strict=True))


def _concat(planner: Planner, node: ir.Node) -> None:
    sources = [planner.view(value) for value in node.inputs]
    largest = max(sources, key=lambda source: source.size)
    axis = attribute(node, "axis")
    order = largest.order if largest.shape[axis] > 1 or axis == 0 else None  # an axis of size 1 counts as outermost
    planner.views[node.outputs[0]], parts = planner.concatenation(node, largest.dtype, order)
    for source, part in zip(sources, parts, strict=True):
        if source.size and source != part:
            planner.map(source, [part])


def _tile(planner: Planner, node: ir.Node) -> None:
    view, repeats = planner.view(node.inputs[0]), planner.constant(node.inputs[1]).tolist()
    split = tuple(size for pair in zip(repeats, view.shape, strict=True) for size in pair)
    repeated = view.reshaped(tuple(size for old in view.shape for size in (1, old))).broadcast(split)
    planner.map(repeated, [planner.place(node.outputs[0], view.order).reshaped(split)])


def _depth_to_space(planner: Planner, node: ir.Node) -> None:
    view, side = planner.view(node.inputs[0]), attribute(node, "blocksize")
    images, channels, height, width = view.shape
    channels //= side**2
    if attribute(node, "mode", "DCR") == "DCR":
        spread = view.reshaped((images, side, side, channels, height, width)).permuted((0, 3, 4, 1, 5, 2))
    else:
        spread = view.reshaped((images, channels, side, side, height, width)).permuted((0, 1, 4, 2, 5, 3))
    planner.map(spread, [planner.place(node.outputs[0], view.order).reshaped(spread.shape)])


VIEWS: dict[str, Rule] = {
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Constant": _constant,
    "Expand": _expand,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
RULES = VIEWS | {"Concat": _concat, "DepthToSpace": _depth_to_space, "Tile": _tile}
