"""What can be known of a graph's integers without running it."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from accelc.graph.edits import attribute, constant, operand, static_shape

Range = tuple[float, float]
"""The lowest and the highest, both included."""
ANY: Range = (-math.inf, math.inf)

REARRANGING = frozenset({"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze"})
"""Their result has all the values of their first input, and no others."""
_PICKING = frozenset(
    {"Compress", "Gather", "GatherElements", "GatherND", "ReduceMax", "ReduceMin", "Slice", "Split", "TopK", "Unique"}
)


def from_values(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """All that the values of `sources` decide, in subgraphs too, unlike what only their shapes decide."""
    found = set(sources)
    for node in graph:
        is_reached = node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.inputs)
        for body in subgraphs_of(node):
            # A Loop's counter is its own, whatever decides how far it goes.
            paired = list(zip(reversed(body.inputs), reversed(node.inputs), strict=False))
            carried = paired[:-1] if node.op_type == "Loop" else paired
            found = from_values(body, found | {inner for inner, outer in carried if outer in found})
            is_reached |= not found.isdisjoint(body.outputs)
        if is_reached:
            found.update(node.outputs)
    return found


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [item.as_graph() for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH]


def is_within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Ranges:
    """Is told of a graph's nodes in order. What it has no rule for may be anything that its type holds."""

    def __init__(self) -> None:
        self._known: dict[ir.Value, Range] = {}

    def __getitem__(self, value: ir.Value) -> Range:
        if value.dtype == ir.DataType.BOOL:
            return 0, 1
        if value.dtype is None or not value.dtype.is_integer():
            return ANY
        if value not in self._known and (array := constant(value)) is not None and array.size:
            self._known[value] = int(array.min()), int(array.max())
        return self._known.get(value, (int(value.dtype.min), int(value.dtype.max)))

    def narrow(self, value: ir.Value, limits: Range) -> None:
        if value.dtype is not None and value.dtype.is_integer():
            low, high = self[value]
            self._known[value] = max(low, limits[0]), min(high, limits[1])

    def add(self, node: ir.Node) -> None:
        for index, value in enumerate(node.outputs):
            if value.dtype is not None and value.dtype.is_integer():
                found = self.unwrapped(node, index)
                if is_within(found, self[value]):
                    self._known[value] = found

    def unwrapped(self, node: ir.Node, index: int = 0) -> Range:
        """The range of one of its outputs, had that a type without limits."""
        given = [self[value] for value in node.inputs if value is not None] if not node.domain else []
        match node.op_type, index, given:
            case ("ArgMax" | "ArgMin", 0, [_]):
                return 0, _size(operand(node, 0), attribute(node, "axis", 0)) - 1
            case ("TopK", 1, [_, _]):
                return 0, _size(operand(node, 0), attribute(node, "axis", -1)) - 1
            case ("MaxPool", 1, [_]):
                return 0, _count(operand(node, 0)) - 1
            case (name, 0, [first, *_]) if name == "Cast" or name in REARRANGING or name in _PICKING:
                return first
            case ("Concat" | "Max" | "Min" | "Where", 0, [_, *_]):
                lows, highs = zip(*given[node.op_type == "Where" :], strict=True)
                return (max if node.op_type == "Max" else min)(lows), (min if node.op_type == "Min" else max)(highs)
            case ("Clip", 0, [(low, high), floor, ceiling]):
                return min(max(low, floor[0]), ceiling[0]), min(max(high, floor[1]), ceiling[1])
            case ("Add", 0, [(low, high), other]):
                return low + other[0], high + other[1]
            case ("Sub", 0, [(low, high), other]):
                return low - other[1], high - other[0]
            case ("Mul", 0, [first, other]):
                corners = [left * right for left in first for right in other]
                return min(corners), max(corners)
            case ("Mod", 0, [_, (low, high)]) if low > 0:
                return (1 - high if attribute(node, "fmod") else 0), high - 1
            case ("CumSum" | "ReduceSum", 0, [(low, high), *_]) if math.isfinite(count := _count(operand(node, 0))):
                return min(low, 0) * count, max(high, 0) * count
        return ANY


def _size(value: ir.Value, axis: int) -> float:
    size = None if value.shape is None else value.shape[axis]
    return size if isinstance(size, int) else math.inf


def _count(value: ir.Value) -> float:
    return math.inf if (shape := static_shape(value)) is None else math.prod(shape)
