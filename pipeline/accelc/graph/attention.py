"""Finds masked attention, and makes a row that sees nothing give zeros.

Exporters do that with `Where(IsNaN(p), 0, p)` after the softmax. That also hides a NaN in a query, its gradient is NaN,
and ONNX Runtime's fusions drop it. A guard that looks at the mask has none of those faults.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import (
    attribute,
    bypass,
    constant,
    graph_of,
    is_used_once,
    made_by,
    nodes_of,
    operand,
    rank,
    remove_if_unused,
    set_inputs,
)
from accelc.graph.writer import Writer, write_after
from accelc.runtime.tensors import Array

_AXES_AS_INPUT = 18
_NEVER_MINUS_INFINITY = (
    *("Abs", "Cos", "Exp", "Relu", "Shape", "Sigmoid", "Sin", "Softmax", "Tanh"),
    *("Conv", "Einsum", "Gemm", "LayerNormalization", "MatMul"),  # short of overflow
)
_ONLY_FROM_FIRST_INPUT = ("CastLike", "Div", "Sub")


@dataclass(frozen=True)
class MaskedAttention:
    """`Softmax(queries @ keys + mask) @ values`, perhaps with dropout."""

    scoring: ir.Node
    masking: ir.Node
    nan_guard: ir.Node | None
    weighing: ir.Node

    @property
    def mask(self) -> ir.Value:
        return operand(self.masking, 1)


def masked_attentions(model: ir.Model) -> Iterator[MaskedAttention]:
    for weighing in nodes_of(model, "MatMul"):
        weights = operand(weighing, 0)
        if dropout := made_by(weights, "Dropout"):
            weights = operand(dropout, 0)
        if guard := _nan_guard(weights):
            weights = operand(guard, 2)
        softmax = made_by(weights, "Softmax")
        if softmax is None or attribute(softmax, "axis", -1) not in (-1, (rank(weights) or 0) - 1):
            continue
        masking = made_by(softmax.inputs[0], "Add")
        is_private = len(weights.uses()) == (2 if guard else 1) and not weights.is_graph_output()
        if masking and is_private and (scoring := made_by(masking.inputs[0], "MatMul")):
            yield MaskedAttention(scoring, masking, guard, weighing)


def _nan_guard(weights: ir.Value) -> ir.Node | None:
    where = made_by(weights, "Where")
    if where is None or not is_used_once(weights) or (test := made_by(where.inputs[0], "IsNaN")) is None:
        return None
    otherwise = known(operand(where, 1))
    return where if test.inputs[0] is where.inputs[2] and otherwise is not None and not otherwise.any() else None


def known(value: ir.Value) -> Array | None:
    """As `constant`, also for a graph whose constants are still nodes."""
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def replace_nan_guards(model: ir.Model) -> bool:
    """In a tidy graph, wherever a row can see nothing. Says whether there was any such place."""
    found = [item for item in masked_attentions(model) if item.nan_guard and may_hide_a_row(item.mask)]
    for attention in found:
        guard_by_mask(attention)
    return bool(found)


def may_hide_a_row(mask: ir.Value) -> bool:
    """Whether a whole row of it can be minus infinity."""
    if (values := constant(mask)) is not None:
        return bool(np.isneginf(np.atleast_1d(values)).all(-1).any())
    if addition := made_by(mask, "Add"):
        hiding = [term for term in addition.inputs if term and _may_hold_minus_infinity(term)]
        return len(hiding) > 1 or any(map(may_hide_a_row, hiding))
    return _may_hold_minus_infinity(mask)


def _may_hold_minus_infinity(start: ir.Value) -> bool:
    pending, seen = [start], {start}
    while pending:
        value = pending.pop()
        if value.dtype is not None and not value.dtype.is_floating_point():
            continue
        node, values = value.producer(), known(value)
        if values is not None:
            if np.isinf(values).any():
                return True
        elif node is None or node.op_type in ("If", "Log", "LogSoftmax", "Loop"):
            return True
        elif node.op_type == "ConstantOfShape":
            if "value" in node.attributes and np.isinf(attribute(node, "value").numpy()).any():
                return True
        elif node.op_type not in _NEVER_MINUS_INFINITY:
            sources = node.inputs[:1] if node.op_type in _ONLY_FROM_FIRST_INPUT else node.inputs
            pending += [source for source in sources if source is not None and source not in seen]
            seen.update(pending)
    return False


def guard_by_mask(attention: MaskedAttention) -> None:
    """Such a row attends to everything, and its result is multiplied by zero. So the attention itself still fuses."""
    mask, write = attention.mask, Writer(attention.masking)
    if is_used_once(attention.scoring.outputs[0]):  # a kernel adds only a mask that is there before its product
        attention.masking.prepend(attention.scoring)
        write = Writer(attention.scoring)
    is_seen = write("Where", write("Equal", mask, -np.inf), 0.0, 1.0)  # OpenVINO's maximum is never minus infinity
    if graph_of(attention.masking).opset_imports.get("", _AXES_AS_INPUT) < _AXES_AS_INPUT:
        factor = write("ReduceMax", is_seen, axes=[-1])
    else:
        factor = write("ReduceMax", is_seen, np.array([-1], np.int64))
    opened = write("Where", write("Equal", factor, 0.0), 0.0, mask)
    opened.type, opened.shape = mask.type, mask.shape
    attention.masking.replace_input_with(1, opened)
    result = attention.weighing.outputs[0]
    if _is_same_for_all_heads(mask) and (joined := _with_heads_joined(result)):
        factor, result = write("Squeeze", factor, np.array([1], np.int64)), joined
    write_after(result, "unguarded", "Mul")
    set_inputs(result.consumers()[0], [result, factor])
    if guard := attention.nan_guard:
        weights = operand(guard, 2)
        bypass(guard, weights)
        for user in weights.consumers():
            remove_if_unused(user)


def _is_same_for_all_heads(mask: ir.Value) -> bool:
    return mask.shape is not None and len(mask.shape) == 4 and mask.shape[1] == 1


def _with_heads_joined(result: ir.Value) -> ir.Value | None:
    """As [batch, position, channel], which is where ONNX Runtime's fused attention ends."""
    moving = result.consumers()[0] if is_used_once(result) else None
    if moving is None or moving.op_type != "Transpose" or list(attribute(moving, "perm", ())) != [0, 2, 1, 3]:
        return None
    joining = moving.outputs[0].consumers()[0] if is_used_once(moving.outputs[0]) else None
    if joining is None or joining.op_type != "Reshape":
        return None
    before, after = moving.outputs[0].shape, joining.outputs[0].shape
    fits = before is not None and after is not None and len(after) == 3 and list(after[:2]) == list(before[:2])
    return joining.outputs[0] if fits else None
