"""Writes the nodes that take another's place."""

from typing import Any

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import MODULE, bypass, graph_of


class Writer:
    """`write("Add", x, 1)` is a new node's output. A Python number becomes a constant of the first value's type."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self._nodes: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Any, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        values = [value for value in inputs if isinstance(value, ir.Value)]
        like = values[-1 if op_type == "Where" else 0].dtype
        operands = [value if isinstance(value, ir.Value | None) else self.constant(value, like) for value in inputs]
        is_test = op_type in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
        return self._add(ir.node(op_type, operands, attributes), dtype or (ir.DataType.BOOL if is_test else like))

    def constant(self, value: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """Arrays keep their own type."""
        array = value if isinstance(value, np.ndarray) else np.array(value, dtype.numpy() if dtype else None)
        tensor = ir.tensor(array)
        return self._add(ir.node("Constant", [], {"value": tensor}), tensor.dtype)

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return value if dtype in (None, value.dtype) else self("Cast", value, dtype=dtype, to=dtype)

    def finish(self, result: ir.Value) -> None:
        """Puts what was written in the place of the node, of whose outputs only the first may be in use."""
        graph_of(self.node).insert_before(self.node, self._nodes)
        if result.shape is None:
            result.shape = self.node.outputs[0].shape
        bypass(self.node, result)

    def _add(self, node: ir.Node, dtype: ir.DataType | None) -> ir.Value:
        if module := self.node.metadata_props.get(MODULE):
            node.metadata_props[MODULE] = module
        output = node.outputs[0]
        output.name = f"{self.node.outputs[0].name}.{self.node.op_type}{len(self._nodes)}"
        if dtype is not None:
            output.dtype = dtype
        self._nodes.append(node)
        return output
