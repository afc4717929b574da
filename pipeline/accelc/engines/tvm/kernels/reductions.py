"""Softmax, layer normalisation and reductions."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tvm import tirx

from accelc.engines.tvm.cpu import Cpu
from accelc.engines.tvm.views import Dims

from .base import Kernel, Routine, Schedule, ceil_div, round_up, tasks_for
from .code import Code, Expr, Pointer, divide, lanes_of, offset_of, splat
from .epilogue import Epilogue
from .functions import TOGETHER, exp, larger, smaller
from .tiles import Axes

Combine = Callable[[Expr, Expr], Expr]
Reduction = Literal["sum", "max", "min"]
_REDUCTIONS: dict[Reduction, tuple[Combine, float]] = {
    "sum": (operator.add, 0.0),
    "max": (larger, -math.inf),
    "min": (smaller, math.inf),
}


@dataclass(frozen=True)
class RowKernel(Kernel):
    """Works along the last axis, on a copy of the row that is filled up to whole vectors."""

    strides: Dims
    epilogue: Epilogue

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        shape = self.epilogue.shape
        rows = math.prod(shape[:-1])
        tasks = tasks_for(math.prod(shape), rows, cpu)
        code = Code()
        source = code.tensor(self.epilogue.arity)
        row = _Row(code, code.reserve(round_up(shape[-1], cpu.lanes)), shape[-1], cpu.lanes)
        for number in code.share(tasks, rows):
            start = code.at(source + offset_of(number, shape[:-1], self.strides[:-1]))
            scale = self.prepare(row, start)
            finish = self.epilogue.row(code, number).finish
            for column, lanes in code.vectors(row.length, cpu.lanes):
                finish((row.memory + column).load(lanes) * scale, column)
        return Routine([code.phase(tasks)])

    def prepare(self, row: "_Row", source: Pointer) -> Expr:
        """Fills the row, and gives the number by which to multiply it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Softmax(RowKernel):
    def prepare(self, row: "_Row", source: Pointer) -> Expr:
        row.fill(source, self.strides[-1], -math.inf)
        largest = row.reduce(tirx.max, -math.inf)
        row.update(lambda x: exp(row.code, x - largest))
        return row.code.let(1.0 / row.reduce(operator.add, 0.0))


@dataclass(frozen=True)
class Normalize(RowKernel):
    epsilon: float

    def prepare(self, row: "_Row", source: Pointer) -> Expr:
        row.fill(source, self.strides[-1], 0.0)
        mean = row.code.let(row.reduce(operator.add, 0.0) / float(row.length))
        for column, lanes in row.code.vectors(row.length, row.lanes):
            row.code.store(row.memory + column, (row.memory + column).load(lanes) - mean)
        variance = row.reduce(operator.add, 0.0, lambda x: x * x) / float(row.length)
        return row.code.let(1.0 / tirx.sqrt(variance + self.epsilon))


@dataclass(frozen=True)
class _Row:
    code: Code
    memory: Pointer
    length: int
    lanes: int

    def fill(self, source: Pointer, stride: int, padding: float) -> None:
        if rest := self.length % self.lanes:
            self.code.store(self.memory + (self.length - rest), splat(padding, self.lanes))
        for column, lanes in self.code.vectors(self.length, self.lanes):
            self.code.store(self.memory + column, (source + column * stride).load(lanes, stride))

    def update(self, function: Callable[[Expr], Expr]) -> None:
        for column, lanes in self.code.vectors(round_up(self.length, self.lanes), self.lanes, TOGETHER):
            self.code.store(self.memory + column, function((self.memory + column).load(lanes)))

    def reduce(self, combine: Combine, neutral: float, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        """With several running totals, so that each step need not wait for the one before."""
        code, lanes, count = self.code, self.lanes, ceil_div(self.length, self.lanes)
        totals = [code.variable(splat(neutral, lanes)) for _ in range(min(count, TOGETHER))]
        for first, vectors in code.vectors(count, len(totals)):
            for later, total in enumerate(totals[:vectors]):
                value = code.let((self.memory + (first + later) * lanes).load(lanes))
                code.assign(total, combine(term(value), total.load()))
        return _across_lanes(code, functools.reduce(combine, (total.load() for total in totals)), combine)


def _across_lanes(code: Code, vector: Expr, combine: Combine) -> Expr:
    total, lanes = code.let(vector), lanes_of(vector)
    while lanes := lanes // 2:
        low, high = (tirx.Shuffle([total], list(range(start, start + lanes))) for start in (0, lanes))
        total = code.let(combine(low, high))
    return total


@dataclass(frozen=True)
class Reduce(Kernel):
    """Vectors lie along the columns, or where there is only one column, along the last of the reduced axes."""

    kind: Reduction
    strides: Dims
    """Of the axes that stay."""
    reduced: Axes
    epilogue: Epilogue

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        shape, width = self.epilogue.shape, 4 * cpu.lanes
        blocks = ceil_div(shape[-1], width)
        units = math.prod(shape[:-1]) * blocks
        tasks = tasks_for(math.prod(shape) * self.reduced.size, units, cpu)
        code = Code()
        source = code.tensor(self.epilogue.arity)
        for unit in code.share(tasks, units):
            row, block = divide(unit, blocks)
            start = code.at(source + offset_of(row, shape[:-1], self.strides[:-1]) + block * width * self.strides[-1])
            for lanes in code.lengths(block, width, shape[-1]):
                total = self._columns(code, start, lanes) if shape[-1] > 1 else self._single(code, start, width)
                self.epilogue.row(code, row).finish(total, block * width)
        return Routine([code.phase(tasks)])

    def _columns(self, code: Code, start: Pointer, lanes: int) -> Expr:
        combine, neutral = _REDUCTIONS[self.kind]
        total = code.variable(splat(neutral, lanes))
        for (offset,) in code.walk(self.reduced.shape, self.reduced.strides):
            code.assign(total, combine(code.let((start + offset).load(lanes, self.strides[-1])), total.load()))
        return total.load()

    def _single(self, code: Code, start: Pointer, lanes: int) -> Expr:
        combine, neutral = _REDUCTIONS[self.kind]
        (*outer, run), (*apart, stride) = self.reduced.shape, self.reduced.strides
        lanes = min(lanes, 1 << run.bit_length() - 1)
        whole, rest = code.variable(splat(neutral, lanes)), code.variable(splat(neutral, 1))
        for (offset,) in code.walk(tuple(outer), tuple(apart)):
            for total, first, count, step in (
                (whole, 0, run // lanes, lanes),
                (rest, run - run % lanes, run % lanes, 1),
            ):
                for number in code.loop(count):
                    value = code.let((start + (offset + (first + number * step) * stride)).load(step, stride))
                    code.assign(total, combine(value, total.load()))
        return combine(_across_lanes(code, whole.load(), combine), rest.load())
