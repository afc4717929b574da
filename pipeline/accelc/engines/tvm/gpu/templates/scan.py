"""Running sums. A thread walks one short run, from the sum of the runs before it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from ...ops import ACCESS_EFFORT, Scan
from ...search import Schedule
from ...shapes import ceil_div
from ...sizes import is_open
from ...tir import Expr, least
from ..code import Code, GpuTemplate, Phase, integer
from ..routines import Tensor
from ..translation import cast
from .elementwise import kernel_over, points

_RUN = 64


class ScanTemplate(GpuTemplate[Scan]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        target, source = tensors
        return list(self._scan(self.op, target, source))

    def _scan(self, op: Scan, target: Tensor, source: Tensor, level: int = 0) -> Iterator[Phase]:
        outer, length, inner = op.shape
        each = length if is_open(length) else _RUN  # an open length would need an open number of kernels
        grid = (outer, 1 if is_open(length) else ceil_div(length, each), inner)
        sums, starts = (Tensor.unrounded(2 * level + number, prod(grid), source.dtype) for number in range(2))
        effort, zero = 2 * ACCESS_EFFORT * prod(op.shape), cast(integer(0), source.dtype)

        def walk(code: Code, line: Expr, run: Expr, column: Expr) -> Iterator[Expr]:
            for step in code.loop(code.let(least(length - run * each, each))):
                place = run * each + step
                yield code.let((line * length + (length - 1 - place if op.reverse else place)) * inner + column)

        if grid[1] > 1:
            code = kernel_over(self.gpu, grid)
            for line, run, column in points(code, grid):
                total = code.variable(zero)
                for at in walk(code, line, run, column):
                    code.assign(total, total.load() + code.load(source, at)[0])
                code.store(sums, (line * grid[1] + run) * inner + column, [total.load()])
            yield code.phase(effort)
            yield from self._scan(replace(op, shape=grid, exclusive=True, reverse=False), starts, sums, level + 1)
        code = kernel_over(self.gpu, grid)
        for line, run, column in points(code, grid):
            total = code.variable(
                code.load(starts, (line * grid[1] + run) * inner + column)[0] if grid[1] > 1 else zero
            )
            for at in walk(code, line, run, column):
                before = code.let(total.load())
                code.assign(total, cast(before + code.load(source, at)[0], source.dtype))
                code.store(target, at, [before if op.exclusive else total.load()])
        yield code.phase(effort)
