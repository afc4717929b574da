"""Operators that go through a sequence one element after another.

Relax has running sums and scattering in a form that suits a processor, and no other device. It cannot sort at all.
"""

from math import prod

import onnx_ir as ir

from accelc.graph.edits import attribute

from ...ops import Scan, Scatter, Sort
from ...shapes import Dims
from ...sizes import OpenSizeError, is_open
from ..planner import Planner, Rule, require
from ..values import shape_of
from ..views import View
from .movement import safe_indices


def _cumsum(planner: Planner, node: ir.Node) -> None:
    shape = _around(planner.view(node.inputs[0]).shape, planner.constant(node.inputs[1]).item())
    source = planner.dense(planner.view(node.inputs[0]))
    planner.views[node.outputs[0]] = result = View.new(source.shape, source.dtype)
    planner.add(
        Scan(shape, bool(attribute(node, "exclusive", 0)), bool(attribute(node, "reverse", 0))), [result, source]
    )


def _top_k(planner: Planner, node: ir.Node) -> None:
    shape, axis = shape_of(node.outputs[0]), attribute(node, "axis", -1)
    source = planner.dense(planner.view(node.inputs[0]))
    results = View.new(shape, source.dtype), View.new(shape, "int64")
    planner.views.update(zip(node.outputs, results, strict=False))
    op = Sort(_around(source.shape, axis), shape[axis], bool(attribute(node, "largest", 1)), source.dtype.name)
    planner.add(op, [*results, source])


def _around(shape: Dims, axis: int) -> Dims:
    axis %= len(shape)
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


def _scatter_nd(planner: Planner, node: ir.Node) -> None:
    reduction = _reduction(node)
    source, updates = (planner.dense(planner.view(value)) for value in node.inputs[::2])
    sizes = source.shape[: planner.view(node.inputs[1]).shape[-1]]
    indices, columns = safe_indices(planner, node, sizes), source.size // prod(sizes)
    planner.views[node.outputs[0]] = result = View.new(source.shape, source.dtype)
    widths = ((result, columns), (source, columns), (indices, len(sizes)), (updates, columns))
    _scatter(planner, reduction, sizes, [view.reshaped((view.size // width, width)) for view, width in widths])


def _scatter_elements(planner: Planner, node: ir.Node) -> None:
    reduction = _reduction(node)
    source, updates = map(planner.view, node.inputs[::2])
    axis = attribute(node, "axis", 0) % len(source.shape)
    others = [other for other in range(len(source.shape)) if other != axis]
    indices = safe_indices(planner, node, [source.shape[axis]])
    planner.views[node.outputs[0]] = result = View.new(source.shape, source.dtype)
    if any(indices.shape[other] < source.shape[other] for other in others):  # some lines get no updates
        planner.map(source, [result])
    for other in others:
        result, source = (view.sliced(other, range(indices.shape[other])) for view in (result, source))
    lines = (view.permuted([*others, axis]) for view in (result, source, indices, updates))
    _scatter(planner, reduction, (source.shape[axis],), [view.reshaped((*view.shape, 1)) for view in lines])


def _reduction(node: ir.Node) -> str:
    if any(is_open(*shape_of(value)) for value in node.inputs if value):
        raise OpenSizeError
    reduction: str = attribute(node, "reduction", "none")
    require(reduction in ("none", "add", "mul", "max", "min"), "the reductions add, mul, max and min")
    return reduction


def _scatter(planner: Planner, reduction: str, sizes: Dims, tensors: list[View]) -> None:
    strides = tuple(view.strides for view in tensors)
    planner.add(Scatter(reduction, tensors[0].shape, sizes, tensors[-1].shape[-2], strides), tensors)


SERIAL_RULES: dict[str, Rule] = {"TopK": _top_k}
PARALLEL_RULES: dict[str, Rule] = {"CumSum": _cumsum, "ScatterElements": _scatter_elements, "ScatterND": _scatter_nd}
