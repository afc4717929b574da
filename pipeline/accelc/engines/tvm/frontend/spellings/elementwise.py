"""Functions of single elements. NaN stays NaN, as in PyTorch."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, operand, optional_operand
from accelc.graph.spellings import RULES
from accelc.graph.writer import Writer

from ..network import ORIGIN, origin_of, refusal
from ..speller import Spelling
from ..values import shape_of
from .common import dtype_of, is_float, needs_further_results

_EXPONENT_BITS = 6
"""Of an integer's power. With more, it overflows unless its base is -1, 0 or 1."""


def _sign(write: Writer, node: ir.Node) -> ir.Value | None:
    x = operand(node, 0)
    if dtype_of(x).kind == "u":
        return write("Min", x, 1)
    return RULES["Sign"](write, node) if is_float(x) else None


def _equal(write: Writer, node: ir.Node) -> ir.Value | None:
    first, second = operand(node, 0), operand(node, 1)
    if first.dtype != ir.DataType.BOOL:
        return None
    return write("Or", write("And", first, second), write("Not", write("Or", first, second)))


def _is_inf(write: Writer, node: ir.Node) -> ir.Value:
    x = operand(node, 0)
    largest = np.finfo(dtype_of(x)).max.item()
    if not attribute(node, "detect_negative", 1):
        return write("Greater", x, largest if attribute(node, "detect_positive", 1) else math.inf)
    size = write("Abs" if attribute(node, "detect_positive", 1) else "Neg", x)
    return write("Greater", size, largest)


def _clip(write: Writer, node: ir.Node) -> ir.Value | None:
    """A bound that is NaN makes every result so."""
    x, bounds = operand(node, 0), {"Max": optional_operand(node, 1), "Min": optional_operand(node, 2)}
    given = {extreme: bound for extreme, bound in bounds.items() if bound}
    if not is_float(x) or all((a := constant(bound)) is not None and not np.isnan(a).any() for bound in given.values()):
        return None
    return reduce(lambda clipped, extreme: write(extreme, clipped, given[extreme]), given, x)


def _elu(write: Writer, node: ir.Node) -> ir.Value | None:
    """For doubles, which the importer does not take. exp(x) - 1 would lose the digits of a small x."""
    x = operand(node, 0)
    if x.dtype != ir.DataType.DOUBLE:
        return None
    below = write("Mul", write("Tanh", write("Mul", x, 0.5)), write("Add", write("Exp", x), 1))
    return write("Where", write("Less", x, 0), write("Mul", below, attribute(node, "alpha", 1.0)), x)


def _selu(write: Writer, node: ir.Node) -> ir.Value:
    unscaled = write("Elu", operand(node, 0), alpha=attribute(node, "alpha", 1.6732632423543772))
    return write("Mul", unscaled, attribute(node, "gamma", 1.0507009873554805))


def _thresholded_relu(write: Writer, node: ir.Node) -> ir.Value:
    x = operand(node, 0)
    return write("Where", write("LessOrEqual", x, attribute(node, "alpha", 1.0)), 0, x)


def _shrink(write: Writer, node: ir.Node) -> ir.Value | None:
    x, bias = operand(node, 0), attribute(node, "bias", 0.0)
    if not is_float(x):
        return None
    limit = attribute(node, "lambd", 0.5)
    positive = write("Where", write("LessOrEqual", x, limit), 0, write("Sub", x, bias))
    return write("Where", write("Less", x, -limit), write("Add", x, bias), positive)


def _mod(write: Writer, node: ir.Node) -> ir.Value | None:
    x, divisor = operand(node, 0), operand(node, 1)
    if not is_float(x) or attribute(node, "fmod", 0):
        return None
    rest = write("Mod", x, divisor, fmod=1)
    is_opposed = write("Less", write("Mul", rest, write("Sign", divisor)), 0)
    return write("Where", is_opposed, write("Add", rest, divisor), rest)


def _pow(write: Writer, node: ir.Node) -> ir.Value | None:
    x, exponent = operand(node, 0), operand(node, 1)
    if is_float(x):
        return None if x.dtype == exponent.dtype else write("Pow", x, write.cast(exponent, x.dtype))
    if is_float(exponent):
        return write.cast(write("Pow", write.cast(x, ir.DataType.DOUBLE), exponent), x.dtype)
    return _integer_power(write, x, write.cast(exponent, ir.DataType.INT64))


def _integer_power(write: Writer, x: ir.Value, exponent: ir.Value) -> ir.Value:
    """By squaring, which is exact. No square is formed that the result does not need, since it might overflow."""
    one, size = np.ones((), dtype_of(x)), write("Abs", exponent)
    left = write("Min", size, write("Add", write("Mod", size, 2), 2**_EXPONENT_BITS - 2))
    base = write("Where", write("Less", exponent, 0), write("Where", write("Equal", write("Abs", x), 1), x, 0), x)
    power = write("Identity", one)
    for _ in range(_EXPONENT_BITS):
        power = write("Mul", power, write("Where", write("Equal", write("Mod", left, 2), 1), base, one))
        left = write("Div", left, 2)
        if (known := constant(left)) is not None and not known.any():
            break
        base = write("Where", write("Greater", left, 0), base, one)
        base = write("Mul", base, base)
    return power


def _bit_shift(write: Writer, node: ir.Node) -> ir.Value | None:
    """A shift by the type's width or more, or by less than nothing, moves every bit out."""
    x, count, direction = operand(node, 0), operand(node, 1), attribute(node, "direction")
    last = 8 * dtype_of(x).itemsize - 1
    if ORIGIN in node.meta:
        return None
    within = write("Clip", count, 0, last)
    is_valid = write("Equal", within, count)
    if direction == "RIGHT" and dtype_of(x).kind == "i":
        beyond = write("Neg", write.cast(write("Less", x, 0), x.dtype))
        return write("Where", is_valid, write("BitShift", x, within, direction=direction), beyond)
    return write("Where", is_valid, write("BitShift", x, within, direction=direction), 0)


def _dropout(write: Writer, node: ir.Node) -> list[ir.Value]:
    x, ratio, mode = operand(node, 0), constant(optional_operand(node, 1)), optional_operand(node, 2)
    is_off = mode is None or ((training := constant(mode)) is not None and not training)
    if not is_off and (ratio is None or ratio):
        raise refusal(origin_of(node), "in training mode it draws random numbers")
    return [x, write("Identity", np.ones(shape_of(x), bool))] if needs_further_results(node) else [x]


def _eye_like(write: Writer, node: ir.Node) -> ir.Value:
    rows, columns = shape_of(operand(node, 0))
    return write("Identity", np.eye(rows, columns, attribute(node, "k", 0), dtype_of(node.outputs[0])))


def _cast_like(write: Writer, node: ir.Node) -> ir.Value:
    return write.cast(operand(node, 0), operand(node, 1).dtype)


SPELLINGS: dict[str, Spelling] = {
    "BitShift": _bit_shift,
    "CastLike": _cast_like,
    "Clip": _clip,
    "Dropout": _dropout,
    "Elu": _elu,
    "Equal": _equal,
    "EyeLike": _eye_like,
    "IsInf": _is_inf,
    "Mod": _mod,
    "OneHot": RULES["OneHot"],
    "Pow": _pow,
    "Selu": _selu,
    "Shrink": _shrink,
    "Sign": _sign,
    "ThresholdedRelu": _thresholded_relu,
}
