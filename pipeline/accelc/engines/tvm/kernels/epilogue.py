"""The elementwise operators that a kernel applies to its results on their way to memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from accelc.engines.tvm.views import Dims

from .base import Access
from .code import Code, Expr, Pointer, is_mask, lanes_of, offset_of, splat, typed
from .functions import FUNCTIONS, SLOW, TOGETHER

LOAD = "Load"
"""Reads the tensor whose position is its attribute."""
CONSTANT = "Constant"


@dataclass(frozen=True)
class Operation:
    function: str
    operands: tuple[int, ...] = ()
    """0 is the kernel's own result, and n that of the n-th operation."""
    attributes: tuple[float | str, ...] = ()


@dataclass(frozen=True)
class Epilogue:
    """Its tensors are the first of its kernel's: the output, the operands, and then any further outputs."""

    shape: Dims
    """Of all its tensors. The last axis is the columns, and the others together are the rows."""
    tensors: tuple[Access, ...]
    operations: tuple[Operation, ...] = ()
    """The result of the last is the output."""
    further: tuple[int, ...] = ()
    """The results that are stored besides, numbered as operands are."""

    @property
    def arity(self) -> int:
        return len(self.tensors)

    @property
    def together(self) -> int:
        """How many vectors to finish at once, so that the processor has work while it waits for a slow function."""
        return TOGETHER if any(operation.function in SLOW for operation in self.operations) else 1

    def row(self, code: Code, row: Expr) -> "Row":
        starts = [
            code.at(code.tensor(position, tensor.dtype) + offset_of(row, self.shape[:-1], tensor.strides[:-1]))
            for position, tensor in enumerate(self.tensors)
        ]
        return Row(self, code, starts)


@dataclass(frozen=True)
class Row:
    """Where one row starts in each of an epilogue's tensors."""

    epilogue: Epilogue
    code: Code
    starts: Sequence[Pointer]

    def below(self, rows: Expr) -> "Row":
        """Along the last axis of the rows."""
        pairs = zip(self.starts, self.epilogue.tensors, strict=True)
        return replace(self, starts=[start + rows * tensor.strides[-2] for start, tensor in pairs])

    def finish(self, result: Expr, column: Expr) -> None:
        """Takes a vector of results, and its first column."""
        epilogue, code, lanes = self.epilogue, self.code, lanes_of(result)
        values = [self._bound(result)]
        for operation in epilogue.operations:
            if operation.function == LOAD:
                position = int(operation.attributes[0])
                tensor = epilogue.tensors[position]
                value = load(self.starts[position] + column * tensor.strides[-1], lanes, tensor)
            elif operation.function == CONSTANT:
                value = splat(operation.attributes[0], lanes)
            else:
                operands = (values[number] for number in operation.operands)
                value = FUNCTIONS[operation.function](code, *operands, *operation.attributes)
            values.append(self._bound(value))
        self._store(0, values[-1], column)
        for position, number in enumerate(epilogue.further, epilogue.arity - len(epilogue.further)):
            self._store(position, values[number], column)

    def _bound(self, value: Expr) -> Expr:
        return value if is_mask(value) else self.code.let(value)  # TVM cannot bind a mask

    def _store(self, position: int, value: Expr, column: Expr) -> None:
        stride = self.epilogue.tensors[position].strides[-1]
        stored = value.astype(typed("uint8", lanes_of(value))) if is_mask(value) else value
        self.code.store(self.starts[position] + column * stride, stored, stride)


def load(pointer: Pointer, lanes: int, tensor: Access) -> Expr:
    """Neighbours along the tensor's last axis. Booleans come as a mask."""
    value = pointer.load(lanes, tensor.strides[-1])
    return value > tirx.const(0, "uint8") if tensor.dtype == "bool" else value
