"""Softmax, layer normalisation and reductions."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ...functions import Combine
from ...ops import Normalize, Reduce, RootMeanSquare, Softmax
from ...search import Schedule
from ...shapes import ceil_div, round_up
from ...sizes import Dim, is_open, usual
from ...tir import Expr, divide, lanes_of, offset_of, splat
from ..code import Code, CpuTemplate, Pointer, Routine
from ..epilogue import TOGETHER, EpilogueRow


class RowTemplate(CpuTemplate[Softmax | Normalize]):
    """Works along the last axis, on a copy of the row that is filled up to whole vectors."""

    def routine(self, schedule: Schedule) -> Routine:
        shape = self.op.epilogue.shape
        rows = math.prod(shape[:-1])
        tasks = self.tasks_for(math.prod(shape), rows)
        code = Code()
        source = code.tensor(self.op.epilogue.arity)
        row = RowCopy(code, code.reserve(shape[-1] + self.cpu.lanes), shape[-1], self.cpu.lanes)
        for number in code.share(tasks, rows):
            start = code.at(source + offset_of(number, shape[:-1], self.op.strides[:-1]))
            if isinstance(self.op, Softmax):
                row.fill(start, self.op.strides[-1], -math.inf)
                scale = row.exponentiate()
            else:
                row.fill(start, self.op.strides[-1], 0.0)
                scale = row.normalise(self.op.epsilon, centres=not isinstance(self.op, RootMeanSquare))
            output = EpilogueRow.at(code, self.op.epilogue, number)
            for column, lanes in code.vectors(row.length, self.cpu.lanes):
                output.finish((row.memory + column).load(lanes) * scale, column)
        return Routine([code.phase(tasks)])


@dataclass(frozen=True)
class RowCopy:
    code: Code
    memory: Pointer
    length: Dim
    lanes: int

    def exponentiate(self) -> Expr:
        """Turns it into a softmax, but for a factor, which it gives."""
        largest = self._reduce(tirx.max, -math.inf)
        self._update(round_up(self.length, self.lanes), lambda x: self.code.exp(x - largest), TOGETHER)
        return self.code.let(1.0 / self._reduce(operator.add, 0.0))

    def normalise(self, epsilon: float, centres: bool) -> Expr:
        """The same, for a normalisation."""
        if centres:
            mean = self.code.let(self._reduce(operator.add, 0.0) / self.code.floating(self.length))
            self._update(self.length, lambda x: x - mean)
        variance = self._reduce(operator.add, 0.0, lambda x: x * x) / self.code.floating(self.length)
        return self.code.let(1.0 / tirx.sqrt(variance + epsilon))

    def pad(self, filler: float) -> None:
        """Before it is filled."""
        if rest := self.length % self.lanes:
            self.code.store(self.memory + (self.length - rest), splat(filler, self.lanes))

    def fill(self, source: Pointer, stride: Dim, filler: float) -> None:
        self.pad(filler)
        for column, lanes in self.code.vectors(self.length, self.lanes):
            self.code.store(self.memory + column, (source + column * stride).load(lanes, stride))

    def _update(self, count: Dim, function: Callable[[Expr], Expr], together: int = 1) -> None:
        for column, lanes in self.code.vectors(count, self.lanes, together):
            self.code.store(self.memory + column, function((self.memory + column).load(lanes)))

    def _reduce(self, combine: Combine, neutral: float, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        """With several running totals, so that each step need not wait for the one before."""
        code, lanes, count = self.code, self.lanes, ceil_div(self.length, self.lanes)
        totals = [code.variable(splat(neutral, lanes)) for _ in range(min(usual(count), TOGETHER))]
        for first, vectors in code.vectors(count, len(totals)):
            for later, total in enumerate(totals[:vectors]):
                value = code.let((self.memory + (first + later) * lanes).load(lanes))
                code.assign(total, combine(term(value), total.load()))
        return across_lanes(code, functools.reduce(combine, (total.load() for total in totals)), combine)


def across_lanes(code: Code, vector: Expr, combine: Combine) -> Expr:
    total, lanes = code.held(vector), lanes_of(vector)
    while lanes := lanes // 2:
        low, high = (tirx.Shuffle([total], list(range(start, start + lanes))) for start in (0, lanes))
        total = code.held(combine(low, high))
    return total


class ReduceTemplate(CpuTemplate[Reduce]):
    """Vectors lie along the columns, or where there is only one column, along the last of the reduced axes."""

    def routine(self, schedule: Schedule) -> Routine:
        shape, width = self.op.epilogue.shape, 4 * self.cpu.lanes
        blocks = ceil_div(shape[-1], width)
        units = math.prod(shape[:-1]) * blocks
        tasks = self.tasks_for(math.prod(shape) * self.op.reduced.size, units)
        code = Code()
        source = code.tensor(self.op.epilogue.arity)
        for unit in code.share(tasks, units):
            row, block = divide(unit, blocks)
            start = code.at(
                source + offset_of(row, shape[:-1], self.op.strides[:-1]) + block * width * self.op.strides[-1]
            )
            for length in code.lengths(block, width, shape[-1]):
                for column, lanes in code.vectors(length, self.cpu.lanes if is_open(length) else length):
                    first = start + column * self.op.strides[-1]
                    total = self._columns(code, first, lanes) if shape[-1] != 1 else self._single(code, start, width)
                    EpilogueRow.at(code, self.op.epilogue, row).finish(total, block * width + column)
        return Routine([code.phase(tasks)])

    def _columns(self, code: Code, start: Pointer, lanes: int) -> Expr:
        combine, neutral = code.reduction(self.op.kind)
        total = code.variable(splat(neutral, lanes))
        for (offset,) in code.walk(self.op.reduced.shape, self.op.reduced.strides):
            code.assign(total, combine(code.let((start + offset).load(lanes, self.op.strides[-1])), total.load()))
        return total.load()

    def _single(self, code: Code, start: Pointer, lanes: int) -> Expr:
        combine, neutral = code.reduction(self.op.kind)
        (*outer, run), (*apart, stride) = self.op.reduced.shape, self.op.reduced.strides
        lanes = min(lanes, 1 << usual(run).bit_length() - 1)
        whole, rest = code.variable(splat(neutral, lanes)), code.variable(splat(neutral, 1))
        for (offset,) in code.walk(tuple(outer), tuple(apart)):
            for total, first, count, step in (
                (whole, 0, run // lanes, lanes),
                (rest, run - run % lanes, run % lanes, 1),
            ):
                for number in code.loop(count):
                    value = code.let((start + (offset + (first + number * step) * stride)).load(step, stride))
                    code.assign(total, combine(value, total.load()))
        return combine(across_lanes(code, whole.load(), combine), rest.load())
