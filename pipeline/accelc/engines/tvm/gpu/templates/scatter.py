"""Scattering, turned round: the updates are sorted by their places, and each element of the result looks its own up.

No two threads write one element, and updates to one place are combined in the same order in every run.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isqrt, prod

from tvm import tirx

from ...ops import ACCESS_EFFORT, Scatter
from ...search import Schedule
from ...shapes import Dims, ceil_div, dense_strides
from ...tir import Expr, divide, least, offset_of
from ..code import Code, GpuTemplate, Phase, as_number, choose, integer, power_of_two
from ..routines import Tensor
from ..translation import cast
from .elementwise import kernel_over, lanes_for, points

_FIRST_WAYS, _WAYS = 64, 16
"""The sorted runs that one kernel merges. The first kernel's are single updates."""
_SHORTEST_CHUNK = 128
_RESULT, _SOURCE, _INDICES, _UPDATES = range(4)


@dataclass(frozen=True)
class _Order:
    """For each line, the updates' places and their numbers, in sorted runs."""

    places: Tensor
    numbers: Tensor


class ScatterTemplate(GpuTemplate[Scatter]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        op, lines = self.op, prod(self.op.shape[:-2])
        scratch = [Tensor.scratch(number, lines * op.count, "int32") for number in range(4)]
        order, spare = _Order(*scratch[:2]), _Order(*scratch[2:])
        phases, run = [self._merge(tensors, None, order, 1, min(op.count, _FIRST_WAYS))], _FIRST_WAYS
        while run < op.count:
            ways = min(_WAYS, ceil_div(op.count, run))
            phases.append(self._merge(tensors, order, spare, run, ways))
            order, spare, run = spare, order, run * ways
        chunks = None
        if op.reduction != "none" and op.count > 2 * self._chunk:
            size = lines * (op.count // self._chunk) * op.shape[-1]
            chunks = Tensor.unrounded(len(scratch), size, tensors[_UPDATES].dtype)
            phases.append(self._combine_chunks(tensors, order, chunks))
        return [*phases, self._apply(tensors, order, chunks)]

    @property
    def _chunk(self) -> int:
        """So many sorted updates are combined ahead, or one place that has them all would make a long loop."""
        return max(_SHORTEST_CHUNK, power_of_two(isqrt(self.op.count)))

    @property
    def _lanes(self) -> int:
        return lanes_for(self.op.shape[-1])

    def _at(self, tensor: int, line: Expr, row: Expr, column: Expr) -> Expr:
        *between_lines, down, across = self.op.strides[tensor]
        return offset_of(line, self.op.shape[:-2], tuple(between_lines)) + row * down + column * across

    def _load(self, code: Code, tensors: Sequence[Tensor], tensor: int, *place: Expr) -> list[Expr]:
        return code.load(tensors[tensor], code.let(self._at(tensor, *place)), self._lanes, self.op.strides[tensor])

    def _entry(self, code: Code, table: Tensor, line: Expr, position: Expr) -> Expr:
        return code.load(table, line * self.op.count + position)[0]

    def _merge(self, tensors: Sequence[Tensor], old: _Order | None, new: _Order, run: int, ways: int) -> Phase:
        """Each update counts those that come before it in the other runs. Equal places keep their order."""
        op, grid = self.op, (prod(self.op.shape[:-2]), self.op.count)
        code = kernel_over(self.gpu, grid)

        def place_of(line: Expr, position: Expr) -> Expr:
            if old:
                return self._entry(code, old.places, line, position)
            parts = enumerate(dense_strides(op.sizes))
            return sum(code.load(tensors[_INDICES], self._at(_INDICES, line, position, n))[0] * by for n, by in parts)

        for line, position in points(code, grid):
            place, first = code.let(place_of(line, position)), code.let(position - divide(position, run * ways)[1])
            rank = code.variable(integer(first))
            for way in code.loop(ways):
                start = integer(code.let(first + way * run))
                bound, end = code.let(place + as_number(start < position)), code.let(least(start + run, op.count))
                found = _first_from(code, partial(place_of, line), bound, start, end, run)
                is_own = tirx.And(start <= position, end > integer(position))
                code.assign(rank, rank.load() + choose(is_own, position, found) - start)
            number = self._entry(code, old.numbers, line, position) if old else position
            for table, value in ((new.places, place), (new.numbers, number)):
                code.store(table, line * op.count + rank.load(), [value])
        return code.phase(ACCESS_EFFORT * prod(grid) * ways * run.bit_length() * len(op.sizes))

    def _combine_chunks(self, tensors: Sequence[Tensor], order: _Order, chunks: Tensor) -> Phase:
        *lines, _, columns = self.op.shape
        grid = (prod(lines), self.op.count // self._chunk, columns // self._lanes)
        code = kernel_over(self.gpu, grid)
        for line, chunk, across in points(code, grid):
            update = partial(self._update, code, tensors, order, line, across * self._lanes)
            totals = _Totals(code, self.op.reduction, chunks.dtype, update(chunk * self._chunk))
            for position in code.loop(self._chunk - 1, chunk * self._chunk + 1):
                totals.take(update(position))
            code.store(chunks, (line * grid[1] + chunk) * columns + across * self._lanes, totals.values())
        return code.phase(ACCESS_EFFORT * prod(lines) * self.op.count * columns)

    def _update(
        self, code: Code, tensors: Sequence[Tensor], order: _Order, line: Expr, column: Expr, position: Expr
    ) -> list[Expr]:
        return self._load(code, tensors, _UPDATES, line, self._entry(code, order.numbers, line, position), column)

    def _apply(self, tensors: Sequence[Tensor], order: _Order, chunks: Tensor | None) -> Phase:
        op, size, columns = self.op, self._chunk, self.op.shape[-1]
        shape = (*op.shape[:-1], columns // self._lanes)
        axes = sorted(range(len(shape)), key=lambda axis: -op.strides[_RESULT][axis])
        code = kernel_over(self.gpu, shape)
        for line, place, across in _lines(code, shape, axes):
            column, place_of = across * self._lanes, partial(self._entry, code, order.places, line)
            start, end = (_first_from(code, place_of, place + n, 0, op.count, op.count) for n in range(2))
            update = partial(self._update, code, tensors, order, line, column)
            given = self._load(code, tensors, _SOURCE, line, place, column)
            totals = _Totals(code, op.reduction, tensors[_SOURCE].dtype, given)
            if chunks:
                first = code.let(divide(start + size - 1, size)[0])
                whole = code.let(tirx.max(divide(end, size)[0] - first, 0))
                for chunk in code.loop(whole, line * (op.count // size) + first):
                    totals.take(code.load(chunks, chunk * columns + column, self._lanes))
                for position in code.loop(code.let(end - start - whole * size), start):
                    totals.take(update(choose(position < first * size, position, position + whole * size)))
            else:
                start = code.let(tirx.max(start, end - 1)) if op.reduction == "none" else start
                for position in code.loop(code.let(end - start), start):
                    totals.take(update(position))
            code.store(tensors[_RESULT], self._at(_RESULT, line, place, column), totals.values(), op.strides[_RESULT])
        searches, updates = prod(shape) * op.count.bit_length(), prod(shape[:-2]) * op.count * columns
        return code.phase(2 * ACCESS_EFFORT * (prod(op.shape) + searches + updates))


class _Totals:
    """Neighbours in a row of the result."""

    def __init__(self, code: Code, reduction: str, dtype: str, first: Sequence[Expr]) -> None:
        is_float = dtype.startswith("float")
        ways = {"none": lambda _, new: new, "add": operator.add, "mul": operator.mul}
        ways |= {"max": code.larger, "min": code.smaller} if is_float else {"max": tirx.max, "min": tirx.min}
        self._code, self._combine, self._dtype = code, ways[reduction], dtype
        self._totals = [code.variable(as_number(value)) for value in first]

    def take(self, terms: Sequence[Expr]) -> None:
        for total, term in zip(self._totals, terms, strict=True):
            self._code.assign(total, as_number(cast(self._combine(total.load(), as_number(term)), self._dtype)))

    def values(self) -> list[Expr]:
        return [total.load() for total in self._totals]


def _lines(code: Code, shape: Dims, axes: Sequence[int]) -> Iterator[tuple[Expr, Expr, Expr]]:
    """A thread's line, row and column. Threads follow the order of `axes`."""
    for point in points(code, tuple(shape[axis] for axis in axes)):
        *line, row, column = (point[axes.index(axis)] for axis in range(len(shape)))
        yield code.let(sum(map(operator.mul, line, dense_strides(shape[:-2])))), row, column


def _first_from(code: Code, key: Callable[[Expr], Expr], bound: Expr, start: Expr, end: Expr, longest: int) -> Expr:
    """Where the sorted keys of a range reach a bound, by halving."""
    found = code.variable(integer(start))
    for step in code.loop(longest.bit_length()):
        ahead = code.let(found.load() + (integer(1 << longest.bit_length() - 1) >> step))
        for _ in code.when(ahead <= end):
            code.assign(found, choose(key(ahead - 1) < bound, ahead, found.load()))
    return found.load()
