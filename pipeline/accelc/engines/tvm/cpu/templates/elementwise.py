"""Kernels that look at each element once."""

import operator
from functools import reduce
from math import prod

from tvm import tirx

from ...ops import Access, Count, Guard, Map, Put, Take
from ...search import Schedule
from ...shapes import ceil_div, coalesce, dense_strides
from ...tir import Expr, least, offset_of, unravel, within
from .. import LINE
from ..code import Code, CpuTemplate, Pointer, Routine, choose, integer
from ..epilogue import EpilogueRow, load

_BLOCK = 1024
"""Long rows are split into blocks of this many columns, so that even a single row makes several tasks."""
_TURNED_BLOCK = 64


class MapTemplate(CpuTemplate[Map]):
    def routine(self, schedule: Schedule) -> Routine:
        """A tensor that is contiguous down the rows is read in bands, so that each line of it is fetched only once."""
        *outer, height, width = (1, *self.op.epilogue.shape)
        walks = (tensor.strides for tensor in (self.op.source, *self.op.epilogue.tensors))
        is_turned = any(walk[-2:-1] == (1,) and walk[-1] not in (-1, 0, 1) for walk in walks)
        band, block = (LINE, _TURNED_BLOCK) if is_turned else (1, _BLOCK)
        grid = (prod(outer), ceil_div(height, band), ceil_div(width, block))
        tasks = self.tasks_for(prod(self.op.epilogue.shape), prod(grid))
        strides = (0, *self.op.source.strides)
        code = Code()
        source = code.tensor(self.op.epilogue.arity, self.op.source.dtype)
        for unit in code.share(tasks, prod(grid)):
            matrix, down, across = map(code.let, unravel(unit, grid))
            first = code.let(matrix * height + down * band)
            start = code.at(source + offset_of(first, (*outer, height), strides[:-1]))
            row = EpilogueRow.at(code, self.op.epilogue, first)
            rows = code.let(least(height - down * band, band)) if height % band else band
            for length in code.lengths(across, block, width):
                for place, lanes in code.vectors(length, self.cpu.lanes, 1 if is_turned else row.together):
                    column = code.let(across * block + place)
                    corner, walk = start + column * strides[-1], self.op.source
                    if is_turned and lanes == self.cpu.lanes and self._has_squares:
                        corner, walk = self._turned(code, corner), Access((lanes, 1))
                    for below in code.loop(rows):
                        value = load(corner + below * (0, *walk.strides)[-2], lanes, walk)
                        (row.below(below) if is_turned else row).finish(value, column)
        return Routine([code.phase(tasks)])

    @property
    def _has_squares(self) -> bool:
        source = self.op.source
        return source.dtype == "float32" and source.strides[-2] == 1 and not self.op.epilogue.shape[-2] % LINE

    def _turned(self, code: Code, corner: Pointer) -> Pointer:
        """A band of the source, one vector wide, row by row."""
        lanes, across = self.cpu.lanes, self.op.source.strides[-1]
        band = code.reserve(LINE * lanes)
        for square in code.loop(LINE // lanes):
            columns = [code.let((corner + (lane * across + square * lanes)).load(lanes)) for lane in range(lanes)]
            for below, line in enumerate(code.transposed(columns)):
                code.store(band + (square * lanes + below) * lanes, line)
        return band


class TakeTemplate(CpuTemplate[Take]):
    def routine(self, schedule: Schedule) -> Routine:
        *outer, width = shape = self.op.epilogue.shape
        tasks = self.tasks_for(prod(shape), prod(outer))
        code, first = Code(), self.op.epilogue.arity
        source, indices = code.tensor(first, self.op.source.dtype), code.tensor(first + 1, self.op.indices.dtype)
        along = self.op.indices.strides[-1]

        def picked(start: Pointer, entry: Expr) -> list[tuple[Pointer, Expr]]:
            entries = [entry + tap for tap in range(self.op.taps)]
            weights = [code.let((code.tensor(first + 2) + at).load()) if self.op.taps > 1 else None for at in entries]
            places = [code.at(start + (indices + at).load().astype("int64") * self.op.stride) for at in entries]
            return list(zip(places, weights, strict=True))

        for number in code.share(tasks, prod(outer)):
            start = code.at(source + offset_of(number, tuple(outer), self.op.source.strides[:-1]))
            entry = code.let(offset_of(number, tuple(outer), self.op.indices.strides[:-1]))
            row, taps = EpilogueRow.at(code, self.op.epilogue, number), picked(start, entry)
            for column, lanes in code.vectors(width, 1 if along else self.cpu.lanes):
                terms = []
                for place, weight in picked(start, entry + column * along) if along else taps:
                    value = load(place + column * self.op.source.strides[-1], lanes, self.op.source)
                    terms.append(value if weight is None else value * weight)
                row.finish(reduce(operator.add, terms), column)
        return Routine([code.phase(tasks)])


class PutTemplate(CpuTemplate[Put]):
    def routine(self, schedule: Schedule) -> Routine:
        (rows, *inner), (apart, *strides), code = self.op.shape, self.op.strides, Code()
        (*outer, width), steps = coalesce(tuple(inner), tuple(strides))
        tasks = self.tasks_for(prod(self.op.shape), rows)
        for row in code.share(tasks, rows):
            target = code.at(code.tensor(0) + (code.tensor(1, "int64") + row).load() * prod(inner))
            for source, place in code.walk(tuple(outer), steps[:-1], dense_strides((*outer, width))[:-1]):
                for column, lanes in code.vectors(width, self.cpu.lanes):
                    values = (code.tensor(2) + (row * apart + source + column * steps[-1])).load(lanes, steps[-1])
                    code.store(target + (place + column), values)
        return Routine([code.phase(tasks)])


class CountTemplate(CpuTemplate[Count]):
    def routine(self, schedule: Schedule) -> Routine:
        code = Code()
        for position in code.loop(self.op.count):
            value = integer(position * self.op.step + self.op.start).astype(self.op.dtype.replace("bool", "uint8"))
            code.store(code.tensor(0, self.op.dtype) + position, value)
        return Routine([code.phase(1)])


class GuardTemplate(CpuTemplate[Guard]):
    def routine(self, schedule: Schedule) -> Routine:
        code = Code()
        safe, stray, given = code.tensor(0, self.op.dtype), code.tensor(1, "int64"), code.tensor(2, self.op.dtype)
        code.store(stray, integer(0))
        for position in code.loop(self.op.count):
            index = code.let((given + position * self.op.stride).load().astype("int64"))
            wrapped = code.let(choose(index < 0, index + self.op.size, index))
            valid = code.let(within(wrapped, self.op.size))
            code.store(safe + position * self.op.stride, choose(valid, wrapped, 0).astype(self.op.dtype))
            for _ in code.when(tirx.Not(valid)):
                code.store(stray, index)
        return Routine([code.phase(1)])
