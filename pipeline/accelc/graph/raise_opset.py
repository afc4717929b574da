"""Brings a graph of an older opset up to a newer one."""

import onnx
import onnx_ir as ir

from accelc.graph.editing import MODULE, attribute, nodes_of, set_attribute
from accelc.runtime.errors import EngineError
from accelc.runtime.faults import engine_errors

_LARGEST_SHOWN_BYTES = 1024


def raise_opset(model: ir.Model, opset: int) -> ir.Model:
    """Gives a new model, which shares the old one's weights. Raises `EngineError` if an operator has no newer form."""
    old = model.opset_imports[""]
    if old < 9 and next(nodes_of(model, "Scan"), None):  # the converter would drop an axis of its inputs
        raise EngineError(f"Opset {old} cannot be raised to {opset}: Scan lost its batch axis in opset 9.")
    # ONNX's converter takes a serialised model, which cannot pass 2 GB, so it sees large weights as inputs.
    outline = model.clone()
    hidden = {}
    for name, value in tuple(outline.graph.initializers.items()):
        if value.const_value is not None and value.const_value.nbytes > _LARGEST_SHOWN_BYTES:
            hidden[name] = value.const_value
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
            outline.graph.initializers.pop(name)
            outline.graph.inputs.append(value)
    outline.ir_version = max(outline.ir_version, 4)  # before that, every initializer had to be an input too
    with engine_errors(f"Opset {old} cannot be raised to {opset}"):
        raised = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(outline), opset))
    for value in tuple(raised.graph.inputs):
        if value.name in hidden:
            raised.graph.inputs.remove(value)
            value.const_value = hidden[value.name]
            raised.graph.register_initializer(value)
    modules = {node.outputs[0].name: node.metadata_props.get(MODULE) for node in model.graph.all_nodes()}
    for node in raised.graph.all_nodes():
        if module := modules.get(node.outputs[0].name):
            node.metadata_props[MODULE] = module
    if old < 11:
        _keep_old_resizing(raised)
    return raised


def _keep_old_resizing(model: ir.Model) -> None:
    """Opset 11 moved the default sampling positions, and the converter does not make up for it."""
    for node in nodes_of(model, "Resize"):
        set_attribute(node, "coordinate_transformation_mode", "asymmetric")
        if attribute(node, "mode", "nearest") == "nearest":
            set_attribute(node, "nearest_mode", "floor")
