"""Applies an epilogue to a thread's results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ..ops import Access, Epilogue
from ..shapes import Dims, dense_strides
from ..sizes import is_open
from ..tir import Expr, offset_of
from .code import Code
from .routines import Tensor


@dataclass(frozen=True)
class Output:
    """Where a kernel's results go: an epilogue, with its tensors."""

    epilogue: Epilogue
    tensors: Sequence[Tensor]

    @classmethod
    def into(cls, tensor: Tensor, shape: Dims) -> "Output":
        """Unchanged and dense, for another kernel of the same operator."""
        return cls(Epilogue(shape, (Access(dense_strides(shape), tensor.dtype),)), [tensor])

    def row(self, code: Code, row: Expr) -> "OutputRow":
        shape, row = self.epilogue.shape[:-1], code.let(row)
        return OutputRow(code, self, [code.let(offset_of(row, shape, t.strides[:-1])) for t in self.epilogue.tensors])


@dataclass(frozen=True)
class OutputRow:
    code: Code
    output: Output
    starts: Sequence[Expr]

    def finish(self, results: Sequence[Expr], column: Expr, block: int = 1) -> None:
        """Takes neighbours, from a column that is a multiple of their number.

        Where the kernel deals columns out in blocks of a greater size, those past the end are dropped.
        """
        columns = self.output.epilogue.shape[-1]
        if columns % len(results):
            for lane, result in enumerate(results if is_open(columns) else results[:columns]):
                self.finish([result], column + lane, max(block, len(results)))
            return
        for _ in self.code.when(columns % block == 0 or self.code.below(column, columns)):
            lanes = self.applied(results, column)
            for position in lanes[0]:
                tensor, at, strides = self._place(position, column)
                self.code.store(tensor, at, [stored[position] for stored in lanes], strides)

    def applied(self, results: Sequence[Expr], column: Expr) -> list[dict[int, Expr]]:
        """For each of them, what is to be stored, by the position of its tensor."""

        @cache
        def operand(position: int) -> list[Expr]:
            tensor, at, strides = self._place(position, column)
            return self.code.load(tensor, at, len(results), strides)

        def lane(number: int) -> dict[int, Expr]:
            return self.code.apply(self.output.epilogue, results[number], lambda position: operand(position)[number])

        return list(map(lane, range(len(results))))

    def _place(self, position: int, column: Expr) -> tuple[Tensor, Expr, Dims]:
        strides = self.output.epilogue.tensors[position].strides
        return self.output.tensors[position], self.starts[position] + column * strides[-1], strides
