"""Elementwise operators and matrix products."""

from collections.abc import Sequence

import onnx_ir as ir

from accelc.engines.tvm.cpu import LINE
from accelc.engines.tvm.fusion import ELEMENTWISE, Chain
from accelc.engines.tvm.kernels.product import Product
from accelc.engines.tvm.kernels.tiles import Axes, Factor
from accelc.engines.tvm.planner import Planner, Rule, is_float, require, shape_of
from accelc.engines.tvm.views import View
from accelc.graph.edits import attribute, optional_operand

_FEW = 64


def _elementwise(planner: Planner, node: ir.Node) -> None:
    """The result keeps the layout of the largest operand, unless it leaves the graph."""
    start = max(
        filter(None, node.inputs), key=lambda v: (planner.view(v).size, is_float(v), not planner.is_constant(v))
    )
    shape = shape_of(node.outputs[0])
    chain, source = Chain(planner, start, shape), planner.view(start).broadcast(shape)
    require(chain.fuse(first=node))
    keeps_layout = planner.view(start).size == source.size and not chain.gives_output
    tensors = chain.tensors(source.order if keeps_layout else None)
    planner.map(source, tensors, chain.epilogue(tensors))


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
        planner.view(value).permuted((1, 0)) if attribute(node, flag, 0) else planner.view(value)
        for value, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    chain = Chain(planner, node.outputs[0])
    chain.then("Mul", attribute(node, "alpha", 1.0))
    if (bias := optional_operand(node, 2)) is not None:
        beta = attribute(node, "beta", 1.0)
        chain.then("Add", planner.view(bias) if beta == 1 else View.of(planner.constant(bias) * beta))
    _product(planner, left, right, chain)


def _product(planner: Planner, left: View, right: View, chain: Chain, order: Sequence[int] | None = None) -> None:
    epilogue, tensors = chain.finish(order)
    batch = epilogue.shape[:-2] if len(right.shape) > 2 else ()  # with one right factor, all of the left is rows
    if abs(left.strides[-1]) > LINE and left.shape[-1] > _FEW and right.shape[-1] > _FEW:
        left = planner.copy(left)  # or each step of a sum would need another line of the cache
    if batch:
        left, right = left.broadcast(batch + left.shape[-2:]), right.broadcast(batch + right.shape[-2:])
    parts = (slice(len(batch)), slice(len(batch), -1), slice(-1, None))
    batches, rows, depth = (Axes.of(left.shape[part], left.strides[part]) for part in parts)
    if right.is_constant and not batch:
        planner.add(Product(batches, rows, depth, right.shape[-1], epilogue), [*tensors, left], right.array())
    else:
        factor = Factor(Axes.of(batch, right.strides[:-2]), Axes(depth.shape, right.strides[-2:-1]), right.strides[-1])
        planner.add(Product(batches, rows, depth, right.shape[-1], epilogue, factor), [*tensors, left, right])


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Mul": _multiply,
}
