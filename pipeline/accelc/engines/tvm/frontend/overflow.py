"""Guards 64-bit integer arithmetic on devices that do it in 32 bits, by doing it again in floats."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute
from accelc.runtime.runners.arguments import OVERFLOW

from ..ops import Guard
from .fusion import Fusion
from .network import ORIGIN, IndexCheck, origin_of
from .planner import Planner, Rule
from .values import set_shape, shape_of
from .views import View

_ARITHMETIC = ("Add", "Mul", "Sub")
_PRODUCTS = ("Einsum", "Gemm", "MatMul")
_SUMS = ("CumSum", "ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare")


def guard_overflow(planner: Planner, node: ir.Node, lower: Rule) -> None:
    """A run then ends in an error, and not in a result that has wrapped round."""
    if planner.traits.integers == "int64" or node.domain or node.outputs[0].dtype != ir.DataType.INT64:
        return
    result = node.outputs[0]
    if node.op_type in _ARITHMETIC or (node.op_type == "Cast" and planner.is_float(node.inputs[0])):
        first, *others = map(planner.view, node.inputs)
    elif node.op_type in _PRODUCTS + _SUMS or attribute(node, "reduction") in ("add", "mul"):
        first, others = _in_floats(planner, node, lower), []
    else:
        return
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


def _in_floats(planner: Planner, node: ir.Node, lower: Rule) -> View:
    """Lowers a twin of the node that is no part of the graph, and gives its result."""

    def twin_of(value: ir.Value, is_term: bool) -> ir.Value:
        kind = ir.TensorType(ir.DataType.FLOAT) if is_term else value.type
        set_shape(twin := ir.Value(name=value.name, type=kind), shape_of(value))
        return twin

    # The second input of any but a product holds axes or indices.
    inputs = [value and twin_of(value, n != 1 or node.op_type in _PRODUCTS) for n, value in enumerate(node.inputs)]
    for value, twin in zip(node.inputs, inputs, strict=True):
        if value and twin:
            planner.views[twin] = view = planner.view(value)
            if twin.dtype != value.dtype:
                planner.views[twin] = floats = View.new(view.shape)
                fusion = Fusion(planner, value).then("Add", 0.0)
                fusion.map(view, fusion.tensors_into(floats))
    result = twin_of(node.outputs[0], is_term=True)
    step = ir.node(node.op_type, inputs, dict(node.attributes), outputs=[result])
    step.meta[ORIGIN] = origin_of(node)
    ir.Graph([], [result], nodes=[step])  # since a result that nothing needs is not kept
    lower(planner, step)
    return planner.view(result)
