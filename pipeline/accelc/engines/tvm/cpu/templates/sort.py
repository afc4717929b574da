"""Sorting by a heap, which takes no memory of its own, and is never slow whatever the order of its input."""

from dataclasses import dataclass
from math import prod

from tvm import tirx

from ...ops import Sort
from ...search import Schedule
from ...tir import Expr, divide, least
from ..code import Code, CpuTemplate, Pointer, Routine, choose, integer


class SortTemplate(CpuTemplate[Sort]):
    def routine(self, schedule: Schedule) -> Routine:
        (outer, length, inner), count, code = self.op.shape, self.op.count, Code()
        tasks = self.tasks_for(prod(self.op.shape) * count.bit_length(), outer * inner)
        values, indices, source = map(code.tensor, range(3), (self.op.dtype, "int64", self.op.dtype))
        for number in code.share(tasks, outer * inner):
            line, column = divide(number, inner)
            start = code.let(line * (count * inner) + column)
            heap = _Heap(code, self.op, code.at(source + (line * (length * inner) + column)), indices + start)
            for place in code.loop(count):
                heap.put(place, place)
            for step in code.loop(count // 2):
                heap.sink(heap.entry(count // 2 - 1 - step), count // 2 - 1 - step, count)
            for index in code.loop(length - count, count):
                for _ in code.when(heap.precedes(index, heap.entry(0))):
                    heap.sink(index, 0, count)
            for step in code.loop(count - 1):
                moved = heap.entry(count - 1 - step)
                heap.put(count - 1 - step, heap.entry(0))
                heap.sink(moved, 0, count - 1 - step)
            for place in code.loop(count):
                code.store(values + (start + place * inner), heap.value(heap.entry(place)))
        return Routine([code.phase(tasks)])


@dataclass(frozen=True)
class _Heap:
    """Of indices into one line of the source, with the one that comes last at its top."""

    code: Code
    op: Sort
    source: Pointer
    entries: Pointer

    def entry(self, place: Expr) -> Expr:
        return self.code.let((self.entries + place * self.op.shape[2]).load())

    def put(self, place: Expr, index: Expr) -> None:
        self.code.store(self.entries + place * self.op.shape[2], integer(index))

    def value(self, index: Expr) -> Expr:
        return self.code.let((self.source + index * self.op.shape[2]).load())

    def precedes(self, index: Expr, other: Expr) -> Expr:
        high, low = map(self.value, (index, other) if self.op.descending else (other, index))
        return tirx.Or(self._exceeds(high, low), tirx.And(tirx.Not(self._exceeds(low, high)), other > index))

    def sink(self, index: Expr, start: Expr, size: Expr) -> None:
        """Puts an index at `start`, or as far below it as it belongs."""
        code, hole = self.code, self.code.variable(integer(start))
        for _ in code.loop(self.op.count.bit_length() - 1):
            left = code.let(hole.load() * 2 + 1)
            for _ in code.when(left < size):
                right = code.let(least(left + 1, size - 1))
                child = code.held(choose(self.precedes(self.entry(left), self.entry(right)), right, left))
                for _ in code.when(self.precedes(index, later := self.entry(child))):
                    self.put(hole.load(), later)
                    code.assign(hole, child)
        self.put(hole.load(), index)

    def _exceeds(self, first: Expr, second: Expr) -> Expr:
        if not self.op.dtype.startswith("float"):
            return first > second
        return tirx.Or(first > second, tirx.And(tirx.isnan(first), tirx.Not(tirx.isnan(second))))
