"""Operators on bytes, as operators on floats between conversions. Integer kernels are found among those afterwards."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, operand, optional_operand
from accelc.graph.writer import Writer

from ..speller import Spelling
from ..values import shape_of
from .common import along, reshaped

_MICROSOFT = "com.microsoft."
_OWN_ATTRIBUTES = ("channels_last", "opset")
"""Of ONNX Runtime's operators on bytes. Those on floats lack them."""


def _floats(write: Writer, node: ir.Node, first: int, axis: int = 1) -> ir.Value:
    """From the three inputs that start at `first`: steps, a scale and a zero point."""
    return write("DequantizeLinear", *node.inputs[first : first + 3], axis=axis)


def _rounded(write: Writer, node: ir.Node, result: ir.Value, scale: int, like: int = 0) -> ir.Value:
    kind = operand(node, like).dtype or ir.DataType.UINT8
    zero = optional_operand(node, scale + 1) or np.zeros((), kind.numpy())
    return write("QuantizeLinear", result, node.inputs[scale], zero)


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: item for name, item in node.attributes.items() if name not in _OWN_ATTRIBUTES}


def _bias(write: Writer, node: ir.Node, position: int, factor: float = 1.0) -> ir.Value | None:
    """It counts in steps of the product of the factors' scales."""
    if (steps := optional_operand(node, position)) is None:
        return None
    scales = write("Mul", write("Mul", operand(node, 1), operand(node, 4)), factor)
    return write("Mul", write.cast(steps, scales.dtype), scales)


def _convolution(write: Writer, node: ir.Node) -> ir.Value:
    operands = _floats(write, node, 0), _floats(write, node, 3, axis=0), _bias(write, node, 8)
    return _rounded(write, node, write("Conv", *operands, **_attributes(node)), 6)


def _matmul(write: Writer, node: ir.Node) -> ir.Value:
    return _rounded(write, node, write("MatMul", _floats(write, node, 0, -2), _floats(write, node, 3, -1)), 6)


def _gemm(write: Writer, node: ir.Node) -> ir.Value:
    right = _floats(write, node, 3, axis=1 - attribute(node, "transB", 0))
    bias = _bias(write, node, 6, attribute(node, "alpha", 1.0))
    result = write("Gemm", _floats(write, node, 0), right, bias, **_attributes(node))
    return _rounded(write, node, result, 7) if optional_operand(node, 7) else result


def _on_floats(write: Writer, node: ir.Node) -> ir.Value | None:
    """For those that take three inputs for each operand, and then the result's scale and zero point."""
    op_type = node.op_type.removeprefix("QLinear")
    if attribute(node, "channels_last", 0) or (attribute(node, "opset", 13) < 13 and not _is_along_last_axis(node)):
        return None
    starts = range(0, 6 if op_type in ("Add", "Mul") else 3, 3)
    result = write(op_type, *(_floats(write, node, first) for first in starts), **_attributes(node))
    return _rounded(write, node, result, starts.stop)


def _is_along_last_axis(softmax: ir.Node) -> bool:
    """Along any other, its meaning changed in opset 13."""
    return attribute(softmax, "axis", -1) in (-1, len(shape_of(operand(softmax, 0))) - 1)


def _concat(write: Writer, node: ir.Node) -> ir.Value:
    parts = (_floats(write, node, first) for first in range(2, len(node.inputs), 3))
    return _rounded(write, node, write("Concat", *parts, **_attributes(node)), 0, like=2)


def _where(write: Writer, node: ir.Node) -> ir.Value:
    chosen = write("Where", operand(node, 0), _floats(write, node, 1), _floats(write, node, 4))
    return _rounded(write, node, chosen, 7, like=1)


def _standard(write: Writer, node: ir.Node) -> ir.Value:
    return write(node.op_type, *node.inputs, **_attributes(node))


def _integer_product(write: Writer, node: ir.Node) -> ir.Value:
    """Doubles hold every sum exactly. Floats will do for sums that are only turned into floats."""
    result, is_convolution = node.outputs[0], node.op_type == "ConvInteger"
    to_floats = all(
        user.op_type == "Cast" and attribute(user, "to") == ir.DataType.FLOAT for user in result.consumers()
    )
    kind = ir.DataType.FLOAT if to_floats and not result.is_graph_output() else ir.DataType.DOUBLE

    def centred(position: int, shape: Sequence[int]) -> ir.Value:
        steps, zero = write.cast(operand(node, position), kind), optional_operand(node, 2 + position)
        if zero is None:
            return steps
        zero = write.cast(zero, kind)
        return write("Sub", steps, reshaped(write, zero, *shape) if len(shape_of(zero)) == 1 else zero)

    if is_convolution:
        sums = write("Conv", centred(0, ()), centred(1, along(0, len(shape_of(result)))), **_attributes(node))
    else:
        sums = write("MatMul", centred(0, (-1, 1)), centred(1, (-1,)))
    return sums if kind == ir.DataType.FLOAT else write.cast(sums, ir.DataType.INT32)


def _quantise_dynamically(write: Writer, node: ir.Node) -> list[ir.Value]:
    x = operand(node, 0)
    low = write("Min", write("ReduceMin", x, keepdims=0), 0)
    span = write("Sub", write("Max", write("ReduceMax", x, keepdims=0), 0), low)
    scale = write("Where", write("Equal", span, 0), 1, write("Div", span, 255))
    zero = write.cast(write("Clip", write("Round", write("Div", write("Neg", low), scale)), 0, 255), ir.DataType.UINT8)
    return [write("QuantizeLinear", x, scale, zero), scale, zero]


SPELLINGS: dict[str, Spelling] = {
    "ConvInteger": _integer_product,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "MatMulInteger": _integer_product,
    "QLinearConv": _convolution,
    "QLinearMatMul": _matmul,
    **{
        f"{_MICROSOFT}QLinear{name}": _on_floats
        for name in ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax")
    },
    f"{_MICROSOFT}DequantizeLinear": _standard,
    f"{_MICROSOFT}QGemm": _gemm,
    f"{_MICROSOFT}QLinearConcat": _concat,
    f"{_MICROSOFT}QLinearWhere": _where,
    f"{_MICROSOFT}QuantizeLinear": _standard,
}
