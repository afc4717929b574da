"""Softmax, layer normalisation and reductions. A team of threads shares each walk, and then combines what it found."""

import operator
from collections.abc import Callable, Iterator, Sequence
from math import inf, prod

from tvm import tirx

from ...functions import Combine
from ...ops import ACCESS_EFFORT, Normalize, Reduce, RootMeanSquare, Softmax
from ...search import Schedule
from ...shapes import ceil_div
from ...sizes import Dim, is_open, usual
from ...tir import Expr, all_of, divide, least, offset_of, splat
from .. import Gpu
from ..code import Code, GpuTemplate, Phase, power_of_two
from ..epilogue import Output
from ..routines import Tensor
from .elementwise import lanes_for

_THREADS = 256
_THREADS_FOR_A_UNIT = 1024
"""So many keep one busy while most of them wait for memory."""
_MOST_HELD = 8
"""The loads whose values a thread keeps in registers. It reads a longer share of a row again for each pass."""
_TERMS_FOR_A_THREAD = 4


def _team(gpu: Gpu, walks: Dim, length: Dim, fewest: int) -> int:
    """Enough threads for each walk to fill the device, if it is long enough for them."""
    wanted = power_of_two(max(fewest, gpu.units * _THREADS_FOR_A_UNIT / usual(walks)))
    return min(wanted, _THREADS, gpu.threads, power_of_two(usual(length)))


class RowTemplate(GpuTemplate[Softmax | Normalize]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        op, shape = self.op, self.op.epilogue.shape
        rows, lanes = prod(shape[:-1]), lanes_for(shape[-1])
        team = _team(self.gpu, rows, shape[-1] // lanes, max(8, usual(shape[-1]) // (lanes * _MOST_HELD)))
        threads = max(team, 2 * self.gpu.wave)
        code = Code(self.gpu, ceil_div(rows * team, threads), threads)
        number = code.let(code.group * (threads // team) + divide(code.thread, team)[0])
        start = code.let(offset_of(code.let(least(number, rows - 1)), shape[:-1], op.strides[:-1]))

        def load(column: Expr) -> list[Expr]:
            return code.load(tensors[op.epilogue.arity], start + column * op.strides[-1], lanes, op.strides)

        row = _Row(code, load, shape[-1], lanes, team)
        centres = not isinstance(op, RootMeanSquare)
        function = row.softmax() if isinstance(op, Softmax) else row.normalised(op.epsilon, centres)
        for _ in code.when(rows * team % threads == 0 or code.below(number, rows)):
            output = Output(op.epilogue, tensors).row(code, number)
            for column, values in row.parts():
                output.finish(list(map(function, values)), column)
        return [code.phase(3 * ACCESS_EFFORT * prod(shape))]


class _Row:
    """One thread's share of a row."""

    def __init__(self, code: Code, load: Callable[[Expr], list[Expr]], length: Dim, lanes: int, team: int) -> None:
        self._code, self._load, self._length, self._team = code, load, length, team
        self._first, self._step = code.let(divide(code.thread, team)[1] * lanes), team * lanes
        starts = range(0, 0 if is_open(length) else length, self._step)
        is_held = len(starts) <= _MOST_HELD
        self._held = {start: load(code.let(least(self._first + start, length - lanes))) for start in starts if is_held}

    def parts(self) -> Iterator[tuple[Expr, list[Expr]]]:
        code = self._code
        for start in self._held or (step * self._step for step in code.loop(ceil_div(self._length, self._step))):
            column = code.let(self._first + start)
            is_whole = self._length % self._step == 0 or (bool(self._held) and start + self._step <= self._length)
            for _ in code.when(is_whole or code.below(column, self._length)):
                yield column, self._held[start] if self._held else self._load(column)

    def softmax(self) -> Callable[[Expr], Expr]:
        code, largest = self._code, self._reduce(tirx.max, -inf, lambda x: x)
        scale = code.let(1.0 / self._reduce(operator.add, 0.0, lambda x: code.exp(x - largest)))
        return lambda x: code.exp(x - largest) * scale

    def normalised(self, epsilon: float, centres: bool) -> Callable[[Expr], Expr]:
        length = self._code.floating(self._length)
        mean = self._code.let(self._reduce(operator.add, 0.0, lambda x: x) / length) if centres else 0.0
        variance = self._reduce(operator.add, 0.0, lambda x: (x - mean) * (x - mean)) / length
        scale = self._code.let(1.0 / tirx.sqrt(variance + epsilon))
        return lambda x: (x - mean) * scale

    def _reduce(self, combine: Combine, neutral: float, term: Callable[[Expr], Expr]) -> Expr:
        total = self._code.variable(splat(neutral))
        for _, values in self.parts():
            for value in values:
                self._code.assign(total, combine(term(value), total.load()))
        return self._code.across([total.load()], combine, self._team)[0]


class ReduceTemplate(GpuTemplate[Reduce]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        """Neighbouring threads read neighbours in memory, whether those are terms of one result or of several."""
        op, shape, terms = self.op, self.op.epilogue.shape, self.op.reduced.size
        lanes = lanes_for(shape[-1])
        walks = prod(shape) // lanes
        by_terms = shape[-1] == 1 or abs(usual(op.reduced.strides[-1])) < abs(usual(op.strides[-1]))
        team = _team(self.gpu, walks, ceil_div(terms, _TERMS_FOR_A_THREAD), 8 if by_terms else 1)
        team = team if by_terms else min(team, min(_THREADS, self.gpu.threads) // min(4, power_of_two(usual(walks))))
        teams = max(min(_THREADS, self.gpu.threads, 8 * team) // team, 2 * self.gpu.wave // team)
        code = Code(self.gpu, ceil_div(walks, teams), teams * team)
        walk, member = divide(code.thread, team) if by_terms else divide(code.thread, teams)[::-1]
        walk, member = code.let(code.group * teams + walk), code.let(member)
        row, across = map(code.let, divide(code.let(least(walk, walks - 1)), shape[-1] // lanes))
        start = code.let(offset_of(row, shape[:-1], op.strides[:-1]) + across * (lanes * op.strides[-1]))
        combine, neutral = code.reduction(op.kind)
        totals = [code.variable(splat(neutral)) for _ in range(lanes)]
        for step in code.loop(ceil_div(terms, team)):
            term = code.let(step * team + member)
            for _ in code.when(terms % team == 0 or code.below(term, terms)):
                at = code.let(start + offset_of(term, op.reduced.shape, op.reduced.strides))
                values = code.load(tensors[op.epilogue.arity], at, lanes, op.reduced.strides + op.strides)
                for total, value in zip(totals, values, strict=True):
                    code.assign(total, combine(value, total.load()))
        results = code.across([total.load() for total in totals], combine, team, 1 if by_terms else teams)
        for _ in code.when(all_of(member < 1, code.below(walk, walks))):
            Output(op.epilogue, tensors).row(code, row).finish(results, across * lanes)
        return [code.phase(ACCESS_EFFORT * prod(shape) * (terms + 1))]
