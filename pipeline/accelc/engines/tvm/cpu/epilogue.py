"""Applies an epilogue to vectors of results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ..ops import Access, Epilogue
from ..tir import Expr, is_mask, lanes_of, offset_of, typed
from .code import Code, Pointer

_SLOW = frozenset({"Elu", "Erf", "Exp", "Gelu", "Log", "Mish", "Sigmoid", "Softplus", "Tanh"})
"""Long chains of instructions, each of which waits for the one before."""
TOGETHER = 4


@dataclass(frozen=True)
class EpilogueRow:
    """Where one row starts in each of an epilogue's tensors."""

    epilogue: Epilogue
    code: Code
    starts: Sequence[Pointer]

    @classmethod
    def at(cls, code: Code, epilogue: Epilogue, row: Expr, first: int = 0) -> "EpilogueRow":
        """`first` is where its tensors begin among the kernel's."""
        starts = [
            code.at(code.tensor(position, tensor.dtype) + offset_of(row, epilogue.shape[:-1], tensor.strides[:-1]))
            for position, tensor in enumerate(epilogue.tensors, first)
        ]
        return cls(epilogue, code, starts)

    @property
    def together(self) -> int:
        """How many vectors to finish at once, so that the processor has work while it waits for a slow function."""
        return TOGETHER if any(operation.function in _SLOW for operation in self.epilogue.operations) else 1

    def below(self, rows: Expr) -> "EpilogueRow":
        """Along the last axis of the rows."""
        pairs = zip(self.starts, self.epilogue.tensors, strict=True)
        return replace(self, starts=[start + rows * tensor.strides[-2] for start, tensor in pairs])

    def finish(self, result: Expr, column: Expr) -> None:
        """Takes a vector of results, and its first column."""
        for position, value in self.applied(result, column).items():
            self._store(position, value, column)

    def applied(self, result: Expr, column: Expr) -> dict[int, Expr]:
        """What is to be stored, by the position of its tensor."""

        def operand(position: int) -> Expr:
            tensor = self.epilogue.tensors[position]
            return load(self.starts[position] + column * tensor.strides[-1], lanes_of(result), tensor)

        return self.code.apply(self.epilogue, result, operand)

    def _store(self, position: int, value: Expr, column: Expr) -> None:
        stride = self.epilogue.tensors[position].strides[-1]
        stored = value.astype(typed("uint8", lanes_of(value))) if is_mask(value) else value
        self.code.store(self.starts[position] + column * stride, stored, stride)


def load(pointer: Pointer, lanes: int, tensor: Access) -> Expr:
    """Neighbours along the tensor's last axis. Booleans come as a mask."""
    value = pointer.load(lanes, tensor.strides[-1])
    return value > tirx.const(0, "uint8") if tensor.dtype == "bool" else value
