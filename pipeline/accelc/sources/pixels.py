"""Sees in a graph whether it scales its own pixels, for a model that does not say."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import constant
from accelc.runtime.inputs.images import scale_before
from accelc.runtime.tensors import Array

_KEEP_THE_RANGE = {
    "Add", "Cast", "Concat", "Gather", "Identity", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Sub",
    "Transpose", "Unsqueeze",
}  # fmt: skip


def implied_scale(model: ir.Model, name: str) -> float | None:
    """None unless the first thing that it does to this input is to shrink it as only raw pixels need."""
    value = next((value for value in model.graph.inputs if value.name == name), None)
    factors: Array = np.ones(())
    while value is not None and (users := [node for node in value.consumers() if node.op_type != "Shape"]):
        node = users[0]
        others = [constant(other) for other in node.inputs if other is not value]
        number = others[0] if len(others) == 1 else None
        if len(users) > 1 and len({user.op_type for user in users}) > 1:
            break
        if node.op_type == "Mul" and number is not None:
            factors = factors * np.abs(number).mean()
        elif node.op_type == "Div" and number is not None and number.any() and node.inputs[0] is value:
            factors = factors / np.abs(number).mean()
        elif node.op_type not in _KEEP_THE_RANGE:
            break
        value = node.outputs[0]
    return scale if (scale := scale_before(factors)) >= 1 and factors else None
