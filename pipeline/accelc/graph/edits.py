"""Small questions about a graph, and small edits to it, that several passes share."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from accelc.runtime.tensors import Array

Input = ir.Value | Array | None
"""What a node can be given. An array becomes a new constant."""

MODULE = "module"
"""The key in a node's metadata for the module or layer of the source model that it came from."""
SOURCE_OPERATOR = "source_operator"
"""The key for the source framework's operator that a node is part of, such as `aten.log1p`."""
ORIGINS = (MODULE, SOURCE_OPERATOR)
OPTIONAL_ROUNDING = "optional_rounding"
"""The key that marks a QuantizeLinear which is no part of the source model, so that an engine may do without it."""


def nodes_of(model: ir.Model, *op_types: str) -> Iterator[ir.Node]:
    """Standard nodes in order, those of subgraphs too. The caller may edit the graph meanwhile."""
    for node in model.graph.all_nodes():
        if node.graph is not None and node.domain == "" and (not op_types or node.op_type in op_types):
            yield node


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    if value is None:
        raise ValueError(f"{node.op_type} node {node.name!r} lacks input {index}")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def static_shape(value: ir.Value) -> tuple[int, ...] | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None


def sizes_of(value: ir.Value) -> tuple[int, ...]:
    """Empty, as for a scalar, unless all of them are fixed."""
    return static_shape(value) or ()


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.domain == "" and node.op_type in op_types else None


def is_used_once(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def graph_of(node: ir.Node) -> ir.Graph:
    if node.graph is None:
        raise ValueError(f"node {node.name!r} is in no graph")
    return node.graph


def set_constant(node: ir.Node, index: int, content: Array | ir.TensorProtocol) -> None:
    """Gives the node a constant of its own, since the old one may have other users."""
    graph, old = graph_of(node), optional_operand(node, index)
    stem = f"{node.outputs[0].name}.input{index}"
    name = next(name for n in itertools.count() if (name := f"{stem}.{n}") not in graph.initializers)
    tensor = (
        ir.tensor(np.asarray(content, order="C"), name=name)
        if isinstance(content, np.ndarray | np.generic)
        else content
    )
    value = ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
    )
    graph.register_initializer(value)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
    is_orphan = old is not None and not (old.uses() or old.is_graph_output() or old.is_graph_input())
    if old is not None and is_orphan and graph.initializers.get(str(old.name)) is old:
        graph.initializers.pop(str(old.name))  # at once, so that a large model is not held twice


def set_inputs(node: ir.Node, inputs: Sequence[Input]) -> None:
    node.resize_inputs(len(inputs))
    for index, item in enumerate(inputs):
        node.replace_input_with(index, item if isinstance(item, ir.Value) else None)
    for index, item in enumerate(inputs):
        if not isinstance(item, ir.Value | None):
            set_constant(node, index, item)


def become(node: ir.Node, op_type: str, inputs: Sequence[Input], **attributes: Any) -> None:
    """Changes what a node computes from, while its output keeps its name and users."""
    node.op_type = op_type
    node.attributes.clear()
    set_inputs(node, inputs)
    for name, value in attributes.items():
        set_attribute(node, name, value)


def bypass(node: ir.Node, value: ir.Value) -> None:
    """Hands the users of a node `value` in place of its first output."""
    for user, index in tuple(node.outputs[0].uses()):
        user.replace_input_with(index, value)
    if node.outputs[0].is_graph_output():
        node.resize_outputs(1)
        become(node, "Identity", [value])
    else:
        graph_of(node).remove(node, safe=True)


def remove_if_unused(node: ir.Node) -> None:
    if node.graph is not None and not any(value.uses() or value.is_graph_output() for value in node.outputs):
        node.graph.remove(node, safe=True)
