"""Finds the inputs that a model's own loss reads as classes."""

import onnx_ir as ir

from accelc.graph.edits import attribute, operand, static_shape
from accelc.runtime.training.recipe import Classes

_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def own_labels(model: ir.Model) -> dict[str, Classes]:
    """An input that has any other use may hold other things too, and is left out."""
    found = {str(value.name): _uses(value) for value in model.graph.inputs}
    return {name: only for name, uses in found.items() if len(uses) == 1 and (only := next(iter(uses)))}


def _uses(value: ir.Value) -> set[Classes | None]:
    uses: set[Classes | None] = set()
    for node, index in value.uses():
        if node.op_type in _KEEP_VALUES and index == 0:
            uses |= _uses(node.outputs[0])
        elif node.op_type in _LOSSES and index == 1 and (shape := static_shape(operand(node, 0))):
            uses.add(Classes(shape[1], attribute(node, "ignore_index", None)))
        else:
            uses.add(None)
    return uses
