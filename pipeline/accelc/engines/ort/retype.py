"""Runs an operator in another type, where a provider has its kernel but not for the type at hand."""

import numpy as np
import onnx_ir as ir

from accelc.engines.ort.kernels import KernelTable
from accelc.graph.edits import attribute, constant, operand
from accelc.graph.schemas import bound_types, parameters_of, schema_of, type_name
from accelc.graph.writer import Writer

_INT32, _INT64, _FLOAT = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT
_EXACT_STAND_INS = {"bool": (_INT32, _FLOAT), "int32": (_INT64,)}


def retype(node: ir.Node, table: KernelTable, opset: int, narrow: bool) -> bool:
    """Says whether it has replaced the node. With `narrow`, int32 may stand in for int64."""
    schema, allowed = schema_of(node.op_type, opset), table.types_of(node.op_type, opset)
    refused = table.refused_types(node, opset)
    if schema is None or allowed is None or not refused or len(node.outputs) > 1 or node.op_type == "Cast":
        return False
    stand_ins = _EXACT_STAND_INS | ({"int64": (_INT32,)} if narrow else {})
    bound, chosen = bound_types(schema, node.inputs, node.outputs), {}
    for name in refused:
        fitting = [dtype for dtype in stand_ins.get(min(bound[name]), ()) if type_name(dtype) in allowed[name]]
        if not fitting or all(parameter.type_str != name for parameter in schema.inputs):
            return False
        chosen[name] = fitting[0]
    write, inputs = Writer(node), list(node.inputs)
    for index, value, parameter in parameters_of(node.inputs, schema.inputs):
        if dtype := chosen.get(parameter.type_str):
            array = constant(value)
            if array is not None and not np.array_equal(array.astype(dtype.numpy()), array):
                return False
            inputs[index] = write.cast(value, dtype)
    output = node.outputs[0]
    result = write(node.op_type, *inputs, dtype=chosen.get(schema.outputs[0].type_str, output.dtype), **node.attributes)
    result.shape = output.shape
    write.finish(write.cast(result, output.dtype))
    return True


def skip_round_trips(node: ir.Node) -> None:
    """Lets neighbours that were retyped alike hand their values on directly. Only a widening cast can be undone."""
    earlier = operand(node, 0).producer()
    if earlier is not None and earlier.op_type == "Cast" and operand(node, 0).dtype == _INT64:
        source = operand(earlier, 0)
        if source.dtype == _INT32 == attribute(node, "to"):
            Writer(node).finish(source)
