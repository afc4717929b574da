"""An average of a pointwise convolution's results is that convolution of the averages, which has fewer pixels."""

from math import prod

import onnx_ir as ir

from accelc.graph.edits import attribute, bypass, constant, is_used_once, made_by, nodes_of
from accelc.graph.writer import Writer


def pool_before_convolving(model: ir.Model) -> None:
    for pool in list(nodes_of(model, "AveragePool")):
        node = made_by(pool.inputs[0], "Conv")
        if not node or not is_used_once(node.outputs[0]) or (weights := constant(node.inputs[1])) is None:
            continue
        is_pointwise = prod((*weights.shape[2:], *attribute(node, "strides", ()))) == 1
        if is_pointwise and prod(attribute(pool, "strides", ())) > 1 and not (_pads(node) or _pads(pool)):
            node.replace_input_with(0, Writer(node)("AveragePool", node.inputs[0], **pool.attributes))
            node.outputs[0].shape = None
            bypass(pool, node.outputs[0])


def _pads(node: ir.Node) -> bool:
    return any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "NOTSET").startswith("SAME")
