"""Writes tensors out as an ONNX model."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx import helper

from accelc.graph.canonical import IR_VERSION, OPSET
from accelc.training.symbols import Tensor, ancestors, apply, element_type, operands


def emit(outputs: Mapping[str, Tensor]) -> ir.Model:
    """Holds only what the outputs need, and computes nothing twice."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="graph")
    values: dict[Tensor, ir.Value] = {}
    made: dict[object, tuple[ir.Value, ...]] = {}

    def write(tensor: Tensor) -> ir.Value:
        inputs = [values[item] if item else None for item in tensor.inputs]
        content = None if tensor.value is None else (tensor.dtype, tensor.shape, tensor.value.tobytes())
        key = (tensor.name, content, tensor.operator, repr(tensor.attributes), *inputs)
        if key not in made:
            made[key] = _add(graph, tensor, inputs, f"step/{len(made)}")
        value = made[key][tensor.output[0]]
        value.dtype, value.shape = ir.DataType(element_type(tensor)), ir.Shape(tensor.shape)
        return value

    for tensor in ancestors(outputs.values(), lambda item: [item.same_as] if item.same_as else operands(item)):
        values[tensor] = values[tensor.same_as] if tensor.same_as else write(tensor)
    for name, tensor in outputs.items():
        value = values[tensor]
        while value.producer() is None or value.is_graph_output():
            tensor = apply("Identity", tensor)
            value = values[tensor] = write(tensor)
        value.name = name
        graph.outputs.append(value)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="accelc")


def _add(graph: ir.Graph, tensor: Tensor, inputs: list[ir.Value | None], name: str) -> tuple[ir.Value, ...]:
    if tensor.name is not None:
        graph.inputs.append(ir.Value(name=tensor.name))
        return (graph.inputs[-1],)
    if tensor.value is not None:
        graph.register_initializer(ir.Value(name=name, const_value=ir.tensor(tensor.value, name=name)))
        return (graph.initializers[name],)
    attributes = [ir.serde.deserialize_attribute(helper.make_attribute(*item)) for item in tensor.attributes.items()]
    results = [ir.Value(name=f"{name}.{index}") for index in range(tensor.output[1])]
    graph.append(ir.Node("", tensor.operator, inputs, attributes, outputs=results, name=name))
    return tuple(results)
