"""Gathers the elementwise operators that follow a kernel into its epilogue."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from .kernels.base import Access
from .kernels.epilogue import CONSTANT, LOAD, Epilogue, Operation
from .kernels.functions import FUNCTIONS
from .planner import Planner, attribute, is_float, optional_input, shape_of
from .views import View

_LONGEST = 24
_ATTRIBUTES: dict[str, dict[str, float | str]] = {
    "Gelu": {"approximate": "none"},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
}
ELEMENTWISE = (*FUNCTIONS, "BatchNormalization")


class Chain:
    """Operations on a value that is still in registers."""

    def __init__(self, planner: Planner, start: ir.Value, shape: tuple[int, ...] | None = None) -> None:
        self._planner = planner
        self._shape = shape_of(start) if shape is None else shape
        self._result = start
        self._operands: list[View] = []
        self.operations: list[Operation] = []

    def then(self, function: str, operand: View | float) -> None:
        """Applies what the kernel's own node has left to do, such as adding a bias."""
        last = len(self.operations)
        if function != "Mul" or operand != 1:
            self._append(function, (last, self._operand(operand)))

    def fuse(self, first: ir.Node | None = None) -> bool:
        """Takes in as many nodes as it can without another node needing a value from the middle.

        With `first`, the chain starts from a value that is in memory anyway, and that node must be among those taken.
        """
        nodes = self._following(first)
        while nodes and not self._is_closed(nodes, first is None):
            nodes.pop()
        numbers = {self._result: len(self.operations)}
        for node in nodes:
            self._result = node.outputs[0]
            numbers[self._result] = self._translate(node, numbers)
        self._planner.fused.update(nodes)
        self._planner.nodes += [node for node in nodes if node is not first]
        return bool(nodes)

    def tensors(self, order: Sequence[int] | None = None) -> list[View]:
        """Makes room for the result, with its axes in `order`, and gives it followed by the operands."""
        return [self._planner.place(self._result, order), *self._operands]

    def finish(
        self, order: Sequence[int] | None = None, arrange: Callable[[View], View] = lambda view: view
    ) -> tuple[Epilogue, list[View]]:
        """Fuses, and gives the epilogue with its tensors. `arrange` turns ONNX's axes into those of the kernel."""
        self.fuse()
        tensors = [arrange(view) for view in self.tensors(order)]
        accesses = tuple(Access(view.broadcast(view.shape).strides, view.dtype.name) for view in tensors)
        return Epilogue(tensors[0].shape, accesses, tuple(self.operations)), tensors

    def _following(self, first: ir.Node | None) -> list[ir.Node]:
        nodes: list[ir.Node] = []
        inside = {self._result}
        waiting = {first} if first else set(self._result.consumers())
        while len(nodes) < _LONGEST and (ready := [node for node in waiting if self._can_take(node, inside)]):
            node = min(ready, key=self._planner.positions.__getitem__)
            nodes.append(node)
            inside.add(node.outputs[0])
            waiting = (waiting | set(node.outputs[0].consumers())) - set(nodes)
        return nodes

    def _can_take(self, node: ir.Node, inside: set[ir.Value]) -> bool:
        planner, inputs = self._planner, [value for value in node.inputs if value is not None]
        if node.domain or node.op_type not in ELEMENTWISE or len(node.outputs) != 1:
            return False
        if node.outputs[0].shape != ir.Shape(self._shape) or not all(v in inside or planner.knows(v) for v in inputs):
            return False
        if node.op_type == "Pow":
            return is_float(inputs[0]) and planner.scalar(inputs[1]) in (1, 2, 3, 4)
        if node.op_type in ("Clip", "BatchNormalization") and not all(map(planner.is_constant, inputs[1:])):
            return False
        return all(map(is_float, inputs[1:] if node.op_type == "Where" else inputs))

    def _is_closed(self, nodes: list[ir.Node], start_counts: bool) -> bool:
        middle = [node.outputs[0] for node in nodes[:-1]] + [self._result] * start_counts
        escapes = any(value.is_graph_output() or not set(value.consumers()).issubset(nodes) for value in middle)
        return is_float(nodes[-1].outputs[0]) and not escapes

    def _translate(self, node: ir.Node, numbers: dict[ir.Value, int]) -> int:
        planner, function = self._planner, node.op_type

        def number(value: ir.Value | None) -> int:
            assert value is not None
            if value not in numbers:
                scalar = planner.scalar(value) if is_float(value) else None
                numbers[value] = self._operand(planner.view(value) if scalar is None else scalar)
            return numbers[value]

        if function == "BatchNormalization":
            axes = (-1,) + (1,) * (len(self._shape) - 2)
            gain, shift, mean, variance = (
                planner.constant(v).astype(np.float64).reshape(axes) for v in node.inputs[1:]
            )
            gain = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            factor, term = (self._operand(View.of(array.astype(np.float32))) for array in (gain, shift - mean * gain))
            return self._append("Add", (self._append("Mul", (number(node.inputs[0]), factor)), term))
        if function == "Clip":
            low, high = (planner.scalar(optional_input(node, position)) for position in (1, 2))
            bounds = (-math.inf if low is None else low, math.inf if high is None else high)
            return self._append(function, (number(node.inputs[0]),), bounds)
        if function == "Pow":
            return self._append(function, (number(node.inputs[0]),), (int(planner.constant(node.inputs[1]).item()),))
        attributes = tuple(attribute(node, name, default) for name, default in _ATTRIBUTES.get(function, {}).items())
        return self._append(function, tuple(map(number, node.inputs)), attributes)

    def _operand(self, operand: View | float) -> int:
        if not isinstance(operand, View):
            return self._append(CONSTANT, (), (operand,))
        self._operands.append(operand.broadcast(self._shape))
        return self._append(LOAD, (), (len(self._operands),))

    def _append(self, function: str, operands: tuple[int, ...], attributes: tuple[float | str, ...] = ()) -> int:
        self.operations.append(Operation(function, operands, attributes))
        return len(self.operations)
