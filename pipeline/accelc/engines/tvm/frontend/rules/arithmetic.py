"""Elementwise operators, matrix products, and products of bytes."""

from dataclasses import replace
from math import prod

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, optional_operand

from ...ops import TERMS, WIDENED, Bytes, Factor, MatrixProduct
from ...shapes import Axes, Dims, Run, round_up
from ...sizes import is_open, usual
from ..fusion import ELEMENTWISE, Fusion
from ..planner import Planner, Rule, require
from ..quantised import IntegerProduct
from ..values import shape_of
from ..views import View
from .windows import as_images, convolve

_FEW = 64


def _elementwise(planner: Planner, node: ir.Node) -> None:
    """The result keeps the layout of the largest operand, unless it leaves the graph."""
    start = max(
        filter(None, node.inputs),
        key=lambda v: (_spread(planner.view(v)), planner.is_float(v), not planner.is_constant(v)),
    )
    shape = shape_of(node.outputs[0])
    fusion, source = Fusion(planner, start, shape), planner.view(start).broadcast(shape)
    require(fusion.fuse(first=node), "float32, with constant bounds and exponents of 1 to 4")
    keeps_layout = planner.view(start).size == source.size and not fusion.gives_output
    fusion.map(source, fusion.tensors(source.order if keeps_layout else None))


def _spread(view: View) -> tuple[int, int]:
    """An open axis is likely to be 1 only now and then."""
    return sum(map(is_open, view.shape)), usual(view.size)


def _multiply(planner: Planner, node: ir.Node) -> None:
    """Attention scales its queries and keys. Their product can do that at no cost."""
    result, factor = node.outputs[0], planner.scalar(node.inputs[1])
    feeds_products = all(user.op_type == "MatMul" and _has_matrices(planner, user) for user in result.consumers())
    if factor is None or not 1e-3 < abs(factor) < 1e3 or not feeds_products or result.is_graph_output():
        _elementwise(planner, node)
    else:
        planner.views[result], planner.scales[result] = planner.view(node.inputs[0]).broadcast(shape_of(result)), factor


def _has_matrices(planner: Planner, node: ir.Node) -> bool:
    return all(value and planner.is_float(value) and len(shape_of(value)) >= 2 for value in node.inputs[:2])


def _matmul(planner: Planner, node: ir.Node) -> None:
    require(_has_matrices(planner, node), "float32 matrices")
    left, right = map(planner.view, node.inputs)
    fusion = Fusion(planner, node.outputs[0]).then("Mul", prod(planner.scales.get(v, 1.0) for v in node.inputs if v))
    _product(planner, left, right, fusion, _order_wanted(node.outputs[0]))


def _order_wanted(result: ir.Value) -> Dims | None:
    """Attention transposes its heads' results to merge them. If they are stored in that order, it needs no copy."""
    users = result.consumers()
    order = tuple(attribute(users[0], "perm", ())) if len(users) == 1 and users[0].op_type == "Transpose" else ()
    return order if order and order[-1] == len(order) - 1 else None


def _gemm(planner: Planner, node: ir.Node) -> None:
    require(_has_matrices(planner, node), "float32 matrices")
    left, right = (
        planner.view(value).permuted((1, 0)) if attribute(node, flag, 0) else planner.view(value)
        for value, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    fusion = Fusion(planner, node.outputs[0]).then("Mul", attribute(node, "alpha", 1.0))
    if (bias := optional_operand(node, 2)) is not None:
        beta = attribute(node, "beta", 1.0)
        fusion.then("Add", planner.view(bias) if beta == 1 else View.of(planner.constant(bias) * beta))
    _product(planner, left, right, fusion)


def lower_integer_product(planner: Planner, node: ir.Node, product: IntegerProduct) -> None:
    is_convolution = node.op_type == "Conv"
    each = (-1,) + (1,) * (len(shape_of(node.outputs[0])) - 2 if is_convolution else 0)
    source, words, fusion = planner.view(node.inputs[0]), product.words, Fusion(planner, node.outputs[0])
    fusion.then("Mul", View.of(product.scales.reshape(each))).then("Add", View.of(product.biases.reshape(each)))
    if product.integers.dot == WIDENED:
        images = as_images(source)
        convolve(
            planner, node, images if images.strides[3] == 1 else planner.copy(images), words, fusion, product.integers
        )
    elif is_convolution:
        convolve(planner, node, _as_words(planner, as_images(source)), words, fusion, product.integers)
    else:
        _product(planner, _as_words(planner, source), words, fusion, integers=Bytes(product.integers.dot))


def _as_words(planner: Planner, view: View) -> View:
    """Along the last axis. Whatever fills up the last word meets weights that are zero."""
    *rows, terms = view.shape
    *apart, step = view.broadcast(view.shape).strides
    if step != 1 or any(count % TERMS for count in (terms, view.offset, *apart)):
        filled = View.new((*rows, round_up(terms, TERMS)), np.uint8)
        planner.map(view, [filled.sliced(len(rows), Run(0, terms))])
        return _as_words(planner, filled)
    shape, strides = (*rows, terms // TERMS), (*(stride // TERMS for stride in apart), 1)
    return replace(view, dtype=np.dtype(np.float32), shape=shape, strides=strides, offset=view.offset // TERMS)


def _product(
    planner: Planner, left: View, right: View, fusion: Fusion, order: Dims | None = None, integers: Bytes | None = None
) -> None:
    epilogue, tensors = fusion.finish(order)
    batch = epilogue.shape[:-2] if len(right.shape) > 2 else ()  # with one right factor, all of the left is rows
    if abs(usual(left.strides[-1])) > planner.traits.line and min(usual((left.shape[-1], right.shape[-1]))) > _FEW:
        left = planner.copy(left)  # or each step of a sum would need another line of the cache
    if batch:
        left, right = left.broadcast(batch + left.shape[-2:]), right.broadcast(batch + right.shape[-2:])
    parts = (slice(len(batch)), slice(len(batch), -1), slice(-1, None))
    batches, rows, depth = (Axes.of(left.shape[part], left.strides[part]) for part in parts)
    product = MatrixProduct(batches, rows, depth, right.shape[-1], epilogue, arithmetic=integers)
    if right.is_known and not batch:
        planner.add(product, [*tensors, left], right)
    else:
        factor = Factor(Axes.of(batch, right.strides[:-2]), Axes(depth.shape, right.strides[-2:-1]), right.strides[-1])
        planner.add(replace(product, right=factor), [*tensors, left, right])


RULES: dict[str, Rule] = dict.fromkeys(ELEMENTWISE, _elementwise) | {"Gemm": _gemm, "MatMul": _matmul, "Mul": _multiply}
