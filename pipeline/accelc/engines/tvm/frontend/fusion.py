"""Gathers the elementwise operators that follow a kernel into its epilogue."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, optional_operand

from ..ops import CONSTANT, FUNCTIONS, LOAD, Access, Epilogue, Operation
from ..shapes import Dims
from .planner import Planner
from .quantised import CONVERSIONS, grid_of, is_optional
from .values import known_shape, shape_of
from .views import View

_LONGEST = 24
_ATTRIBUTES: dict[str, dict[str, float | str]] = {
    "Elu": {"alpha": 1.0},
    "Gelu": {"approximate": "none"},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
}
_LOGICAL = ("And", "Not", "Or")
ELEMENTWISE = (*FUNCTIONS, "BatchNormalization")


class Fusion:
    """Operations on a value that is still in registers."""

    def __init__(self, planner: Planner, start: ir.Value, shape: Dims | None = None) -> None:
        self._planner = planner
        self._shape = shape_of(start) if shape is None else shape
        self._result = start
        self._further: dict[ir.Value, int] = {}
        """The values from the middle that other nodes need, with their numbers."""
        self._operands: list[View] = []
        self._operations: list[Operation] = []

    @property
    def gives_output(self) -> bool:
        return any(value.is_graph_output() for value in (self._result, *self._further))

    def then(self, function: str, operand: View | float | None = None, attributes: Dims = ()) -> "Fusion":
        """Applies what the kernel's own node has left to do, such as adding a bias."""
        last = len(self._operations)
        if function != "Mul" or operand != 1:
            self._append(function, (last,) if operand is None else (last, self._operand(operand)), attributes)
        return self

    def fuse(self, first: ir.Node | None = None) -> bool:
        """Takes in the elementwise nodes that follow, with those that they wait for.

        With `first`, it starts from a value that is in memory anyway, and that node must be among those taken.
        """
        nodes = self._following(first)
        numbers = {self._result: len(self._operations)}
        made = [] if first else [self._result]
        for node in nodes:
            self._result = node.outputs[0]
            numbers[self._result] = self._translate(node, numbers)
            made.append(self._result)
        escaping = (value for value in made[:-1] if value.is_graph_output() or set(value.consumers()) - set(nodes))
        self._further = {value: numbers[value] for value in escaping}
        self._planner.fused.update(nodes)
        self._planner.nodes += [node for node in nodes if node is not first]
        return bool(nodes)

    def tensors(self, order: Sequence[int] | None = None) -> list[View]:
        """Makes room for the results, with their axes in `order`, and gives the epilogue's tensors."""
        result, *further = (self._planner.place(value, order) for value in (self._result, *self._further))
        return [result, *self._operands, *further]

    def tensors_into(self, target: View) -> list[View]:
        """Like `tensors`, for a result that is no value of the graph, and with which nothing is fused."""
        return [target, *self._operands]

    def epilogue(self, tensors: Sequence[View]) -> Epilogue:
        """For its tensors, with their axes as the kernel has them."""
        accesses = tuple(Access(view.broadcast(view.shape).strides, view.dtype.name) for view in tensors)
        return Epilogue(tensors[0].shape, accesses, tuple(self._operations), tuple(self._further.values()))

    def finish(
        self, order: Sequence[int] | None = None, arrange: Callable[[View], View] = lambda view: view
    ) -> tuple[Epilogue, list[View]]:
        """Fuses, and gives the epilogue with its tensors. `arrange` turns ONNX's axes into those of the kernel."""
        self.fuse()
        tensors = [arrange(view) for view in self.tensors(order)]
        return self.epilogue(tensors), tensors

    def map(self, source: View, tensors: Sequence[View]) -> None:
        """Adds a kernel that does nothing but apply the operations to `source`."""
        self._planner.map(source, tensors, self.epilogue(tensors))

    def _following(self, first: ir.Node | None) -> list[ir.Node]:
        nodes: list[ir.Node] = []
        waiting = {first} if first else set(self._result.consumers())
        while waiting:
            node = min(waiting, key=self._planner.positions.__getitem__)
            waiting.remove(node)
            if longer := self._with(node, nodes):
                # Bytes are made to be stored, so the kernels that read them turn them back into floats.
                followed = (taken for taken in longer[len(nodes) :] if taken.op_type != "QuantizeLinear")
                waiting.update(user for taken in followed for user in taken.outputs[0].consumers())
                waiting.difference_update(longer)
                nodes = longer
        return nodes

    def _with(self, node: ir.Node, nodes: list[ir.Node], room: int = _LONGEST) -> list[ir.Node]:
        """`nodes`, then those that `node` still waits for, then `node`; or nothing, if one of them cannot be fused."""
        if len(nodes) >= room or not self._can_take(node):
            return []
        for value in filter(None, node.inputs):
            producer = value.producer()
            if value is self._result or producer in nodes or self._planner.knows(value):
                continue
            if producer is None or not (nodes := self._with(producer, nodes, room - 1)):
                return []
        return [*nodes, node]

    def _can_take(self, node: ir.Node) -> bool:
        planner, inputs = self._planner, [value for value in node.inputs if value is not None]
        if node.domain or node.op_type not in ELEMENTWISE or len(node.outputs) != 1:
            return False
        if known_shape(node.outputs[0]) != self._shape:
            return False
        if node.op_type in CONVERSIONS:
            return grid_of(node) is not None and (planner.is_float(inputs[0]) or planner.is_float(node.outputs[0]))
        if node.op_type == "Pow":
            return planner.is_float(inputs[0]) and planner.scalar(inputs[1]) in (1, 2, 3, 4)
        if node.op_type == "Cast":
            return planner.is_float(node.outputs[0]) and (
                planner.is_float(inputs[0]) or inputs[0].dtype == ir.DataType.BOOL
            )
        if node.op_type in ("Clip", "BatchNormalization") and not all(map(planner.is_constant, inputs[1:])):
            return False
        return node.op_type in _LOGICAL or all(map(planner.is_float, inputs[1:] if node.op_type == "Where" else inputs))

    def _translate(self, node: ir.Node, numbers: dict[ir.Value, int]) -> int:
        planner, function = self._planner, node.op_type

        def number(value: ir.Value | None) -> int:
            assert value is not None
            if value not in numbers:
                scalar = planner.scalar(value) if planner.is_float(value) else None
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
        if function in CONVERSIONS and (grid := grid_of(node)):
            return self._convert(node, number(node.inputs[0]), *grid)
        if function == "Clip":
            low, high = (planner.scalar(optional_operand(node, position)) for position in (1, 2))
            bounds = (-math.inf if low is None else low, math.inf if high is None else high)
            return self._append(function, (number(node.inputs[0]),), bounds)
        if function == "Pow":
            return self._append(function, (number(node.inputs[0]),), (int(planner.constant(node.inputs[1]).item()),))
        attributes = tuple(attribute(node, name, default) for name, default in _ATTRIBUTES.get(function, {}).items())
        return self._append(function, tuple(map(number, node.inputs)), attributes)

    def _convert(self, node: ir.Node, source: int, scale: float, zero: int) -> int:
        def loaded(number: float) -> int:  # so that layers which differ only in their grids share their code
            return self._operand(View.of(np.array(number, np.float32)))

        zeros = (loaded(zero),) if zero else ()
        if node.op_type == "DequantizeLinear":
            return self._append(node.op_type, (source, loaded(scale), *zeros))
        # Multiplying is many times faster, but now and then rounds a half the other way.
        function, factor = ("Mul", 1 / scale) if is_optional(node) else ("Div", scale)
        return self._append(node.op_type, (self._append(function, (source, loaded(factor))), *zeros))

    def _operand(self, operand: View | float) -> int:
        if not isinstance(operand, View):
            return self._append(CONSTANT, (), (operand,))
        self._operands.append(operand.broadcast(self._shape))
        return self._append(LOAD, (), (len(self._operands),))

    def _append(self, function: str, operands: tuple[int, ...], attributes: tuple[float | str, ...] = ()) -> int:
        self._operations.append(Operation(function, operands, attributes))
        return len(self._operations)
