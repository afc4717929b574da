"""Guards 64-bit integer arithmetic on devices that do it in 32 bits, by doing it again in floats."""

import numpy as np
import onnx_ir as ir

from accelc.runtime.runners.arguments import OVERFLOW

from ..ops import Guard
from .fusion import Fusion
from .network import IndexCheck, origin_of
from .planner import Planner, shape_of
from .views import View

_ARITHMETIC = ("Add", "Mul", "Sub")


def guard_overflow(planner: Planner, node: ir.Node) -> None:
    """A run then ends in an error, and not in a result that has wrapped round."""
    if planner.traits.integers == "int64" or node.domain or node.outputs[0].dtype != ir.DataType.INT64:
        return
    if node.op_type not in _ARITHMETIC and not (node.op_type == "Cast" and planner.is_float(node.inputs[0])):
        return
    result, (first, *others) = node.outputs[0], map(planner.view, node.inputs)
    fusion = Fusion(planner, result).then("Add", 0.0)  # which makes a float of an integer
    for other in others:
        fusion.then(node.op_type, other)
    flags, safe, stray = (
        View.new(shape_of(result), np.int32),
        View.new(shape_of(result), np.int32),
        View.new((), np.int64),
    )
    fusion.then("Abs").then("GreaterOrEqual", 2.0**31).map(first.broadcast(flags.shape), fusion.tensors_into(flags))
    planner.add(Guard(flags.size, 1, 1, flags.dtype.name), [safe, stray, flags])  # a flag is no index for an axis of 1
    planner.network.checks.append(IndexCheck(stray, origin_of(node), OVERFLOW))
