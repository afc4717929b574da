"""Reads a graph's QuantizeLinear and DequantizeLinear nodes, to find the products that can be done in integers."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import (
    OPTIONAL_ROUNDING,
    attribute,
    constant,
    made_by,
    nodes_of,
    operand,
    optional_operand,
    remove_if_unused,
    set_constant,
    sizes_of,
)
from accelc.runtime.tensors import Array

from .cpu import Dot
from .kernels.arithmetic import TERMS, Bytes, in_words, is_exact

CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class IntegerProduct:
    """A node whose one remaining input holds bytes. Its result is sum · scale + bias, for each filter or column."""

    arithmetic: Bytes
    words: Array
    """The weights, with the axes (depth, column), or a convolution's (group, *window, channel, filter)."""
    scales: Array
    biases: Array


def grid_of(node: ir.Node) -> tuple[float, int] | None:
    """The scale and zero point of a QuantizeLinear or DequantizeLinear, if it has one of each, for unsigned bytes."""
    scale, zero = (constant(optional_operand(node, position)) for position in (1, 2))
    if scale is None or zero is None or scale.size != 1 or scale.dtype != np.float32 or zero.dtype != np.uint8:
        return None
    return (scale.item(), zero.item()) if scale.item() > 0 else None


def is_optional(node: ir.Node) -> bool:
    return OPTIONAL_ROUNDING in node.metadata_props


def take_integer_products(model: ir.Model, dot: Dot | None) -> dict[ir.Node, IntegerProduct]:
    """Rewires the graph, which is no longer valid ONNX then."""
    products = {}
    for node in nodes_of(model, "Conv", "Gemm", "MatMul"):
        if dot and node.graph is model.graph and (product := _as_integer_product(node, dot)):
            products[node] = product
            _read_bytes(node)
        else:
            _read_float_weights(node)
    for node in list(nodes_of(model, "DequantizeLinear")):
        _skip_rounding(node, products)
        if first_user := next((user for user in model.graph if node.outputs[0] in user.inputs), None):
            first_user.prepend(node)  # so that the kernel which takes in that user can take this in too
    for node in reversed(list(nodes_of(model, *CONVERSIONS))):
        remove_if_unused(node)
    return products


def _as_integer_product(node: ir.Node, dot: Dot) -> IntegerProduct | None:
    source = made_by(node.inputs[0], "DequantizeLinear")
    grid = source and grid_of(source)
    weights, bias = _weights_of(node), optional_operand(node, 2)
    biases = np.float32(0) if bias is None else _dequantised(bias)
    if not grid or weights is None or biases is None or len(sizes_of(operand(node, 0))) < 2:
        return None
    (steps, scales), (input_scale, zero) = weights, grid
    if biases.shape not in ((), scales.shape):
        return None
    if node.op_type == "Conv":
        groups = attribute(node, "group", 1)
        if groups > 1 and steps.shape[1] % TERMS:  # a word would span two groups
            return None
        words = in_words(np.moveaxis(steps.reshape(groups, -1, *steps.shape[1:]), (1, 2), (-1, -2)))
    else:
        words = in_words(steps.T)
    if not is_exact(dot, words):
        return None
    scales = scales.astype(np.float64) * input_scale
    biases = biases - zero * scales * steps.reshape(len(steps), -1).sum(axis=1)
    return IntegerProduct(Bytes(dot, zero), words, scales.astype(np.float32), biases.astype(np.float32))


def _weights_of(node: ir.Node) -> tuple[Array, Array] | None:
    """Signed bytes with the outputs as their first axis, and each output's scale."""
    maker = made_by(node.inputs[1], "DequantizeLinear")
    is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1
    if maker is None or not is_plain or (parts := _constant_operands(maker)) is None:
        return None
    steps, scales, zeros = parts
    if steps.dtype != np.int8 or zeros.any() or steps.ndim not in ((3, 4) if node.op_type == "Conv" else (2,)):
        return None
    if node.op_type != "Conv" and not attribute(node, "transB"):
        steps, scales = steps.T, scales.T
    return (steps, np.broadcast_to(scales.ravel(), len(steps))) if scales.size == len(scales) else None


def _constant_operands(dequantiser: ir.Node) -> tuple[Array, Array, Array] | None:
    """The steps, scales and zero points, each with as many axes as the first."""
    steps, scales = (constant(value) for value in dequantiser.inputs[:2])
    given = optional_operand(dequantiser, 2)
    zeros = np.zeros(1, np.int8) if given is None else constant(given)
    if steps is None or scales is None or zeros is None or attribute(dequantiser, "block_size"):
        return None
    if scales.dtype != np.float32 or steps.dtype not in (np.int8, np.uint8, np.int32):
        return None
    shape = [1] * steps.ndim
    if scales.size > 1:
        shape[attribute(dequantiser, "axis", 1)] = -1
    return steps, scales.reshape(shape), zeros.reshape(shape)


def _dequantised(value: ir.Value) -> Array | None:
    """The floats of a constant, which may be stored as integers."""
    maker = made_by(value, "DequantizeLinear")
    if maker is None or (parts := _constant_operands(maker)) is None:
        return constant(value)
    steps, scales, zeros = parts
    return np.asarray((steps.astype(np.float32) - zeros.astype(np.float32)) * scales)


def _read_bytes(node: ir.Node) -> None:
    dequantiser = made_by(node.inputs[0], "DequantizeLinear")
    assert dequantiser is not None
    node.replace_input_with(0, dequantiser.inputs[0])
    node.resize_inputs(1)


def _read_float_weights(node: ir.Node) -> None:
    """So that they can be packed ahead."""
    for position, value in enumerate(node.inputs):
        if value and made_by(value, "DequantizeLinear") and (floats := _dequantised(value)) is not None:
            set_constant(node, position, floats)


def _skip_rounding(dequantiser: ir.Node, products: Collection[ir.Node]) -> None:
    """Results are floats before they are rounded, so readers of floats can have them as they were.

    Only an addition, such as a residual's, keeps to bytes that are stored anyway: it would wait for memory otherwise.
    """
    quantiser = made_by(dequantiser.inputs[0], "QuantizeLinear")
    if quantiser is None or not is_optional(quantiser):
        return
    is_stored = any(user in products for user in quantiser.outputs[0].consumers())
    for user, position in tuple(dequantiser.outputs[0].uses()):
        if not (is_stored and user.op_type == "Add"):
            user.replace_input_with(position, quantiser.inputs[0])
