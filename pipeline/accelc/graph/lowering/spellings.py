"""Operators spelled out in more common ones. Each rule gives the result, or None for a node that it cannot spell."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from accelc.graph.editing import attribute, constant, operand, optional_operand, rank, static_shape
from accelc.graph.lowering.writer import Writer


def spell_out(node: ir.Node) -> bool:
    """Says whether it has replaced the node."""
    if node.op_type not in RULES or any(value is not None and value.dtype is None for value in node.inputs):
        return False
    write = Writer(node)
    result = RULES[node.op_type](write, node)
    if result is not None:
        write.finish(result)
    return result is not None


def _gelu(write: Writer, node: ir.Node) -> ir.Value:
    """In the very forms that ONNX Runtime fuses back into kernels of its own."""
    x = operand(node, 0)
    if attribute(node, "approximate", "none") == "tanh":
        cubic = write("Add", x, write("Mul", write("Pow", x, 3.0), 0.044715))
        gate = write("Tanh", write("Mul", cubic, math.sqrt(2 / math.pi)))
        return write("Mul", write("Mul", x, 0.5), write("Add", gate, 1.0))
    gate = write("Erf", write("Div", x, math.sqrt(2)))
    return write("Mul", write("Mul", x, write("Add", gate, 1.0)), 0.5)


def _is_nan(write: Writer, node: ir.Node) -> ir.Value:
    # Not x != x, which shader compilers may take for false: only NaN is on neither side of zero.
    x = operand(node, 0)
    return write("And", write("Not", write("GreaterOrEqual", x, 0)), write("Not", write("Less", x, 0)))


def _sign(write: Writer, node: ir.Node) -> ir.Value:
    x = operand(node, 0)
    one = write.constant(1, x.dtype)
    return write("Where", write("Greater", x, 0), one, write("Where", write("Less", x, 0), write("Neg", one), x))


def _sum(write: Writer, node: ir.Node) -> ir.Value:
    total = reduce(lambda left, right: write("Add", left, right), [value for value in node.inputs if value])
    return write("Div", total, len(node.inputs)) if node.op_type == "Mean" else total


def _round(write: Writer, node: ir.Node) -> ir.Value:
    x = operand(node, 0)
    below = write("Floor", x)
    excess = write("Sub", x, below)
    even = write("Mul", write("Ceil", write("Mul", below, 0.5)), 2)
    nearest = write("Where", write("Greater", excess, 0.5), write("Add", below, 1), below)
    return write("Where", write("Equal", excess, 0.5), even, nearest)


def _mod(write: Writer, node: ir.Node) -> ir.Value | None:
    x, divisor = operand(node, 0), operand(node, 1)
    if not (x.dtype and x.dtype.is_integer() and x.dtype.is_signed()):  # in floats, the quotient loses too much
        return None
    rest = write("Sub", x, write("Mul", write("Div", x, divisor), divisor))
    if attribute(node, "fmod", 0):
        return rest
    is_opposed = write("Not", write("Equal", write("Less", rest, 0), write("Less", divisor, 0)))
    needs_turn = write("And", is_opposed, write("Not", write("Equal", rest, 0)))
    return write("Where", needs_turn, write("Add", rest, divisor), rest)


def _or(write: Writer, node: ir.Node) -> ir.Value:
    return write("Not", write("And", write("Not", operand(node, 0)), write("Not", operand(node, 1))))


def _xor(write: Writer, node: ir.Node) -> ir.Value:
    return write("Not", write("Equal", operand(node, 0), operand(node, 1)))


def _one_hot(write: Writer, node: ir.Node) -> ir.Value | None:
    indices, depth, values = operand(node, 0), constant(operand(node, 1)), constant(operand(node, 2))
    if depth is None or values is None or (axes := rank(indices)) is None:
        return None
    axis, count = attribute(node, "axis", -1) % (axes + 1), int(depth.item())
    classes = np.arange(count, dtype=np.int64).reshape(count, *[1] * (axes - axis))
    column = write("Unsqueeze", write.cast(indices, ir.DataType.INT64), np.array([axis], np.int64))
    is_hot = write("Or", write("Equal", column, classes), write("Equal", column, classes - count))
    return write("Where", is_hot, write.constant(values[1, ...]), write.constant(values[0, ...]))


def _dropout(write: Writer, node: ir.Node) -> ir.Value | None:
    mode = optional_operand(node, 2)
    is_off = mode is None or ((training := constant(mode)) is not None and not training)
    has_mask = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    return operand(node, 0) if is_off and not has_mask else None


def _constant_of_shape(write: Writer, node: ir.Node) -> ir.Value:
    filling = attribute(node, "value", ir.tensor(np.zeros(1, np.float32))).numpy()
    return write("Expand", write.constant(filling.reshape(())), operand(node, 0))


def _gather_nd(write: Writer, node: ir.Node) -> ir.Value | None:
    """With constant indices, as attention masks have, it is a plain Gather from the flattened axes."""
    data, indices = operand(node, 0), constant(operand(node, 1))
    if indices is None or (shape := static_shape(data)) is None or 0 in shape or attribute(node, "batch_dims", 0):
        return None
    depth = indices.shape[-1]
    rows = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), shape[:depth], mode="wrap")
    flat = write("Reshape", data, np.array([-1, *shape[depth:]], np.int64))
    return write("Gather", flat, np.asarray(rows, np.int64), axis=0)


def _slice(write: Writer, node: ir.Node) -> ir.Value | None:
    data, shape = operand(node, 0), operand(node, 0).shape
    if shape is None or any(value is not None and constant(value) is None for value in node.inputs[1:]):
        return None
    starts, ends, axes, steps = (constant(optional_operand(node, index)) for index in range(1, 5))
    if starts is None or ends is None:
        return None
    for position, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        if not isinstance(size := shape[axis], int):
            return None
        chosen = slice(max(-size, starts[position]), ends[position], 1 if steps is None else steps[position])
        data = write("Gather", data, np.arange(size, dtype=np.int64)[chosen], axis=axis)
    return data


def _neg(write: Writer, node: ir.Node) -> ir.Value:
    return write("Mul", operand(node, 0), -1)


RULES: dict[str, Callable[[Writer, ir.Node], ir.Value | None]] = {
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "GatherND": _gather_nd,
    "Gelu": _gelu,
    "IsNaN": _is_nan,
    "Mean": _sum,
    "Mod": _mod,
    "Neg": _neg,
    "OneHot": _one_hot,
    "Or": _or,
    "Round": _round,
    "Sign": _sign,
    "Slice": _slice,
    "Sum": _sum,
    "Xor": _xor,
}
