"""Spells operators so that NaN and infinity come out of them as they do in PyTorch, on engines that would lose them.

It adds only standard operators, and needs no other pass after it.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from accelc.graph.edits import attribute, become, constant, nodes_of, operand, optional_operand, set_inputs
from accelc.graph.ranges import from_values
from accelc.graph.writer import Writer, write_after
from accelc.runtime.tensors import Array

_ELEMENTWISE = (
    *("Celu", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Max", "Min", "Mish", "PRelu"),
    *("Relu", "Selu", "Sigmoid", "Sign", "Softplus", "Tanh"),
)


def keep_nan(model: ir.Model, operators: Collection[str] | None = None) -> bool:
    """Mends these operators, or all that some engine is known to get wrong. Says whether there were any."""
    wanted = RULES.keys() if operators is None else operators
    nodes = [node for node in nodes_of(model) if node.op_type in wanted and _is_at_risk(node)]
    for node in nodes:
        RULES[node.op_type](node)
    NameFixPass()(model)  # an earlier pass may have given the same names to the same node's steps
    return bool(nodes)


def rounds_inputs(model: ir.Model) -> bool:
    """Whether a float input reaches a cast to integers, which makes of NaN whatever number the processor likes."""
    reached = from_values(model.graph, filter(_is_float, model.graph.inputs))
    casts = (node for node in nodes_of(model, "Cast") if ir.DataType(attribute(node, "to")).is_integer())
    return any(_is_float(operand(node, 0)) and operand(node, 0) in reached for node in casts)


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _is_at_risk(node: ir.Node) -> bool:
    if node.op_type == "Cast" and attribute(node, "to") != ir.DataType.BOOL:
        return False
    return _is_float(operand(node, 0))


def _number(node: ir.Node, number: float) -> Array:
    dtype = operand(node, 0).dtype
    assert dtype is not None
    return np.array(number, dtype.numpy())


def _after(node: ir.Node, index: int = 0) -> tuple[Writer, ir.Value]:
    """A writer whose `finish` replaces an output of the node, and that output as the node gives it."""
    raw = node.outputs[index]
    anchor = write_after(raw, "raw", "Identity").producer()
    assert anchor is not None
    return Writer(anchor), raw


def _again(write: Writer, node: ir.Node, op_type: str, first: ir.Value, **changes: Any) -> ir.Value:
    """Over the same windows or axes as the node."""
    attributes = {name: item.value for name, item in node.attributes.items()} | changes
    return write(op_type, first, *node.inputs[1:], **attributes)


def _flags(write: Writer, condition: ir.Value) -> ir.Value:
    return write("Cast", condition, to=ir.DataType.FLOAT)


def _is_set(write: Writer, flags: ir.Value) -> ir.Value:
    return write("Less", np.array(0, np.float32), flags)


def _pass_through(node: ir.Node) -> None:
    write, result = _after(node)
    for value in filter(None, node.inputs):
        if (array := constant(value)) is None or np.isnan(array).any():
            result = write("Where", write("IsNaN", value), value, result)
    write.finish(result)


def _clip(node: ir.Node) -> None:
    """A missing bound stands for the largest finite number, which infinity would be cut to."""
    x, low, high = operand(node, 0), optional_operand(node, 1), optional_operand(node, 2)
    if (low is None) != (high is None):
        become(node, "Max" if high is None else "Min", [x, low or high])
    elif low is None:
        become(node, "Identity", [x])
    _pass_through(node)


def _threshold(node: ir.Node) -> None:
    x, zero = operand(node, 0), _number(node, 0)
    become(node, "Where", [Writer(node)("Less", _number(node, attribute(node, "alpha", 1.0)), x), x, zero])
    write, result = _after(node)
    write.finish(write("Where", write("IsNaN", x), x, result))


def _shrink(node: ir.Node) -> None:
    (write, result), x = _after(node), operand(node, 0)
    write.finish(write("Where", write("Less", write("Abs", x), _number(node, np.inf)), result, x))


def _remainder(node: ir.Node) -> None:
    (write, result), x, infinity = _after(node), operand(node, 0), _number(node, np.inf)
    is_whole = write("And", write("Less", write("Abs", x), infinity), write("IsInf", operand(node, 1)))
    write.finish(write("Where", is_whole, x, result))


def _comparison(node: ir.Node) -> None:
    """Engines negate the opposite comparison, which makes it hold for NaN."""
    write, pair = Writer(node), node.inputs[:: -1 if node.op_type.startswith("Greater") else 1]
    if node.op_type == "Greater":
        become(node, "Less", pair)
    else:
        become(node, "Or", [write("Less", *pair), write("Equal", *pair)])


def _truth(node: ir.Node) -> None:
    become(node, "Not", [Writer(node)("Equal", operand(node, 0), _number(node, 0))])


def _extreme(node: ir.Node) -> None:
    """Kernels start from the largest finite number, and pass over NaN."""
    (write, result), x = _after(node), operand(node, 0)
    largest = "ReduceMax" if node.op_type.startswith("Reduce") else node.op_type
    weakest = _number(node, np.inf if node.op_type == "ReduceMin" else -np.inf)
    others = _again(write, node, largest, _flags(write, write("Not", write("Equal", x, weakest))))
    nans = _again(write, node, largest, _flags(write, write("IsNaN", x)))
    result = write("Where", _is_set(write, others), result, weakest)
    write.finish(write("Where", _is_set(write, nans), _number(node, np.nan), result))


def _position(node: ir.Node) -> None:
    """NaN is both the largest and the smallest."""
    write, result = _after(node)
    nans = _flags(write, write("IsNaN", operand(node, 0)))
    has_nan = _is_set(write, _total(write, nans, attribute(node, "axis", 0), attribute(node, "keepdims", 1)))
    write.finish(write("Where", has_nan, _again(write, node, "ArgMax", nans), result))


def _total(write: Writer, flags: ir.Value, axis: int, keepdims: int = 1) -> ir.Value:
    return write("ReduceSum", flags, np.array([axis], np.int64), keepdims=keepdims)


def _softmax(node: ir.Node) -> None:
    """A row is NaN if it has NaN or infinity, or nothing but minus infinity."""
    (write, result), x, nan = _after(node), operand(node, 0), _number(node, np.nan)

    def is_in_row(condition: ir.Value) -> ir.Value:
        return _is_set(write, _total(write, _flags(write, condition), attribute(node, "axis", -1)))

    result = write("Where", is_in_row(write("Less", _number(node, -np.inf), x)), result, nan)
    write.finish(write("Where", is_in_row(write("Not", write("Less", x, _number(node, np.inf)))), nan, result))


def _top(node: ir.Node) -> None:
    """NaN sorts above infinity."""
    x, before, infinity = operand(node, 0), Writer(node), _number(node, np.inf)
    below = before("Min", x, np.array(np.nextafter(infinity, _number(node, 0))))
    write, _ = _after(node)
    write.finish(write("GatherElements", x, node.outputs[1], axis=attribute(node, "axis", -1)))
    set_inputs(node, [before("Where", before("IsNaN", x), infinity, below), *node.inputs[1:]])


def _recurrence(node: ir.Node) -> None:
    """Kernels clip their gates. A NaN spoils the state of its own step, and of each later one."""
    before, x, zero = Writer(node), operand(node, 0), np.array(0)
    nans, is_step = _total(before, _flags(before, before("IsNaN", x)), 2), None
    if lengths := optional_operand(node, 4):
        steps = before("Range", zero, before("Gather", before("Shape", x), zero), np.array(1))
        lengths = before("Cast", before("Reshape", lengths, np.array([-1, 1])), to=ir.DataType.INT64)
        is_step = _flags(before, before("Less", before("Reshape", steps, np.array([-1, 1, 1])), lengths))
        nans = before("Mul", nans, is_step)
    turns = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[attribute(node, "direction", "forward")]
    so_far = [before("Unsqueeze", before("CumSum", nans, zero, reverse=turn), np.array([1])) for turn in turns]
    each, last = before("Concat", *so_far, axis=1), _total(before, nans, 0)
    for state in filter(None, node.inputs[5:7]):
        given = _total(before, _flags(before, before("IsNaN", state)), 2)
        each, last = before("Add", each, given), before("Add", last, given)
    if is_step:
        each = before("Mul", each, before("Unsqueeze", is_step, np.array([1])))
    for index, output in enumerate(node.outputs):
        if output.uses() or output.is_graph_output():
            write, result = _after(node, index)
            write.finish(write("Where", _is_set(write, last if index else each), _number(node, np.nan), result))


RULES: dict[str, Callable[[ir.Node], None]] = {
    **dict.fromkeys(_ELEMENTWISE, _pass_through),
    **dict.fromkeys(("Greater", "GreaterOrEqual", "LessOrEqual"), _comparison),
    **dict.fromkeys(("GlobalMaxPool", "MaxPool", "ReduceLogSumExp", "ReduceMax", "ReduceMin"), _extreme),
    **dict.fromkeys(("ArgMax", "ArgMin"), _position),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrence),
    "Cast": _truth,
    "Clip": _clip,
    "Mod": _remainder,
    "Shrink": _shrink,
    "ThresholdedRelu": _threshold,
    "TopK": _top,
}
