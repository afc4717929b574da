"""Symbolic tensors, which let rules read like NumPy, and `emit`, which writes them out as an ONNX model.

Every size is known.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from accelc.graph.canonical import IR_VERSION, OPSET
from accelc.graph.transposes import inverse
from accelc.runtime.tensors import Array

Dims = tuple[int, ...]
Operand: TypeAlias = "Tensor | float"
Backward = Callable[["Tensor"], Sequence["Tensor | None"]]
"""From the gradient of a result to those of its inputs."""

FLOAT = np.dtype(np.float32)
_LONGEST_SHAPE_ARGUMENT = 64
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Tensor:
    """An input of the graph if it has a `name`, a constant if it has a `value`, and otherwise an operator's result."""

    shape: Dims
    dtype: np.dtype[Any] = FLOAT
    name: str | None = None
    value: Array | None = None
    operator: str = ""
    inputs: tuple["Tensor | None", ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    output: tuple[int, int] = (0, 1)
    """Which of how many results of the operator this is."""
    same_as: "Tensor | None" = None
    """What is really computed, where `inputs` and `backward` serve only the gradient."""
    backward: Backward | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: Operand) -> "Tensor":
        return elementwise("Add", self, other)

    def __sub__(self, other: Operand) -> "Tensor":
        return elementwise("Sub", self, other)

    def __rsub__(self, other: float) -> "Tensor":
        return elementwise("Sub", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return self if other == 1 else elementwise("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return elementwise("Div", self, other) if isinstance(other, Tensor) else self * (1 / other)

    def __neg__(self) -> "Tensor":
        return elementwise("Neg", self)

    __radd__ = __add__
    __rmul__ = __mul__


class UnknownShapeError(ValueError):
    """The size of an operator's result depends on the data."""


def constant(value: npt.ArrayLike, dtype: npt.DTypeLike = FLOAT) -> Tensor:
    array = np.asarray(value, dtype, order="C")
    return Tensor(array.shape, array.dtype, value=array)


def integers(values: Iterable[int]) -> Tensor:
    return constant(list(values), np.int64)


def apply(operator: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    """One standard operator, exactly as given."""
    return apply_for_several(operator, inputs, attributes, 1)[0]


def apply_for_several(
    operator: str, inputs: Sequence[Tensor | None], attributes: dict[str, Any], count: int
) -> list[Tensor]:
    given = {f"x{index}": tensor for index, tensor in enumerate(inputs) if tensor}
    names = [f"x{index}" if tensor else "" for index, tensor in enumerate(inputs)]
    node = helper.make_node(operator, names, [f"y{index}" for index in range(count)], **attributes)
    types = {name: helper.make_tensor_type_proto(element_type(item), item.shape) for name, item in given.items()}
    arguments = {
        name: numpy_helper.from_array(item.value)
        for name, item in given.items()
        if item.value is not None and item.size <= _LONGEST_SHAPE_ARGUMENT
    }
    inferred = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(operator, OPSET), node, types, arguments)
    results = []
    for index, name in enumerate(node.output):
        kind = inferred.get(name, onnx.TypeProto()).tensor_type
        if not kind.HasField("shape") or not all(size.HasField("dim_value") for size in kind.shape.dim):
            raise UnknownShapeError(operator)
        shape, dtype = tuple(size.dim_value for size in kind.shape.dim), helper.tensor_dtype_to_np_dtype(kind.elem_type)
        results.append(Tensor(shape, dtype, None, None, operator, tuple(inputs), attributes, (index, count)))
    return results


def element_type(tensor: Tensor) -> int:
    return helper.np_dtype_to_tensor_dtype(tensor.dtype)


def with_gradient(result: Tensor, inputs: Sequence[Tensor], backward: Backward) -> Tensor:
    """Gives `result` a gradient of its own, in place of the one that follows from how it was computed."""
    if result.operator == "Transpose":  # kept outermost, where the next operator may undo it
        order = result.attributes["perm"]
        inner = with_gradient(first(result), inputs, lambda gradient: backward(transpose(gradient, order)))
        return transpose(inner, order)
    return Tensor(result.shape, result.dtype, inputs=tuple(inputs), same_as=result, backward=backward)


def detached(tensor: Tensor) -> Tensor:
    return with_gradient(tensor, (), lambda _: ())


def first(result: Tensor) -> Tensor:
    return operands(result)[0]


def operands(result: Tensor) -> list[Tensor]:
    return [tensor for tensor in result.inputs if tensor]


def elementwise(operator: str, *inputs: Operand, **attributes: Any) -> Tensor:
    """Works on a transposed tensor as it lies, if the other operands can follow for nothing."""
    dtype = next((item.dtype for item in reversed(inputs) if isinstance(item, Tensor) and item.dtype != bool), FLOAT)
    tensors = [item if isinstance(item, Tensor) else constant(item, dtype) for item in inputs]
    largest = max(tensors, key=lambda tensor: tensor.size)
    if largest.operator == "Transpose" and largest.rank == max(tensor.rank for tensor in tensors):
        order = largest.attributes["perm"]
        full = [
            reshape(item, (1,) * (largest.rank - item.rank) + item.shape) if item.rank else item for item in tensors
        ]
        moved = [transpose(item, inverse(order)) if item.rank else item for item in full]
        if all(item.operator != "Transpose" for item in moved):
            return transpose(apply(operator, *moved, **attributes), order)
    return apply(operator, *tensors, **attributes)


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """One size may be -1."""
    shape = tuple(tensor.size // -math.prod(shape) if size == -1 else size for size in shape)
    if tensor.shape == shape:
        return tensor
    if tensor.value is not None:
        return constant(tensor.value.reshape(shape), tensor.dtype)
    if tensor.operator == "Reshape":
        return reshape(first(tensor), shape)
    return apply("Reshape", tensor, integers(shape))


def transpose(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if tensor.operator == "Transpose":
        return transpose(first(tensor), [tensor.attributes["perm"][axis] for axis in order])
    if tensor.value is not None:
        return constant(tensor.value.transpose(order), tensor.dtype)
    moving = [axis for axis in order if tensor.shape[axis] != 1]
    if moving == sorted(moving):
        return reshape(tensor, [tensor.shape[axis] for axis in order])
    return apply("Transpose", tensor, perm=list(order))


def ancestors(tensors: Iterable[Tensor], parents: Callable[[Tensor], Iterable[Tensor]] = operands) -> list[Tensor]:
    """These and all that they are made from, each after its own inputs."""
    pending = list(tensors)
    found = set(pending)
    while pending:
        new = set(parents(pending.pop())) - found
        found |= new
        pending += new
    return sorted(found, key=lambda tensor: tensor.serial)


def emit(outputs: Mapping[str, Tensor]) -> ir.Model:
    """Holds only what the outputs need, and computes nothing twice."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="graph")
    values: dict[Tensor, ir.Value] = {}
    made: dict[object, tuple[ir.Value, ...]] = {}

    def write(tensor: Tensor) -> ir.Value:
        inputs = [values[item] if item else None for item in tensor.inputs]
        content = None if tensor.value is None else (tensor.dtype, tensor.shape, tensor.value.tobytes())
        key = (tensor.name, content, tensor.operator, repr(tensor.attributes), *inputs)
        if key not in made:
            made[key] = _add(graph, tensor, inputs, f"step/{len(made)}")
        value = made[key][tensor.output[0]]
        value.dtype, value.shape = ir.DataType(element_type(tensor)), ir.Shape(tensor.shape)
        return value

    for tensor in ancestors(outputs.values(), lambda item: [item.same_as] if item.same_as else operands(item)):
        values[tensor] = values[tensor.same_as] if tensor.same_as else write(tensor)
    for name, tensor in outputs.items():
        value = values[tensor]
        while value.producer() is None or value.is_graph_output():
            tensor = apply("Identity", tensor)
            value = values[tensor] = write(tensor)
        value.name = name
        graph.outputs.append(value)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="accelc")


def _add(graph: ir.Graph, tensor: Tensor, inputs: list[ir.Value | None], name: str) -> tuple[ir.Value, ...]:
    if tensor.name is not None:
        graph.inputs.append(ir.Value(name=tensor.name))
        return (graph.inputs[-1],)
    if tensor.value is not None:
        graph.register_initializer(ir.Value(name=name, const_value=ir.tensor(tensor.value, name=name)))
        return (graph.initializers[name],)
    attributes = [ir.serde.deserialize_attribute(helper.make_attribute(*item)) for item in tensor.attributes.items()]
    results = [ir.Value(name=f"{name}.{index}") for index in range(tensor.output[1])]
    graph.append(ir.Node("", tensor.operator, inputs, attributes, outputs=results, name=name))
    return tuple(results)
