"""Operators that combine the elements along some axes."""

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt, prod

import onnx_ir as ir

from accelc.graph.edits import attribute, optional_operand

from ...ops import Access, Epilogue, Normalize, Reduce, ReduceKind, Softmax
from ...shapes import Axes
from ...sizes import bounds, is_open
from ..fusion import Fusion
from ..planner import Planner, Rule, require
from ..views import View

_KINDS: dict[str, ReduceKind] = {
    "GlobalAveragePool": "sum",
    "GlobalMaxPool": "max",
    "ReduceMax": "max",
    "ReduceMean": "sum",
    "ReduceMin": "min",
    "ReduceSum": "sum",
}
_LONGEST_RUN = 2048
"""More terms are reduced in two stages, which keeps rounding errors small and gives every thread a part."""


def _softmax(planner: Planner, node: ir.Node) -> None:
    source = planner.floats(node.inputs[0])
    axis = attribute(node, "axis", -1) % len(source.shape)
    order = (*(other for other in source.order if other != axis), axis)
    epilogue, tensors = Fusion(planner, node.outputs[0]).finish(order, lambda view: view.permuted(order))
    planner.add(Softmax(source.permuted(order).strides, epilogue), [*tensors, source])


def _layer_norm(planner: Planner, node: ir.Node) -> None:
    source = planner.floats(node.inputs[0])
    fusion = Fusion(planner, node.outputs[0]).then("Mul", planner.view(node.inputs[1]))
    if (bias := optional_operand(node, 2)) is not None:
        fusion.then("Add", planner.view(bias))
    epilogue, tensors = fusion.finish()
    planner.add(Normalize(source.strides, epilogue, attribute(node, "epsilon", 1e-5)), [*tensors, source])


def _instance_norm(planner: Planner, node: ir.Node) -> None:
    """In any layout: the mean, the sum of squares around it, and a last pass that applies both."""
    source = planner.floats(node.inputs[0])
    axes, count = range(2, len(source.shape)), prod(source.shape[2:])
    mean, factor = (View.new(source.shape[:2] + (1,) * len(axes)) for _ in range(2))
    squares = View.new(source.shape, order=source.order)
    gain, shift = (planner.view(value).reshaped(mean.shape[1:]) for value in node.inputs[1:])

    averaging = Fusion(planner, node.outputs[0], mean.shape).then(*planner.reciprocal(count))
    _reduction(planner, "sum", source, axes, averaging, averaging.tensors_into(mean))
    squaring = Fusion(planner, node.outputs[0]).then("Sub", mean).then("Pow", attributes=(2,))
    squaring.map(source, squaring.tensors_into(squares))
    scaling = Fusion(planner, node.outputs[0], mean.shape).then(*planner.reciprocal(count))
    scaling.then("Add", attribute(node, "epsilon", 1e-5)).then("Sqrt").then("Reciprocal").then("Mul", gain)
    _reduction(planner, "sum", squares, axes, scaling, scaling.tensors_into(factor))
    fusion = Fusion(planner, node.outputs[0]).then("Sub", mean).then("Mul", factor).then("Add", shift)
    fusion.fuse()
    fusion.map(source, fusion.tensors(source.order))


def _reduce(planner: Planner, node: ir.Node) -> None:
    source = planner.floats(node.inputs[0])
    axes = sorted(axis % len(source.shape) for axis in _axes(planner, node, len(source.shape)))
    require(axes, "one axis or more")
    fusion = Fusion(planner, node.outputs[0])
    if node.op_type in ("GlobalAveragePool", "ReduceMean"):
        fusion.then(*planner.reciprocal(source.permuted(axes).size))
    fusion.fuse()
    kept = source.permuted([axis for axis in range(len(source.shape)) if axis not in axes])
    tensors = fusion.tensors(source.order if attribute(node, "keepdims", 1) else kept.order)
    _reduction(planner, _KINDS[node.op_type], source, axes, fusion, tensors)


def _reduction(
    planner: Planner, kind: ReduceKind, source: View, axes: Sequence[int], fusion: Fusion, tensors: Sequence[View]
) -> None:
    kept = source.permuted([axis for axis in range(len(source.shape)) if axis not in axes])
    terms = source.permuted([axis for axis in source.order if axis in axes])
    # Where the reduced axes are the contiguous ones, each result is a row of one column.
    walk = kept.permuted(kept.order).shape + (1,) * (source.order[-1] in axes)
    source, *tensors = (view.reshaped(kept.shape).permuted(kept.order).reshaped(walk) for view in (kept, *tensors))
    source, reduced = _shortened(planner, kind, source, terms)
    planner.add(Reduce(kind, source.strides, reduced, fusion.epilogue(tensors)), [*tensors, source])


def _axes(planner: Planner, node: ir.Node, rank: int) -> Sequence[int]:
    if node.op_type.startswith("Global"):
        return range(2, rank)
    given = optional_operand(node, 1)
    axes = attribute(node, "axes", ()) if given is None else planner.constant(given).tolist()
    return axes or (() if attribute(node, "noop_with_empty_axes", 0) else range(rank))


def _shortened(planner: Planner, kind: ReduceKind, source: View, terms: View) -> tuple[View, Axes]:
    """Reduces the blocks of a long walk. `source` has the axes that stay, like the view that this gives."""
    reduced = Axes.of(terms.shape, terms.strides)
    if bounds(reduced.size)[1] <= _LONGEST_RUN:
        return source, reduced
    if is_open(reduced.size):
        block, parts = Axes(terms.shape[-1:], terms.strides[-1:]), Axes.of(terms.shape[:-1], terms.strides[:-1])
    else:
        blocks = reduced.blocks()
        block = blocks[min(size for size in blocks if size >= max(isqrt(reduced.size), _LONGEST_RUN // 4))]
        parts = reduced.between(block.size)
    if parts.size == 1:
        return source, reduced
    partial = View.new(parts.shape + source.shape)
    epilogue = Epilogue(partial.shape, (Access(partial.strides),))
    planner.add(Reduce(kind, parts.strides + source.strides, block, epilogue), [partial, source])
    first = replace(partial, shape=source.shape, strides=partial.strides[len(parts.shape) :])
    return first, Axes((parts.size,), (source.size,))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_KINDS, _reduce),
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "Softmax": _softmax,
}
