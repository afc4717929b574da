"""Elementwise operators, matrix products and reductions."""

from collections.abc import Sequence

import onnx_ir as ir

from accelc.engines.tvm.fusion import ELEMENTWISE, Chain
from accelc.engines.tvm.kernels.product import Product
from accelc.engines.tvm.kernels.reductions import Mean, Normalize, Softmax
from accelc.engines.tvm.kernels.tiles import Axes
from accelc.engines.tvm.planner import Planner, Rule, attribute, is_float, optional_input, require, shape_of
from accelc.engines.tvm.views import View


def _elementwise(planner: Planner, node: ir.Node) -> None:
    """The result keeps the layout of the largest operand."""
    shape, floats = shape_of(node.outputs[0]), [value for value in node.inputs if value and is_float(value)]
    require(floats)
    start = max(floats, key=lambda value: (planner.view(value).size, not planner.is_constant(value)))
    chain, source = Chain(planner, start, shape), planner.view(start).broadcast(shape)
    require(chain.fuse(first=node))
    is_whole = planner.view(start).size == source.size
    planner.map(source, chain.tensors(source.order if is_whole else None), chain.operations)


def _multiply(planner: Planner, node: ir.Node) -> None:
    """Attention scales its queries and keys. Their product can do that at no cost."""
    result, factor = node.outputs[0], planner.scalar(node.inputs[1])
    feeds_products = all(user.op_type == "MatMul" and _has_matrices(user) for user in result.consumers())
    if factor is None or not 1e-3 < abs(factor) < 1e3 or not feeds_products or result.is_graph_output():
        _elementwise(planner, node)
    else:
        planner.views[result], planner.scales[result] = planner.view(node.inputs[0]).broadcast(shape_of(result)), factor


def _has_matrices(node: ir.Node) -> bool:
    return all(value and is_float(value) and len(shape_of(value)) >= 2 for value in node.inputs[:2])


def _matmul(planner: Planner, node: ir.Node) -> None:
    require(_has_matrices(node))
    chain = Chain(planner, node.outputs[0])
    first, second = (planner.scales.get(value, 1.0) for value in node.inputs if value)
    chain.then("Mul", first * second)
    _product(planner, planner.view(node.inputs[0]), planner.view(node.inputs[1]), chain, _order_wanted(node.outputs[0]))


def _order_wanted(result: ir.Value) -> Sequence[int] | None:
    """Attention transposes its heads' results to merge them. If they are stored in that order, it needs no copy."""
    users = result.consumers()
    order: Sequence[int] = (
        attribute(users[0], "perm", ()) if len(users) == 1 and users[0].op_type == "Transpose" else ()
    )
    return order if order and order[-1] == len(order) - 1 else None


def _gemm(planner: Planner, node: ir.Node) -> None:
    require(_has_matrices(node))
    left, right = (
        planner.view(value).permuted((1, 0) if attribute(node, flag, 0) else (0, 1))
        for value, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    chain = Chain(planner, node.outputs[0])
    chain.then("Mul", attribute(node, "alpha", 1.0))
    if (bias := optional_input(node, 2)) is not None:
        beta = attribute(node, "beta", 1.0)
        chain.then("Add", planner.view(bias) if beta == 1 else View.of(planner.constant(bias) * beta))
    _product(planner, left, right, chain)


def _product(planner: Planner, left: View, right: View, chain: Chain, order: Sequence[int] | None = None) -> None:
    epilogue, tensors = chain.finish(order)
    batch = epilogue.shape[:-2] if len(right.shape) > 2 else ()  # with one right factor, all of the left is rows
    if batch:
        left, right = left.broadcast(batch + left.shape[-2:]), right.broadcast(batch + right.shape[-2:])
    parts = (slice(len(batch)), slice(len(batch), -1), slice(-1, None))
    batches, rows, depth = (Axes.of(left.shape[part], left.strides[part]) for part in parts)
    if right.is_constant and not batch:
        planner.add(Product(batches, rows, depth, right.shape[-1], epilogue), [*tensors, left], right.array())
    else:
        walk = (Axes.of(batch, right.strides[:-2]), right.strides[-2], right.strides[-1])
        planner.add(Product(batches, rows, depth, right.shape[-1], epilogue, walk), [*tensors, left, right])


def _softmax(planner: Planner, node: ir.Node) -> None:
    require(is_float(node.inputs[0]))
    source = planner.view(node.inputs[0])
    axis = attribute(node, "axis", -1) % len(source.shape)
    order = (*(other for other in source.order if other != axis), axis)
    epilogue, tensors = Chain(planner, node.outputs[0]).finish(order, lambda view: view.permuted(order))
    planner.add(Softmax(source.permuted(order).strides, epilogue), [*tensors, source])


def _layer_norm(planner: Planner, node: ir.Node) -> None:
    source = planner.view(node.inputs[0])
    require(is_float(node.inputs[0]) and attribute(node, "axis", -1) in (-1, len(source.shape) - 1))
    require(not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]))
    chain = Chain(planner, node.outputs[0])
    chain.then("Mul", planner.view(node.inputs[1]))
    if (bias := optional_input(node, 2)) is not None:
        chain.then("Add", planner.view(bias))
    epilogue, tensors = chain.finish()
    planner.add(Normalize(source.strides, epilogue, attribute(node, "epsilon", 1e-5)), [*tensors, source])


def _reduce_mean(planner: Planner, node: ir.Node) -> None:
    axes = optional_input(node, 1)
    _mean(planner, node, attribute(node, "axes", ()) if axes is None else planner.constant(axes).tolist())


def _global_mean(planner: Planner, node: ir.Node) -> None:
    _mean(planner, node, range(2, len(planner.view(node.inputs[0]).shape)))


def _mean(planner: Planner, node: ir.Node, axes: Sequence[int]) -> None:
    source = planner.view(node.inputs[0])
    reduced = sorted(axis % len(source.shape) for axis in axes)
    kept = [axis for axis in range(len(source.shape)) if axis not in reduced]
    require(is_float(node.inputs[0]) and reduced and kept and source.strides[kept[-1]] == 1)
    outer, inner = source.permuted(kept), source.permuted(reduced)
    epilogue, tensors = Chain(planner, node.outputs[0]).finish(arrange=lambda view: view.reshaped(outer.shape))
    planner.add(Mean(outer.strides, inner.shape, inner.strides, epilogue), [*tensors, source])


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "Gemm": _gemm,
    "GlobalAveragePool": _global_mean,
    "LayerNormalization": _layer_norm,
    "MatMul": _matmul,
    "Mul": _multiply,
    "ReduceMean": _reduce_mean,
    "Softmax": _softmax,
}
