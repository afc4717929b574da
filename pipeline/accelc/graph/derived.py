"""Weights that a rewrite makes from stored ones, by moving, widening or scaling them.

Passes see constants. A stored graph has the nodes that make them instead, which engines work out as they load it. So
every form of a model shares one copy of its weights.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, graph_of, nodes_of
from accelc.runtime.tensors import Array

WEIGHTS = "weights"
_MARK = "derived"
_OLDEST_OPSET = 7
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Cast": lambda array, to: array.astype(np.float32),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Mul": np.multiply,
    "Reshape": np.reshape,
    "Transpose": lambda array, perm: array.transpose(perm),
}


class Derived(ir.LazyTensor):
    def __init__(
        self, op_type: str, operands: Sequence[ir.TensorProtocol], shape: Sequence[int], **attributes: Any
    ) -> None:
        def compute() -> ir.TensorProtocol:
            return ir.Tensor(_FUNCTIONS[op_type](*(operand.numpy() for operand in operands), **attributes))

        super().__init__(compute, ir.DataType.FLOAT, ir.Shape(shape), cache=True)
        self.op_type, self.operands, self.attributes = op_type, operands, attributes


def is_stored(tensor: ir.TensorProtocol | None) -> bool:
    """In a file of its own, as `store.save_graph` leaves a large tensor."""
    return (
        isinstance(tensor, ir.ExternalTensor) and str(tensor.location).startswith(f"{WEIGHTS}/") and not tensor.offset
    )


def scaled(tensor: ir.TensorProtocol, factors: Array) -> ir.TensorProtocol:
    product = Derived("Mul", [tensor, ir.Tensor(factors)], tensor.shape.numpy())
    return product if _is_shared(tensor) else ir.Tensor(tensor.numpy() * factors)


def from_steps(steps: Array, *scales: Array) -> ir.TensorProtocol:
    """Floats that are stored in a narrower type. Engines would redo a DequantizeLinear in every call."""
    floats: ir.TensorProtocol = Derived("Cast", [ir.Tensor(steps)], steps.shape, to=int(ir.DataType.FLOAT))
    return reduce(scaled, scales, floats)


def derive_moves(model: ir.Model, kept: Collection[ir.Value] = ()) -> None:
    """Makes constants of the nodes that only move stored weights about."""
    for node in (
        nodes_of(model, "Concat", "Reshape", "Transpose") if model.opset_imports.get("", 0) >= _OLDEST_OPSET else ()
    ):
        moved, result = node.inputs[: 1 if node.op_type == "Reshape" else None], node.outputs[0]
        are_constant = all(
            value and value.const_value is not None and not value.is_graph_input() for value in node.inputs
        )
        is_known = result.shape is not None and result.shape.is_static() and not result.is_graph_output()
        if (
            are_constant
            and is_known
            and all(value and value not in kept and _is_shared(value.const_value) for value in moved)
        ):
            _make_constant(node)


def collapse(model: ir.Model) -> None:
    """For a graph that has just been read."""
    for node in nodes_of(model):
        if _MARK in node.metadata_props:
            _make_constant(node)


@contextmanager
def spelled_out(model: ir.Model) -> Iterator[None]:
    """For as long as the block lasts, the graph is as it is stored."""
    for graph in model.graphs():
        for value in tuple(graph.initializers.values()):
            if isinstance(tensor := value.const_value, Derived):
                graph.initializers.pop(name := str(value.name))
                nodes: list[ir.Node] = []
                result = _write(graph, tensor, name, nodes)
                value.replace_all_uses_with(result, replace_graph_outputs=True)
                graph.insert_before(graph[0], nodes) if len(graph) else graph.extend(nodes)
    try:
        yield
    finally:
        collapse(model)


def _is_shared(tensor: ir.TensorProtocol | None) -> bool:
    return isinstance(tensor, Derived) or (is_stored(tensor) and getattr(tensor, "dtype", None) == ir.DataType.FLOAT)


def _make_constant(node: ir.Node) -> None:
    graph, result, sources = graph_of(node), node.outputs[0], [value for value in node.inputs if value]
    assert result.shape is not None
    shape, operands = result.shape.numpy(), [value.const_value for value in sources if value.const_value is not None]
    if node.op_type == "Reshape":
        operands[1] = ir.Tensor(np.array(shape, np.int64))
    attributes: dict[str, dict[str, Any]] = {
        "Cast": {"to": int(ir.DataType.FLOAT)},
        "Concat": {"axis": attribute(node, "axis")},
        "Transpose": {"perm": list(attribute(node, "perm", range(len(shape))[::-1]))},
    }
    tensor = Derived(node.op_type, operands, shape, **attributes.get(node.op_type, {}))
    value = ir.Value(name=result.name, type=result.type, shape=result.shape, const_value=tensor)
    result.replace_all_uses_with(value, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    graph.register_initializer(value)
    for source in sources:
        if not source.uses() and not source.is_graph_output() and source.is_initializer() and source.graph is not None:
            source.graph.initializers.pop(str(source.name))


def _write(graph: ir.Graph, tensor: ir.TensorProtocol, name: str, nodes: list[ir.Node]) -> ir.Value:
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
    if not isinstance(tensor, Derived):
        value.const_value = tensor
        graph.register_initializer(value)
        return value
    inputs = [_write(graph, operand, f"{name}/{number}", nodes) for number, operand in enumerate(tensor.operands)]
    marked = {_MARK: "1"}
    nodes.append(
        ir.node(tensor.op_type, inputs, tensor.attributes, outputs=[value], name=f"{name}/", metadata_props=marked)
    )
    return value
