"""int8 as TensorRT and MIGraphX take it: signed activations whose zero is 0, and biases in float."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import OPTIONAL_ROUNDING, constant, nodes_of, operand, remove_if_unused, set_constant
from accelc.graph.tidy import sweep


def make_symmetric(model: ir.Model) -> None:
    """Each grid keeps its range. One that had only positive values thus loses a bit."""
    for node in nodes_of(model, "QuantizeLinear"):
        scale, zero = (constant(value) for value in (*node.inputs, None)[1:3])
        if OPTIONAL_ROUNDING in node.metadata_props and scale is not None and zero is not None:
            wider = np.float32(scale * max(zero.item(), 255 - zero.item()) / 127)
            node.outputs[0].dtype = ir.DataType.INT8
            for conversion in (node, *node.outputs[0].consumers()):
                set_constant(conversion, 1, np.asarray(wider))
                set_constant(conversion, 2, np.zeros((), np.int8))
    for node in list(nodes_of(model, "DequantizeLinear")):
        steps, scales = (constant(operand(node, position)) for position in (0, 1))
        if steps is not None and scales is not None and steps.dtype == np.int32 and steps.ndim == 1:
            for user, position in tuple(node.outputs[0].uses()):
                set_constant(user, position, steps.astype(np.float32) * scales)
            remove_if_unused(node)
    sweep(model)
