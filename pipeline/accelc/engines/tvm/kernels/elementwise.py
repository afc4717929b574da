"""Kernels that look at each element once."""

import operator
from dataclasses import dataclass
from functools import reduce
from math import prod

from tvm import tirx

from accelc.engines.tvm.cpu import LINE, Cpu

from .base import Access, Kernel, Routine, Schedule, ceil_div, tasks_for
from .code import Code, Expr, Pointer, choose, integer, least, offset_of, unravel, within
from .epilogue import Epilogue, load

_BLOCK = 1024
"""Long rows are split into blocks of this many columns, so that even a single row makes several tasks."""
_TURNED_BLOCK = 64


@dataclass(frozen=True)
class Map(Kernel):
    """Passes a tensor through an epilogue. Without operations that is a copy, of any type, into another layout."""

    source: Access
    epilogue: Epilogue

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        """A tensor that is contiguous down the rows is read in bands, so that each line of it is fetched only once."""
        *outer, height, width = (1, *self.epilogue.shape)
        is_turned = any(tensor.is_turned for tensor in (self.source, *self.epilogue.tensors))
        band, block = (LINE, _TURNED_BLOCK) if is_turned else (1, _BLOCK)
        grid = (prod(outer), ceil_div(height, band), ceil_div(width, block))
        tasks = tasks_for(prod(self.epilogue.shape), prod(grid), cpu)
        strides = (0, *self.source.strides)
        code = Code()
        source = code.tensor(self.epilogue.arity, self.source.dtype)
        for unit in code.share(tasks, prod(grid)):
            matrix, down, across = map(code.let, unravel(unit, grid))
            first = code.let(matrix * height + down * band)
            start = code.at(source + offset_of(first, (*outer, height), strides[:-1]))
            row = self.epilogue.row(code, first)
            rows = code.let(least(height - down * band, band)) if height % band else band
            for length in code.lengths(across, block, width):
                for place, lanes in code.vectors(length, cpu.lanes, 1 if is_turned else self.epilogue.together):
                    column = code.let(across * block + place)
                    for below in code.loop(rows):
                        value = load(start + (below * strides[-2] + column * strides[-1]), lanes, self.source)
                        (row.below(below) if is_turned else row).finish(value, column)
        return Routine([code.phase(tasks)])


@dataclass(frozen=True)
class Take(Kernel):
    """Picks elements along one axis by indices that are in range: a gather, or with several `taps`, an interpolation.

    After the epilogue's, its tensors are the source, the indices, and if there are several taps, their weights.
    Those of one element's taps are neighbours.
    """

    source: Access
    stride: int
    """The source's, along the axis. Its other strides are those for the axes of the result."""
    indices: Access
    taps: int
    epilogue: Epilogue

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        *outer, width = shape = self.epilogue.shape
        tasks = tasks_for(prod(shape), prod(outer), cpu)
        code, first = Code(), self.epilogue.arity
        source, indices = code.tensor(first, self.source.dtype), code.tensor(first + 1, self.indices.dtype)
        along = self.indices.strides[-1]

        def picked(start: Pointer, entry: Expr) -> list[tuple[Pointer, Expr]]:
            entries = [entry + tap for tap in range(self.taps)]
            weights = [code.let((code.tensor(first + 2) + at).load()) if self.taps > 1 else None for at in entries]
            places = [code.at(start + (indices + at).load().astype("int64") * self.stride) for at in entries]
            return list(zip(places, weights, strict=True))

        for number in code.share(tasks, prod(outer)):
            start = code.at(source + offset_of(number, tuple(outer), self.source.strides[:-1]))
            entry = code.let(offset_of(number, tuple(outer), self.indices.strides[:-1]))
            row, taps = self.epilogue.row(code, number), picked(start, entry)
            for column, lanes in code.vectors(width, 1 if along else cpu.lanes):
                terms = []
                for place, weight in picked(start, entry + column * along) if along else taps:
                    value = load(place + column * self.source.strides[-1], lanes, self.source)
                    terms.append(value if weight is None else value * weight)
                row.finish(reduce(operator.add, terms), column)
        return Routine([code.phase(tasks)])


@dataclass(frozen=True)
class Guard(Kernel):
    """Makes indices safe to use: negative ones count from the end, and those out of range become 0.

    Its tensors are the safe indices, the last index out of range (or 0, which never is), and the given indices.
    """

    count: int
    stride: int
    size: int
    dtype: str

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        code = Code()
        safe, stray, given = code.tensor(0, self.dtype), code.tensor(1, "int64"), code.tensor(2, self.dtype)
        code.store(stray, integer(0))
        for position in code.loop(self.count):
            index = code.let((given + position * self.stride).load().astype("int64"))
            wrapped = code.let(choose(index < 0, index + self.size, index))
            valid = code.let(within(wrapped, self.size))
            code.store(safe + position * self.stride, choose(valid, wrapped, 0).astype(self.dtype))
            for _ in code.when(tirx.Not(valid)):
                code.store(stray, index)
        return Routine([code.phase(1)])
