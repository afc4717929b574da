"""Replaces operators by the definitions that the ONNX standard gives them in terms of others."""

from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from accelc.graph.schemas import default_of, schema_of

_DOMAIN = "accelc.definitions"


def definition_of(node: ir.Node, opset: int) -> ir.Function | None:
    schema: Any = schema_of(node.op_type, opset)
    if schema is None or node.op_type == "AffineGrid":  # whose definition gives Range operands of the wrong rank
        return None
    if versions := [version for version in schema.function_opset_versions if version <= opset]:
        content = schema.get_function_with_opset_version(max(versions))
    elif versions := [version for version in schema.context_dependent_function_opset_versions if version <= opset]:
        types = [_type_of(value).SerializeToString() for value in node.inputs]
        described = ir.serde.serialize_node(node).SerializeToString()
        content = schema.get_context_dependent_function_with_opset_version(max(versions), described, types)
    else:
        return None
    proto = onnx.FunctionProto.FromString(content)
    made = {name for step in proto.node for name in step.output}
    while proto.output and proto.output[-1] not in made:  # optional outputs that this node does not ask for
        proto.output.pop()
    if not made.issuperset(proto.output) or len(proto.output) < len(node.outputs):
        return None
    function = ir.serde.deserialize_function(proto)
    return function if len(function) else None  # it is empty where the types are not known


def inline(model: ir.Model, definitions: dict[ir.Node, ir.Function]) -> None:
    opset = model.opset_imports[""]
    for number, (node, function) in enumerate(definitions.items()):
        if schema := schema_of(node.op_type, opset):
            for name in schema.attributes.keys() - node.attributes.keys():
                if default := default_of(schema, name):
                    node.attributes[name] = default
        node.resize_outputs(len(function.outputs))
        function.opset_imports[""] = opset
        node.domain = function.domain = _DOMAIN
        node.op_type = function.name = f"{function.name}{number}"
        model.functions[function.identifier()] = function
    if definitions:
        common.InlinePass()(model)


def _type_of(value: ir.Value | None) -> onnx.TypeProto:
    return onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type
