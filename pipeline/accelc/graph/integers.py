"""Finds the integers that an engine would get wrong without a word, so that each call can be checked for them.

Those that are inputs are checked before the call. Those that are computed become further outputs.
"""

from collections.abc import Collection
from math import prod

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, made_by, operand, optional_operand, static_shape
from accelc.graph.ranges import REARRANGING, Range, Ranges, from_values, is_within, subgraphs_of
from accelc.graph.writer import Writer
from accelc.runtime.errors import EngineError
from accelc.runtime.guards import SIZES, Limit, Role, span
from accelc.runtime.runner import NEXT
from accelc.runtime.tensors import Array

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
_RECURRENT = ("GRU", "LSTM", "RNN")
_INDEXING: dict[str, tuple[int, Role]] = {
    **dict.fromkeys((*_ALONG_AN_AXIS, *_LOSSES, "GatherND", "ScatterND"), (1, "index")),
    **dict.fromkeys(("ReverseSequence", "TopK"), (1, "length")),
    **dict.fromkeys(_RECURRENT, (4, "length")),
    "MaxUnpool": (1, "position"),
    "RoiAlign": (2, "position"),
}
"""Which input must suit an axis, and as what."""
_GROWING = frozenset(
    {"Abs", "Add", "CumSum", "Einsum", "Gemm", "MatMul", "Mul", "Neg", "Pow", "Sub", "Sum"}
    | {"ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
)
_WIDE = (ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.UINT32)
_INDICES = (ir.DataType.INT32, ir.DataType.INT64)
_WORD = 32
_MARGIN = 1 + 2**-20
"""For the rounding of the floats in which an integer's size is worked out."""


class IntegerGuards:
    """Changes a model for an engine with these lapses; see `Lapses`."""

    def __init__(self, model: ir.Model, engine: str, has_trusting_kernels: bool) -> None:
        self.limits: list[Limit] = []
        self._graph, self._engine, self._clamps = model.graph, engine, has_trusting_kernels
        self._from_values = from_values(model.graph, model.graph.inputs)
        state = {str(value.name).removeprefix(NEXT) for value in model.graph.outputs if NEXT in str(value.name)}
        self._fed = {value for value in model.graph.inputs if value.name not in state}
        self._ranges = Ranges()
        self._exposed: dict[ir.Value, str] = {}

    def add(self, indices: bool, narrow: bool, through_floats: Collection[str], float_bits: int) -> None:
        if narrow:
            for value in self._graph.inputs:
                self._ranges.narrow(value, _range_of(_WORD))
        for node in tuple(self._graph):
            self._ranges.add(node)
            if indices and node.op_type in _INDEXING:
                self._guard_indices(node)
            if indices and self._clamps:
                self._refuse_hidden_indices(node)
            if indices and node.op_type in ("Div", "Mod"):
                self._guard_divisor(node)
            if self._from_values.intersection(node.outputs):
                if node.op_type in through_floats:
                    self._guard_rounding(node, float_bits)
                elif narrow and node.outputs[0].dtype in _WIDE:
                    self._guard_width(node)
            for value in node.outputs if narrow else ():
                self._ranges.narrow(value, _range_of(_WORD))

    def _guard_indices(self, node: ir.Node) -> None:
        slot, role = _INDEXING[node.op_type]
        if (indices := optional_operand(node, slot)) is None or self._is_settled(node, indices, role):
            return
        axes, sizes = _indexed_axes(node), _indexed_sizes(node)
        if sizes and is_within(self._ranges[indices], span(role, min(sizes))):
            return
        if not sizes and not axes:
            self._refuse(node, "of unknown size")
            return
        write, is_ignored, watched = Writer(node), None, indices
        if (ignored := attribute(node, "ignore_index")) is not None:
            is_ignored = write("Equal", wide := write.cast(indices, ir.DataType.INT64), _integer(ignored))
            watched = write("Where", is_ignored, _integer(0), wide)
            watched.dtype, watched.shape = ir.DataType.INT64, indices.shape
        origin = _origin(watched, keeps_shape=len(axes) > 1)
        if sizes:
            self._limit(Limit(self._name_of(origin), node.op_type, sizes, role=role))
            if origin in self._fed:
                return
            ends = write("Identity", np.array(sizes, np.int64))
        else:
            ends = write("Gather", write("Shape", operand(node, 0)), np.array(axes, np.int64))
            self._limit(Limit(name := self._expose(origin), node.op_type, role=role))
            ends.dtype, ends.shape = ir.DataType.INT64, ir.Shape([len(axes)])
            self._expose(ends, name + SIZES)
        if self._clamps:
            ends = ends if len(axes) > 1 else write("Squeeze", ends)
            first = write("Neg", ends) if role == "index" else _integer(0)
            last = ends if role == "length" else write("Sub", ends, _integer(1))
            safe = write("Max", write("Min", write.cast(indices, ir.DataType.INT64), last), first)
            safe = write("Where", is_ignored, _integer(ignored), safe) if is_ignored else safe
            node.replace_input_with(slot, write.cast(safe, indices.dtype))

    def _is_settled(self, node: ir.Node, indices: ir.Value, role: Role) -> bool:
        """Whether they suit every call, given that they suited the samples. Lengths follow from shapes."""
        if role == "length":
            return indices not in self._from_values
        if constant(indices) is None:
            return False
        is_an_end = is_within(self._ranges[indices], (-1, 0))
        return is_an_end or bool(_indexed_sizes(node)) or operand(node, 0) not in self._from_values

    def _guard_divisor(self, node: ir.Node) -> None:
        low, high = self._ranges[divisor := operand(node, 1)]
        if divisor.dtype and divisor.dtype.is_integer() and divisor in self._from_values and low <= 0 <= high:
            self._limit(Limit(self._name_of(_origin(divisor)), node.op_type, role="divisor"))

    def _refuse_hidden_indices(self, node: ir.Node) -> None:
        """What a subgraph computes cannot be made an output."""
        for inner in (inner for body in subgraphs_of(node) for inner in body.all_nodes()):
            indices = optional_operand(inner, _INDEXING[inner.op_type][0]) if inner.op_type in _INDEXING else None
            if indices in self._from_values:
                self._refuse(inner, f"inside a {node.op_type}")

    def _refuse(self, node: ir.Node, where: str) -> None:
        if self._clamps:
            raise EngineError(f"{self._engine} would not notice an index out of range in a {node.op_type} {where}.")

    def _guard_width(self, node: ir.Node) -> None:
        if is_within(self._ranges.unwrapped(node), _range_of(_WORD)):
            return
        if (estimate := _in_floats(node)) is not None:
            self._limit_size(node, estimate, _WORD)
        elif any(map(self._is_huge_constant, node.inputs)):
            raise self._too_large(node, _WORD)

    def _guard_rounding(self, node: ir.Node, bits: int) -> None:
        if (dtype := node.outputs[0].dtype) and dtype.is_floating_point() and node.op_type == "Mod":
            self._limit_size(node, _quotient(node), bits)
        if dtype not in (*_WIDE, ir.DataType.INT32):
            return
        for value in filter(None, node.inputs):
            if value.dtype in (*_WIDE, ir.DataType.INT32) and not is_within(self._ranges[value], _range_of(bits)):
                if constant(value) is not None:
                    raise self._too_large(node, bits)
                self._limit(Limit(self._name_of(_origin(value)), node.op_type, bits=bits))
        # Terms that cancel have been rounded on the way.
        if not is_within(self._ranges.unwrapped(node), _range_of(bits)) and (most := _in_floats(node, unsigned=True)):
            self._limit_size(node, most, bits)

    def _limit_size(self, node: ir.Node, estimate: ir.Value, bits: int) -> None:
        write = Writer(node)
        size = write("Mul", write("ReduceMax", write("Abs", estimate), keepdims=0), np.array(_MARGIN, np.float32))
        size.dtype, size.shape = ir.DataType.FLOAT, ir.Shape([])
        self._limit(Limit(self._expose(size), node.op_type, bits=bits))

    def _is_huge_constant(self, value: ir.Value | None) -> bool:
        is_wide = value is not None and value.dtype in _WIDE and constant(value) is not None
        return value is not None and is_wide and not is_within(self._ranges[value], _range_of(_WORD))

    def _too_large(self, node: ir.Node, bits: int) -> EngineError:
        return EngineError(f"A {node.op_type} in the graph has integers beyond the {bits} bits of {self._engine}.")

    def _limit(self, limit: Limit) -> None:
        if limit not in self.limits:
            self.limits.append(limit)

    def _name_of(self, value: ir.Value) -> str:
        if value in self._fed:
            return str(value.name)
        if value not in self._exposed:
            self._exposed[value] = self._expose(value)
        return self._exposed[value]

    def _expose(self, value: ir.Value, name: str | None = None) -> str:
        name = name or f"guard/{len(self._graph.outputs)}"
        output = ir.Value(name=name, type=value.type, shape=value.shape)
        self._graph.append(ir.node("Identity", [value], outputs=[output]))
        self._graph.outputs.append(output)
        return name


def _range_of(bits: int) -> Range:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def _integer(number: int) -> Array:
    return np.array(number, np.int64)


def _indexed_axes(node: ir.Node) -> list[int]:
    """Those of its first input. Empty if they are unknown, or it indexes its result."""
    if node.op_type in (*_ALONG_AN_AXIS, "ReverseSequence", "RoiAlign", *_RECURRENT):
        return [attribute(node, "axis", attribute(node, "time_axis", attribute(node, "layout", 0)))]
    if node.op_type in (*_LOSSES, "TopK"):
        return [1 if node.op_type in _LOSSES else attribute(node, "axis", -1)]
    first, shape = attribute(node, "batch_dims", 0), operand(node, 1).shape
    depth = shape[-1] if shape and node.op_type != "MaxUnpool" else None
    return list(range(first, first + depth)) if isinstance(depth, int) else []


def _indexed_sizes(node: ir.Node) -> tuple[int, ...]:
    """Empty unless all are fixed."""
    if node.op_type == "MaxUnpool":
        return (prod(result),) if (result := static_shape(node.outputs[0])) else ()
    axes, shape = _indexed_axes(node), operand(node, 0).shape
    sizes = tuple(size for axis in axes if shape is not None and isinstance(size := shape[axis], int))
    return sizes if len(sizes) == len(axes) else ()


def _origin(value: ir.Value, keeps_shape: bool = False) -> ir.Value:
    """The earliest value with the same elements, which is often an input, and never larger."""
    while node := made_by(value, "Cast", *(("Identity",) if keeps_shape else REARRANGING)):
        if not {value.dtype, operand(node, 0).dtype} <= {*_INDICES}:
            break
        value = operand(node, 0)
    return value


def _quotient(node: ir.Node) -> ir.Value:
    """The whole number from which an engine finds the remainder of floats. Zero where there is no remainder."""
    write, zero = Writer(node), np.array(0, np.float32)
    x, y = (write("Abs", write.cast(operand(node, index), ir.DataType.FLOAT)) for index in range(2))
    has_one = write("And", write("Less", x, np.array(np.inf, np.float32)), write("Less", zero, y))
    return write("Where", has_one, write("Div", x, y), zero)


def _in_floats(node: ir.Node, unsigned: bool = False) -> ir.Value | None:
    """The node's result, worked out in floats. None if it is no larger than the integers that the node is given."""
    write, first = Writer(node), optional_operand(node, 0)
    attributes = {name: item.value for name, item in node.attributes.items()}

    def floats(index: int) -> ir.Value:
        value = write.cast(operand(node, index), ir.DataType.FLOAT)
        return write("Abs", value) if unsigned and node.op_type != "Pow" else value

    if node.op_type == "Cast":
        return floats(0) if first is not None and first.dtype not in (ir.DataType.STRING, ir.DataType.INT64) else None
    if node.op_type == "BitShift" and attributes["direction"] == "LEFT":
        return write("Mul", floats(0), write("Pow", np.array(2, np.float32), floats(1)))
    if node.op_type.startswith("Scatter") and attributes.get("reduction") in ("add", "mul"):
        return write(node.op_type, floats(0), operand(node, 1), floats(2), **attributes)
    if node.op_type not in _GROWING:
        return None
    count = 1 if node.op_type == "CumSum" or node.op_type.startswith("Reduce") else len(node.inputs)
    return write(node.op_type, *map(floats, range(count)), *node.inputs[count:], **attributes)
