"""Makes a graph round at random, which shows how much of a difference rounding alone can explain."""

import itertools

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import constant, nodes_of, operand
from accelc.graph.writer import Writer, write_after

# Those that engines compute in different orders, or by different formulas.
_INEXACT = (
    *("Attention", "AveragePool", "Conv", "ConvTranspose", "CumSum", "DFT", "Det", "Einsum", "GRU", "Gemm"),
    *("GlobalAveragePool", "GridSample", "LSTM", "MatMul", "RNN", "Resize", "STFT"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
    *("ReduceL2", "ReduceLogSumExp", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
    *("Cos", "Erf", "Exp", "Gelu", "Log", "LogSoftmax", "Pow", "Sigmoid", "Sin", "Softmax", "Sqrt", "Tan", "Tanh"),
)
QUANTISING = ("DynamicQuantizeLinear", "QuantizeLinear")
_HALF_A_STEP = 2.0**-8
"""A number is seldom near enough to a step for rounding to carry it over, but in some call it will be."""
_LAST_PLACES = 2


def add_rounding_noise(model: ir.Model) -> bool:
    """Says whether there was anything to round."""
    nodes = [node for node in nodes_of(model, *_INEXACT, *QUANTISING, "TopK") if _computes_with_floats(node)]
    seeds = map(float, itertools.count())
    for node in nodes:
        given, write = operand(node, 0), Writer(node)
        assert given.dtype is not None
        share = _HALF_A_STEP if node.op_type in QUANTISING else _LAST_PLACES * float(np.finfo(given.dtype.numpy()).eps)
        if node.op_type == "TopK":  # which of equal scores comes first is left to each engine
            size = write("Add", write("Abs", given), 1e-30)
            node.replace_input_with(
                0, write("Add", given, write("Mul", size, _noise(write, given, share, next(seeds))))
            )
            continue
        node.replace_input_with(0, _rounded(write, given, share, next(seeds)))
        if node.op_type in _INEXACT and (result := node.outputs[0]).name:
            after = Writer(write_after(result, "exact", "Identity").producer() or node)
            after.finish(_rounded(after, result, share, next(seeds)))
    return bool(nodes)


def _computes_with_floats(node: ir.Node) -> bool:
    is_constant = all(value is None or constant(value) is not None for value in node.inputs)
    return not is_constant and operand(node, 0).dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _rounded(write: Writer, value: ir.Value, share: float, seed: float) -> ir.Value:
    """Whole numbers are left, since masks, counts and sizes are exact on every engine."""
    moved = write("Add", value, write("Mul", value, _noise(write, value, share, seed)))
    return write("Where", write("Equal", value, write("Floor", value)), value, moved)


def _noise(write: Writer, like: ir.Value, share: float, seed: float) -> ir.Value:
    drawn = write("RandomUniformLike", like, dtype=ir.DataType.FLOAT, low=-share, high=share, seed=seed)
    return write("CastLike", drawn, like)
