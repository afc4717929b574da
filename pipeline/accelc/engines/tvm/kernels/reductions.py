"""Softmax, layer normalisation and means."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from accelc.engines.tvm.cpu import Cpu
from accelc.engines.tvm.views import Dims

from .base import Kernel, Routine, Schedule, ceil_div, round_up, tasks_for
from .code import Code, Expr, Pointer, divide, offset_of, splat
from .epilogue import Epilogue
from .functions import exp

Combine = Callable[[Expr, Expr], Expr]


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
            finish = self.epilogue.row(code, number)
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
        for vector in self.code.loop(ceil_div(self.length, self.lanes)):
            place = self.memory + vector * self.lanes
            self.code.store(place, function(place.load(self.lanes)))

    def reduce(self, combine: Combine, neutral: float, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        code, lanes = self.code, self.lanes
        running = code.variable(splat(neutral, lanes))
        for vector in code.loop(ceil_div(self.length, lanes)):
            code.assign(running, combine(term(code.let((self.memory + vector * lanes).load(lanes))), running.load()))
        total = code.let(running.load())
        while lanes := lanes // 2:
            low, high = (tirx.Shuffle([total], list(range(start, start + lanes))) for start in (0, lanes))
            total = code.let(combine(low, high))
        return total


@dataclass(frozen=True)
class Mean(Kernel):
    """Averages over axes other than the one that is contiguous, as global pooling does with channels last."""

    strides: Dims
    """Of the axes that stay."""
    reduced: Dims
    reduced_strides: Dims
    epilogue: Epilogue

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        shape, count = self.epilogue.shape, math.prod(self.reduced)
        width = 4 * cpu.lanes
        blocks = ceil_div(shape[-1], width)
        units = math.prod(shape[:-1]) * blocks
        tasks = tasks_for(math.prod(shape) * count, units, cpu)
        code = Code()
        source = code.tensor(self.epilogue.arity)
        for unit in code.share(tasks, units):
            row, block = divide(unit, blocks)
            start = code.at(source + offset_of(row, shape[:-1], self.strides[:-1]) + block * width)
            for lanes in code.lengths(block, width, shape[-1]):
                total = code.variable(splat(0.0, lanes))
                for term in code.loop(count):
                    value = (start + offset_of(term, self.reduced, self.reduced_strides)).load(lanes)
                    code.assign(total, total.load() + value)
                self.epilogue.row(code, row)(total.load() * (1 / count), block * width)
        return Routine([code.phase(tasks)])
