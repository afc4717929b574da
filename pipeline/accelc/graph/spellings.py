"""Operators spelled out in more common ones.

Each rule gives the result. For a node that it cannot spell it gives None, before it has written anything.
"""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, graph_of, operand, optional_operand, rank, static_shape
from accelc.graph.writer import Writer
from accelc.runtime.tensors import Array

_AXES_AS_INPUT = 18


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
    return write("Where", write("Greater", x, 0), 1, write("Where", write("Less", x, 0), -1, x))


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
    column = write("Unsqueeze", write.cast(indices, ir.DataType.INT64), _ints(axis))
    is_hot = write("Or", write("Equal", column, classes), write("Equal", column, classes - count))
    return write("Where", is_hot, values[1, ...], values[0, ...])


def _dropout(write: Writer, node: ir.Node) -> ir.Value | None:
    mode = optional_operand(node, 2)
    is_off = mode is None or ((training := constant(mode)) is not None and not training)
    has_mask = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    return operand(node, 0) if is_off and not has_mask else None


def _constant_of_shape(write: Writer, node: ir.Node) -> ir.Value:
    filling = attribute(node, "value", ir.tensor(np.zeros(1, np.float32))).numpy()
    return write("Expand", filling.reshape(()), operand(node, 0))


def _gather_nd(write: Writer, node: ir.Node) -> ir.Value | None:
    """A plain Gather from the flattened axes. Where the indices are constant, as a mask's are, their sums fold away."""
    data, indices = operand(node, 0), operand(node, 1)
    shape, depth = static_shape(data), indices.shape[-1] if indices.shape else None
    if shape is None or 0 in shape or not isinstance(depth, int) or attribute(node, "batch_dims", 0):
        return None
    sizes = np.array(shape[:depth], np.int64)
    wrapped = write("Where", write("Less", indices, np.array(0, np.int64)), write("Add", indices, sizes), indices)
    past = np.cumprod(sizes)  # an index out of range must pass the last row, and not reach into the next
    kept = write("Where", write("Less", wrapped, sizes), wrapped, past)
    kept = write("Where", write("Less", wrapped, np.array(0, np.int64)), past, kept)
    rows = write("ReduceSum", write("Mul", kept, sizes.prod() // past), _ints(-1), keepdims=0)
    return write("Gather", write("Reshape", data, _ints(-1, *shape[depth:])), rows, axis=0)


def _log_softmax(write: Writer, node: ir.Node) -> ir.Value:
    x, axis = operand(node, 0), attribute(node, "axis", -1)
    if graph_of(node).opset_imports.get("", _AXES_AS_INPUT) < _AXES_AS_INPUT:
        largest = write("ReduceMax", x, axes=[axis])
    else:
        largest = write("ReduceMax", x, _ints(axis))
    shifted = write("Sub", x, largest)
    return write("Sub", shifted, write("Log", write("ReduceSum", write("Exp", shifted), _ints(axis))))


def _is_inf(write: Writer, node: ir.Node) -> ir.Value | None:
    x = operand(node, 0)
    positive, negative = attribute(node, "detect_positive", 1), attribute(node, "detect_negative", 1)
    if x.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or not (positive or negative):
        return None
    size = write("Abs" if positive else "Neg", x) if negative else x
    return write("Greater", size, float(np.finfo(x.dtype.numpy()).max))


def _space_to_depth(write: Writer, node: ir.Node) -> ir.Value | None:
    x, block = operand(node, 0), attribute(node, "blocksize")
    sizes = [size for size in (x.shape or ())[1:] if isinstance(size, int)]
    if len(sizes) != 3 or attribute(node, "mode", "DCR") != "DCR":
        return None
    channels, rows, columns = sizes[0], sizes[1] // block, sizes[2] // block
    blocks = write("Reshape", x, _ints(0, channels, rows, block, columns, block))
    stacked = write("Transpose", blocks, perm=[0, 3, 5, 1, 2, 4])
    return write("Reshape", stacked, _ints(0, channels * block * block, rows, columns))


def _affine_grid(write: Writer, node: ir.Node) -> ir.Value | None:
    theta, size = operand(node, 0), constant(operand(node, 1))
    if size is None or theta.dtype is None:
        return None
    sides = size.tolist()[2:]
    reaches = [1 if attribute(node, "align_corners", 0) else 1 - 1 / side for side in sides]
    axes = [np.linspace(-reach, reach, side) for reach, side in zip(reaches, sides, strict=True)]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(sides)], -1).reshape(-1, len(sides) + 1)
    moved = write("MatMul", points.astype(theta.dtype.numpy()), write("Transpose", theta, perm=[0, 2, 1]))
    return write("Reshape", moved, _ints(0, *sides, len(sides)))


def _slice(write: Writer, node: ir.Node) -> ir.Value | None:
    data, shape = operand(node, 0), operand(node, 0).shape
    if shape is None or any(value is not None and constant(value) is None for value in node.inputs[1:]):
        return None
    starts, ends, axes, steps = (constant(optional_operand(node, index)) for index in range(1, 5))
    if starts is None or ends is None:
        return None
    sliced = range(len(starts)) if axes is None else axes.tolist()
    sizes = [size for axis in sliced if isinstance(size := shape[axis], int)]
    if len(sizes) < len(sliced):
        return None
    for position, (axis, size) in enumerate(zip(sliced, sizes, strict=True)):
        chosen = slice(max(-size, starts[position]), ends[position], 1 if steps is None else steps[position])
        data = write("Gather", data, np.arange(size, dtype=np.int64)[chosen], axis=axis)
    return data


def _neg(write: Writer, node: ir.Node) -> ir.Value:
    return write("Mul", operand(node, 0), -1)


def _ints(*values: int) -> Array:
    return np.array(values, np.int64)


RULES: dict[str, Callable[[Writer, ir.Node], ir.Value | None]] = {
    "AffineGrid": _affine_grid,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "GatherND": _gather_nd,
    "Gelu": _gelu,
    "IsInf": _is_inf,
    "IsNaN": _is_nan,
    "LogSoftmax": _log_softmax,
    "Mean": _sum,
    "Mod": _mod,
    "Neg": _neg,
    "OneHot": _one_hot,
    "Or": _or,
    "Round": _round,
    "Sign": _sign,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Sum": _sum,
    "Xor": _xor,
}
