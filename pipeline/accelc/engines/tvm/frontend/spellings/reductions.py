"""Reductions, normalisations, and what is left of an operator when an operand is empty."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, operand, optional_operand
from accelc.graph.writer import Writer

from ...sizes import bounds, is_open
from ..speller import Spelling
from ..values import shape_of
from .common import along, dtype_of, ints, is_float, needs_further_results, reshaped, sliced
from .open_axes import counting

_EXACT_IN_FLOATS = 2**24
_LARGEST_DETERMINANT = 32
"""Each row takes kernels of its own."""
_OF_ONE_TERM = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}
_KINDS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


def _reduce(write: Writer, node: ir.Node) -> ir.Value | None:
    x, given = operand(node, 0), optional_operand(node, 1)
    if (axes := ints() if given is None else constant(given)) is None:
        return None
    if not shape_of(x) or (not axes.size and attribute(node, "noop_with_empty_axes", 0)):
        if node.op_type == "ReduceSumSquare":
            return write("Mul", x, x)
        return write(_OF_ONE_TERM.get(node.op_type, "Identity"), x)
    keeps = attribute(node, "keepdims", 1)
    if x.dtype == ir.DataType.BOOL:
        return write("Greater", write(node.op_type, write.cast(x, ir.DataType.FLOAT), given, keepdims=keeps), 0)
    if node.op_type != "ReduceLogSumExp" or not is_float(x):
        return None
    largest = write("ReduceMax", x, given)
    shift = write("Where", write("IsInf", largest), 0, largest)
    total = write("Log", write("ReduceSum", write("Exp", write("Sub", x, shift)), given))
    return reshaped(write, write("Add", total, shift), *shape_of(node.outputs[0]))


def _position_of_extreme(write: Writer, node: ir.Node) -> ir.Value:
    """A NaN counts as both the largest and the smallest. TVM gives -1 for a row at the end of its type's range."""
    x, axis = operand(node, 0), attribute(node, "axis", 0)
    size, takes_last = shape_of(x)[axis], attribute(node, "select_last_index", 0)
    extreme = write(node.op_type.replace("Arg", "Reduce"), x, ints(axis))
    is_it = write("Equal", x, extreme)
    if is_float(x):
        is_it = write("Or", is_it, write("IsNaN", x))
    kind = ir.DataType.FLOAT if bounds(size)[1] <= _EXACT_IN_FLOATS else ir.DataType.INT64
    if is_open(size):
        places = write.cast(reshaped(write, counting(write, size), *along(axis, len(shape_of(x)))), kind)
        candidates = write("Where", is_it, places, write("Cast", ints(0 if takes_last else size - 1), to=kind))
    else:
        listing = np.arange(size, dtype=kind.numpy())
        candidates = write("Where", is_it, listing.reshape(along(axis, len(shape_of(x)))), listing[takes_last - 1, ...])
    keeps = attribute(node, "keepdims", 1)
    chosen = write("ReduceMax" if takes_last else "ReduceMin", candidates, ints(axis), keepdims=keeps)
    return write.cast(chosen, ir.DataType.INT64)


def _hardmax(write: Writer, node: ir.Node) -> ir.Value:
    x, axis = operand(node, 0), attribute(node, "axis", -1)
    places = np.arange(shape_of(x)[axis], dtype=np.int64).reshape(along(axis, len(shape_of(x))))
    return write.cast(write("Equal", write("ArgMax", x, axis=axis), places), x.dtype)


def _running_product(write: Writer, node: ir.Node) -> ir.Value | None:
    """Each round doubles the number of factors in every product."""
    x, given = operand(node, 0), constant(operand(node, 1))
    if given is None:
        return None
    size = shape_of(x)[axis := given.item()]

    def shifted(value: ir.Value, places: int) -> ir.Value:
        pads = ints(-places, places) if attribute(node, "reverse", 0) else ints(places, -places)
        return write("Pad", value, pads, np.ones((), dtype_of(x)), ints(axis))

    products = shifted(x, 1) if attribute(node, "exclusive", 0) else x
    for rounds in range((size - 1).bit_length()):
        products = write("Mul", products, shifted(products, 1 << rounds))
    return products


def _moments(write: Writer, x: ir.Value, axes: Sequence[int]) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The mean, the deviations from it, and the variance."""
    mean = write("ReduceMean", x, ints(*axes))
    deviations = write("Sub", x, mean)
    return mean, deviations, write("ReduceMean", write("Mul", deviations, deviations), ints(*axes))


def _layer_norm(write: Writer, node: ir.Node) -> list[ir.Value] | None:
    x, bias = operand(node, 0), optional_operand(node, 2)
    axes = range(len(shape_of(x)))[attribute(node, "axis", -1) :]
    if len(axes) == 1 and not needs_further_results(node) and x.dtype != ir.DataType.DOUBLE:
        return None
    wide = x if x.dtype == ir.DataType.DOUBLE else write.cast(x, ir.DataType.FLOAT)
    mean, deviations, variance = _moments(write, wide, axes)
    factor = write("Reciprocal", write("Sqrt", write("Add", variance, attribute(node, "epsilon", 1e-5))))
    scaled = write("Mul", write.cast(write("Mul", deviations, factor), x.dtype), operand(node, 1))
    return [write("Add", scaled, bias) if bias else scaled, *(write.cast(v, ir.DataType.FLOAT) for v in (mean, factor))]


def _batch_norm(write: Writer, node: ir.Node) -> list[ir.Value] | None:
    x, rank = operand(node, 0), len(shape_of(operand(node, 0)))
    if not attribute(node, "training_mode", 0):
        return None
    mean, deviations, variance = _moments(write, x, (0, *range(2, rank)))
    gain, shift = (reshaped(write, write.cast(operand(node, n), x.dtype), *along(1, rank)) for n in (1, 2))
    factor = write("Div", gain, write("Sqrt", write("Add", variance, attribute(node, "epsilon", 1e-5))))
    kept = attribute(node, "momentum", 0.9)

    def updated(running: ir.Value, batch: ir.Value) -> ir.Value:
        change = write("Mul", write.cast(reshaped(write, batch, -1), running.dtype), 1 - kept)
        return write("Add", write("Mul", running, kept), change)

    y = write("Add", write("Mul", deviations, factor), shift)
    return [y, updated(operand(node, 3), mean), updated(operand(node, 4), variance)]


def _mean_variance_norm(write: Writer, node: ir.Node) -> ir.Value:
    _, deviations, variance = _moments(write, operand(node, 0), attribute(node, "axes", (0, 2, 3)))
    return write("Div", deviations, write("Add", write("Sqrt", variance), 1e-9))


def _lp_norm(write: Writer, node: ir.Node) -> ir.Value:
    x = operand(node, 0)
    norm = write(f"ReduceL{attribute(node, 'p', 2)}", x, ints(attribute(node, "axis", -1)))
    return write("Where", write("Equal", norm, 0), 0, write("Div", x, norm))


def _determinant(write: Writer, node: ir.Node) -> ir.Value | None:
    """Gaussian elimination. Each round brings the largest pivot to the top, and leaves a smaller matrix."""
    *outer, side, _ = shape_of(operand(node, 0))
    if side > _LARGEST_DETERMINANT:
        return None
    matrix, product = reshaped(write, operand(node, 0), math.prod(outer), side, side), write("Identity", 1)
    for size in range(side, 1, -1):
        row = write("ArgMax", write("Abs", sliced(write, matrix, 2, 0, 1)), axis=1)
        is_chosen = write("Equal", row, np.arange(size, dtype=np.int64)[:, None])
        chosen = write("ReduceSum", write("Where", is_chosen, matrix, 0), ints(1))
        others = sliced(write, write("Where", is_chosen, sliced(write, matrix, 1, 0, 1), matrix), 1, 1, size)
        pivot = sliced(write, chosen, 2, 0, 1)
        product = write("Mul", product, write("Where", write("Equal", row, 0), pivot, write("Neg", pivot)))
        ratios = write("Div", sliced(write, others, 2, 0, 1), write("Where", write("Equal", pivot, 0), 1, pivot))
        matrix = sliced(write, write("Sub", others, write("Mul", ratios, chosen)), 2, 1, size)
    return reshaped(write, write("Mul", product, matrix), *outer)


def _gemm(write: Writer, node: ir.Node) -> ir.Value | None:
    bias = optional_operand(node, 2)
    if all(shape_of(operand(node, 0))) or bias is None:
        return None
    return write("Expand", write("Mul", bias, attribute(node, "beta", 1.0)), ints(*shape_of(node.outputs[0])))


def _scatter(write: Writer, node: ir.Node) -> ir.Value | None:
    x, indices, updates = (operand(node, position) for position in range(3))
    if not all(shape_of(updates)):
        return x
    if x.dtype != ir.DataType.BOOL or attribute(node, "reduction", "none") == "none":
        return None
    x, updates = (write.cast(value, ir.DataType.FLOAT) for value in (x, updates))
    return write("Greater", write(node.op_type, x, indices, updates, **node.attributes), 0)


SPELLINGS: dict[str, Spelling] = {
    **{f"Reduce{kind}": _reduce for kind in _KINDS},
    "ArgMax": _position_of_extreme,
    "ArgMin": _position_of_extreme,
    "BatchNormalization": _batch_norm,
    "CumProd": _running_product,
    "Det": _determinant,
    "Gemm": _gemm,
    "Hardmax": _hardmax,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
}
