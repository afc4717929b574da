"""From an ONNX graph to a network of kernels."""

from contextlib import suppress
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from accelc.runtime.errors import EngineError

from .network import Network
from .planner import NoTemplateError, Planner, shape_of
from .rules import RULES
from .rules.relax import import_node
from .views import View

_OLDEST_OPSET = 13
_TYPES = frozenset({"bool", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"})


def lower(graph: Path) -> Network:
    model = ir.load(graph)
    opset = model.opset_imports[""]
    if opset < _OLDEST_OPSET:
        raise EngineError(f"TVM needs a graph of opset {_OLDEST_OPSET} or later, not {opset}.")
    if any(value.shape is None or not value.shape.is_static() for node in model.graph for value in node.outputs):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    planner = Planner(model.graph)
    for value in model.graph.inputs:
        if value.const_value is None:
            planner.views[value] = planner.network.inputs[str(value.name)] = View.new(shape_of(value), _type_of(value))
    for node in model.graph:
        if node not in planner.fused:
            planner.nodes = [node]
            _lower_node(planner, node, opset)
    for value in model.graph.outputs:
        planner.nodes = [value.producer() or ir.node("Identity", [])]
        view = planner.view(value)
        planner.network.outputs[str(value.name)] = planner.copy(view) if view.is_constant else planner.dense(view)
    return planner.network


def _lower_node(planner: Planner, node: ir.Node, opset: int) -> None:
    for value in node.outputs:
        if value.dtype is not None:
            _type_of(value)
    if not node.domain and node.op_type in RULES:
        with suppress(NoTemplateError):
            RULES[node.op_type](planner, node)
            return
    import_node(planner, node, opset)


def _type_of(value: ir.Value) -> str:
    name = "unknown" if value.dtype is None else value.dtype.numpy().name
    if name not in _TYPES:
        producer = value.producer()
        what = f"The result of {producer.op_type}" if producer else f"Input {value.name!r}"
        raise EngineError(f"{what} has the type {name}, which the tvm engine does not take.")
    return name
