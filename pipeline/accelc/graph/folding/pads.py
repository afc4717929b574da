"""Moves padding with zeros into the convolution or pooling that follows it."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import (
    attribute,
    constant,
    is_used_once,
    made_by,
    nodes_of,
    operand,
    optional_operand,
    remove_if_unused,
    set_attribute,
)
from accelc.graph.simplify import permutation
from accelc.runtime.tensors import Array


def fold_pads(model: ir.Model) -> None:
    for node in nodes_of(model, "Conv", "MaxPool", "AveragePool"):
        transpose = made_by(node.inputs[0], "Transpose")
        reader = transpose if transpose and is_used_once(transpose.outputs[0]) else node
        pad = made_by(reader.inputs[0], "Pad")
        if pad is None or (widths := _zero_padding(pad)) is None:
            continue
        if reader is not node:
            widths = widths[:, permutation(reader)]
        if not widths[:, :2].any() and _can_take(node, pad, widths[:, 2:]):
            own = attribute(node, "pads", 0)
            set_attribute(node, "pads", (widths[:, 2:].ravel() + own).tolist())
            node.attributes.pop("auto_pad", None)
            if node.op_type == "AveragePool":
                set_attribute(node, "count_include_pad", 1)
            reader.replace_input_with(0, operand(pad, 0))
            if reader is not node:
                reader.outputs[0].shape = None
            remove_if_unused(pad)


def _zero_padding(pad: ir.Node) -> Array | None:
    """The widths before each axis, above those after it."""
    widths, given_fill = constant(pad.inputs[1]), optional_operand(pad, 2)
    fill = np.zeros(1) if given_fill is None else constant(given_fill)
    if widths is None or (widths < 0).any() or attribute(pad, "mode", "constant") != "constant":
        return None
    if optional_operand(pad, 3) is not None or fill is None or fill.any():
        return None
    return widths.reshape(2, -1)


def _can_take(node: ir.Node, pad: ir.Node, widths: Array) -> bool:
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    if node.op_type == "Conv":
        return True
    if attribute(node, "ceil_mode", 0) or np.any(attribute(node, "pads", 0)) or len(node.outputs) > 1:
        return False
    if np.any(np.not_equal(attribute(node, "dilations", 1), 1)) or (widths >= attribute(node, "kernel_shape")).any():
        return False
    # Max pooling ignores its own padding, which is the same as zeros only if nothing is below zero.
    return node.op_type == "AveragePool" or made_by(pad.inputs[0], "Relu", "Sigmoid") is not None
