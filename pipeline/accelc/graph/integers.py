"""Finds the integers that an engine would get wrong without a word, so that each call can be checked for them.

Those that are inputs are checked before the call. Those that are computed become further outputs.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, made_by, operand, optional_operand
from accelc.graph.ranges import REARRANGING, Range, Ranges, from_values, is_within, subgraphs_of
from accelc.graph.writer import Writer
from accelc.runtime.errors import EngineError
from accelc.runtime.functions import NEXT
from accelc.runtime.guards import SIZES, Limit

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_INDEXING = (*_ALONG_AN_AXIS, "GatherND", "ScatterND")
_GROWING = frozenset(
    {"Abs", "Add", "CumSum", "Einsum", "Gemm", "MatMul", "Mul", "Neg", "Pow", "Sub", "Sum"}
    | {"ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
)
_WIDE = (ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.UINT32)
_INDICES = (ir.DataType.INT32, ir.DataType.INT64)
_WORD, _MANTISSA = 32, 25
"""The bits, with the sign, of the integers that int32 and float32 hold."""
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

    def add(self, indices: bool, narrow: bool, through_floats: Collection[str]) -> None:
        if narrow:
            for value in self._graph.inputs:
                self._ranges.narrow(value, _range_of(_WORD))
        for node in tuple(self._graph):
            self._ranges.add(node)
            if indices and node.op_type in _INDEXING:
                self._guard_indices(node)
            if indices and self._clamps:
                self._refuse_hidden_indices(node)
            if narrow and self._from_values.intersection(node.outputs):
                self._guard_width(node, node.op_type in through_floats)
            for value in node.outputs if narrow else ():
                self._ranges.narrow(value, _range_of(_WORD))

    def _guard_indices(self, node: ir.Node) -> None:
        indices, axes = operand(node, 1), _indexed_axes(node)
        if constant(indices) is not None:
            return
        if axes is None:
            self._refuse(node, "of unknown depth")
            return
        shape = operand(node, 0).shape
        sizes = tuple(size for axis in axes if shape is not None and isinstance(size := shape[axis], int))
        if len(sizes) == len(axes) and is_within(self._ranges[indices], (-min(sizes), min(sizes) - 1)):
            return
        write, origin = Writer(node), _origin(indices, keeps_shape=len(axes) > 1)
        if len(sizes) == len(axes):
            self._limit(Limit(self._name_of(origin), node.op_type, sizes))
            if origin in self._fed or not self._clamps:
                return
            ends = write("Identity", np.array(sizes, np.int64))
        else:
            ends = write("Gather", write("Shape", operand(node, 0)), np.array(axes, np.int64))
            self._limit(Limit(name := self._expose(origin), node.op_type))
            ends.dtype, ends.shape = ir.DataType.INT64, ir.Shape([len(axes)])
            self._expose(ends, name + SIZES)
        if self._clamps:
            ends = write("Squeeze", ends) if len(axes) == 1 else ends
            wide = write.cast(indices, ir.DataType.INT64)
            last = write("Sub", ends, np.array(1, np.int64))
            node.replace_input_with(1, write("Max", write("Min", wide, last), write("Neg", ends)))

    def _refuse_hidden_indices(self, node: ir.Node) -> None:
        """What a subgraph computes cannot be made an output."""
        for inner in (inner for body in subgraphs_of(node) for inner in body.all_nodes()):
            if inner.op_type in _INDEXING and operand(inner, 1) in self._from_values:
                self._refuse(inner, f"inside a {node.op_type}")

    def _refuse(self, node: ir.Node, where: str) -> None:
        if self._clamps:
            raise EngineError(f"{self._engine} would not notice an index out of range in a {node.op_type} {where}.")

    def _guard_width(self, node: ir.Node, is_through_floats: bool) -> None:
        result = node.outputs[0]
        is_rounded = is_through_floats and result.dtype in (*_WIDE, ir.DataType.INT32)
        if is_rounded:
            for value in filter(None, node.inputs):
                self._guard_operand(node, value)
        elif result.dtype not in _WIDE:
            return
        bits = _MANTISSA if is_rounded else _WORD
        if is_within(self._ranges.unwrapped(node), _range_of(bits)):
            return
        if (estimate := _in_floats(node)) is not None:
            write = Writer(node)
            size = write("Mul", write("ReduceMax", write("Abs", estimate), keepdims=0), np.array(_MARGIN, np.float32))
            size.dtype, size.shape = ir.DataType.FLOAT, ir.Shape([])
            self._limit(Limit(self._expose(size), node.op_type, bits=bits))
        elif not is_rounded and any(map(self._is_huge_constant, node.inputs)):
            raise self._too_large(node, bits)

    def _guard_operand(self, node: ir.Node, value: ir.Value) -> None:
        if value.dtype in (*_WIDE, ir.DataType.INT32) and not is_within(self._ranges[value], _range_of(_MANTISSA)):
            if constant(value) is not None:
                raise self._too_large(node, _MANTISSA)
            self._limit(Limit(self._name_of(_origin(value)), node.op_type, bits=_MANTISSA))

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


def _indexed_axes(node: ir.Node) -> list[int] | None:
    if node.op_type in _ALONG_AN_AXIS:
        return [attribute(node, "axis", 0)]
    first, shape = attribute(node, "batch_dims", 0), operand(node, 1).shape
    return list(range(first, first + depth)) if shape and isinstance(depth := shape[-1], int) else None


def _origin(value: ir.Value, keeps_shape: bool = False) -> ir.Value:
    """The earliest value with the same elements, which is often an input, and never larger."""
    while node := made_by(value, "Cast", *(("Identity",) if keeps_shape else REARRANGING)):
        if not {value.dtype, operand(node, 0).dtype} <= {*_INDICES}:
            break
        value = operand(node, 0)
    return value


def _in_floats(node: ir.Node) -> ir.Value | None:
    """The node's result, worked out in floats. None if it is no larger than the integers that the node is given."""
    write, first = Writer(node), optional_operand(node, 0)
    attributes = {name: item.value for name, item in node.attributes.items()}

    def floats(index: int) -> ir.Value:
        return write.cast(operand(node, index), ir.DataType.FLOAT)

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
