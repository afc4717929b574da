"""What the ONNX standard says of an operator."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

Values = Sequence[ir.Value | None]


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
