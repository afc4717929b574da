"""The elementwise operators that a kernel applies to its results on their way to memory."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from accelc.engines.tvm.views import Dims

from .base import Access
from .code import Code, Expr, lanes_of, offset_of, splat
from .functions import FUNCTIONS

LOAD = "Load"
"""Reads the tensor whose position is its attribute."""
CONSTANT = "Constant"

Finish = Callable[[Expr, Expr], None]
"""Takes a vector of results, and its first column."""


@dataclass(frozen=True)
class Operation:
    function: str
    operands: tuple[int, ...] = ()
    """0 is the kernel's own result, and n that of the n-th operation."""
    attributes: tuple[float | str, ...] = ()


@dataclass(frozen=True)
class Epilogue:
    """Its tensors are the first of its kernel's: the output, and then the operands."""

    shape: Dims
    """Of all its tensors. The last axis is the columns, and the others together are the rows."""
    tensors: tuple[Access, ...]
    operations: tuple[Operation, ...] = ()

    @property
    def arity(self) -> int:
        return len(self.tensors)

    def row(self, code: Code, row: Expr) -> Finish:
        starts = [
            code.at(code.tensor(position, tensor.dtype) + offset_of(row, self.shape[:-1], tensor.strides[:-1]))
            for position, tensor in enumerate(self.tensors)
        ]

        def load(position: int, column: Expr, lanes: int) -> Expr:
            tensor = self.tensors[position]
            value = (starts[position] + column * tensor.strides[-1]).load(lanes, tensor.strides[-1])
            return value > tirx.const(0, "uint8") if tensor.dtype == "bool" else value

        def finish(result: Expr, column: Expr) -> None:
            lanes = lanes_of(result)
            values = [code.let(result)]
            for operation in self.operations:
                if operation.function == LOAD:
                    value = load(int(operation.attributes[0]), column, lanes)
                elif operation.function == CONSTANT:
                    value = splat(operation.attributes[0], lanes)
                else:
                    operands = (values[number] for number in operation.operands)
                    value = FUNCTIONS[operation.function](code, *operands, *operation.attributes)
                values.append(value if "bool" in str(value.ty) else code.let(value))  # TVM cannot bind a mask
            stride = self.tensors[0].strides[-1]
            code.store(starts[0] + column * stride, values[-1], stride)

        return finish
