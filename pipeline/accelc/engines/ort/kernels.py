"""Which operators and types a provider has kernels for, and how a node is moved to a type that has one.

`scripts/kernel_tables.py` reads the tables from the real wheels.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, nodes_of, operand
from accelc.graph.schemas import bound_types, parameters_of, schema_of, type_name
from accelc.graph.writer import Writer

_INT32, _INT64, _FLOAT = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT
_EXACT_SUBSTITUTES = {"bool": (_INT32, _FLOAT), "int32": (_INT64,)}


@dataclass(frozen=True)
class KernelTable:
    provider: str
    kernels: dict[str, dict[str, dict[str, str]]]
    """By operator, by the opset that defined this version of it, by type parameter: the types, between spaces."""

    def lacking(self, model: ir.Model) -> Iterator[ir.Node]:
        """The nodes without a kernel. The caller may edit the graph meanwhile."""
        opset = model.opset_imports[""]
        for node in nodes_of(model):
            if node.op_type != "Constant" and (self.refused_types(node, opset) != set() or self._is_exception(node)):
                yield node

    def refused_types(self, node: ir.Node, opset: int) -> set[str] | None:
        """The type parameters whose types keep the node off the device, or None if no type would do."""
        schema, allowed = schema_of(node.op_type, opset), self.types_of(node.op_type, opset)
        if schema is None or allowed is None:
            return None
        bound = bound_types(schema, node.inputs, node.outputs)
        return {name for name, types in bound.items() if name in allowed and not types <= allowed[name]}

    def types_of(self, op_type: str, opset: int) -> dict[str, set[str]] | None:
        schema = schema_of(op_type, opset)
        found = self.kernels.get(op_type, {}).get(str(schema.since_version)) if schema else None
        return None if found is None else {name: set(types.split()) for name, types in found.items()}

    def _is_exception(self, node: ir.Node) -> bool:
        """Limits that a provider applies after it has found a kernel, and that no table shows."""
        is_scatter = node.op_type in ("ScatterElements", "ScatterND")
        return self.provider == "dml" and is_scatter and attribute(node, "reduction", "none") != "none"


@cache
def kernel_table(provider: str) -> KernelTable | None:
    file = resources.files(__package__) / "tables" / f"{provider}.json"
    return KernelTable(provider, json.loads(file.read_bytes())["kernels"]) if file.is_file() else None


def retype(node: ir.Node, table: KernelTable, opset: int, narrow: bool) -> bool:
    """Runs a node in a type that has a kernel, and says whether it could. With `narrow`, int64 may become int32."""
    schema, allowed = schema_of(node.op_type, opset), table.types_of(node.op_type, opset)
    refused = table.refused_types(node, opset)
    if schema is None or allowed is None or not refused or len(node.outputs) > 1 or node.op_type == "Cast":
        return False
    substitutes = _EXACT_SUBSTITUTES | ({"int64": (_INT32,)} if narrow else {})
    bound, chosen = bound_types(schema, node.inputs, node.outputs), {}
    for name in refused:
        fitting = [dtype for dtype in substitutes.get(min(bound[name]), ()) if type_name(dtype) in allowed[name]]
        if not fitting or all(parameter.type_str != name for parameter in schema.inputs):
            return False
        chosen[name] = fitting[0]
    dtypes = {index: chosen.get(formal.type_str) for index, _, formal in parameters_of(node.inputs, schema.inputs)}
    for index, dtype in dtypes.items():
        array = constant(node.inputs[index])
        if dtype and array is not None and not np.array_equal(array.astype(dtype.numpy()), array):
            return False
    write, output = Writer(node), node.outputs[0]
    inputs = [value and write.cast(value, dtypes.get(index)) for index, value in enumerate(node.inputs)]
    result = write(node.op_type, *inputs, **node.attributes)
    if dtype := chosen.get(schema.outputs[0].type_str, output.dtype):
        result.dtype, result.shape = dtype, output.shape
    write.finish(write.cast(result, output.dtype))
    return True


def skip_round_trips(node: ir.Node) -> None:
    """Lets neighbours that were retyped alike hand their values on directly. Only a widening cast can be undone."""
    earlier = operand(node, 0).producer()
    if earlier is not None and earlier.op_type == "Cast" and operand(node, 0).dtype == _INT64:
        source = operand(earlier, 0)
        if source.dtype == _INT32 == attribute(node, "to"):
            Writer(node).finish(source)
