"""Adds nodes to a graph: ahead of a node, after a value, or at an output."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import Input, bypass, graph_of, operand, set_inputs


class Writer:
    """Adds steps of what a node computes, just ahead of it. `write("Add", x, 1)` is a new node's output.

    An array becomes a constant as it is. A Python number, or a list of them, takes the type of the node's first input.
    """

    def __init__(self, node: ir.Node) -> None:
        self.node = node

    def __call__(self, op_type: str, *inputs: Input | float | Sequence[float], **attributes: Any) -> ir.Value:
        typed = [item if isinstance(item, ir.Value | np.ndarray | None) else self._number(item) for item in inputs]
        added = ir.node(op_type, [], attributes, metadata_props=dict(self.node.metadata_props))
        graph_of(self.node).insert_before(self.node, added)
        result = added.outputs[0]
        result.name = f"{self.node.outputs[0].name}.{result.name}"  # unique among subgraphs too
        set_inputs(added, typed)
        return result

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        if dtype is None or dtype == value.dtype:
            return value
        result = self("Cast", value, to=dtype)
        result.dtype, result.shape = dtype, value.shape
        return result

    def finish(self, result: ir.Value) -> None:
        """Puts `result` in the place of the node, of whose outputs only the first may be in use."""
        output = self.node.outputs[0]
        if result.shape is None:
            result.shape = output.shape
        if result.dtype is None and output.dtype is not None:
            result.dtype = output.dtype
        bypass(self.node, result)

    def _number(self, number: float | Sequence[float]) -> ir.Value:
        """The type may not be known yet, so the cast is left for `tidy` to fold."""
        return self("CastLike", self("Constant", value=ir.tensor(np.array(number))), operand(self.node, 0))


def write_after(value: ir.Value, suffix: str, op_type: str, **attributes: Any) -> ir.Value:
    """Passes a node's output through a new node, whose result takes over its name, type, shape and users."""
    producer = value.producer()
    if producer is None:
        raise ValueError(f"no node computes {value.name!r}")
    result = ir.Value(name=value.name, type=value.type, shape=value.shape)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    value.name = f"{value.name}.{suffix}"
    producer.append(
        ir.node(op_type, [value], attributes, outputs=[result], metadata_props=dict(producer.metadata_props))
    )
    return result


def separate_output(graph: ir.Graph, index: int, name: str | None) -> ir.Node:
    """Gives an output a node of its own to come from. The other users of its value keep the old one."""
    value = graph.outputs[index]
    node = ir.node("Identity", [value], outputs=[ir.Value(name=name, type=value.type, shape=value.shape)])
    graph.append(node)
    graph.outputs[index] = node.outputs[0]
    return node
