"""What the ONNX standard says of an operator: its parameters and types, and its definition in terms of others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx_ir.passes import common

Values = Sequence[ir.Value | None]

_DOMAIN = "accelc.definitions"


@cache
def schema_of(op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def type_name(dtype: ir.DataType) -> str:
    return dtype.name.lower()


def parameters_of(values: Values, formal: Sequence[Any]) -> Iterator[tuple[int, ir.Value, Any]]:
    """Each of a node's inputs or outputs with its position and its formal parameter, the last of which may repeat."""
    for index, value in enumerate(values):
        if value is not None and value.name != "" and formal:
            yield index, value, formal[min(index, len(formal) - 1)]


def bound_types(schema: OpSchema, inputs: Values, outputs: Values) -> dict[str, set[str]]:
    """The known element types that a node gives each of the schema's type parameters."""
    bound = defaultdict(set)
    for _, value, parameter in (*parameters_of(inputs, schema.inputs), *parameters_of(outputs, schema.outputs)):
        if isinstance(value.type, ir.TensorType) and parameter.is_homogeneous:
            bound[parameter.type_str].add(type_name(value.type.dtype))
    return dict(bound)


def default_of(schema: OpSchema, name: str) -> ir.Attr | None:
    default = schema.attributes[name].default_value
    return ir.serde.deserialize_attribute(default) if default.type else None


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
    """Replaces each of these nodes by its definition."""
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
