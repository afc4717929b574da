"""Products of a row or two, as when a language model makes one token. They wait for memory, and tiles would starve it.

Four threads take sixteen columns between them, and a team of such fours shares the sum.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...ops import ACCESS_EFFORT, COLUMN_GROUP
from ...shapes import Axes, ceil_div
from ...sizes import Dim, is_open, smaller
from ...tir import Expr, divide, offset_in, splat
from .. import VECTOR, Gpu
from ..code import Code, Phase, power_of_two
from ..epilogue import Output

_FEW_ROWS = 2
_LARGEST_TEAM = 32
_QUADS = COLUMN_GROUP // VECTOR

Share = Callable[[Code, Expr, Expr, Expr], Sequence[Expr]]
"""From where a row of the left factor starts, the first of four columns, and a unit of the sum, to what that adds."""
_Way = Callable[[], list[Phase]]


def by_rows(few: _Way, many: _Way, rows: Dim, most: int = _FEW_ROWS) -> list[Phase]:
    """The kernels for so many rows. If that is open, each call skips those that are for another number."""
    are_many = has_many(rows, most)
    if not is_open(are_many):
        return many() if are_many else few()
    counted = [*((phase, 1 - are_many) for phase in few()), *((phase, are_many) for phase in many())]
    return [replace(phase, groups=phase.groups * runs) for phase, runs in counted]


def has_many(rows: Dim, most: int = _FEW_ROWS) -> Dim:
    """One or zero."""
    return smaller(1, rows // (most + 1))


def row_by_row(gpu: Gpu, rows: Axes, columns: int, units: int, share: Share, output: Output) -> list[Phase]:
    team, groups = min(_LARGEST_TEAM, gpu.threads // _QUADS, power_of_two(units)), ceil_div(columns, COLUMN_GROUP)
    code = Code(gpu, rows.size * groups, team * _QUADS)
    (row, group), (member, quad) = (
        map(code.let, pair) for pair in (divide(code.group, groups), divide(code.thread, _QUADS))
    )
    start, column = code.let(offset_in(rows, row)), code.let(group * COLUMN_GROUP + quad * VECTOR)
    totals = [code.variable(splat(0.0)) for _ in range(VECTOR)]
    for _ in code.when(columns % COLUMN_GROUP == 0 or column < columns):
        for turn in code.loop(ceil_div(units, team)):
            unit = code.let(turn * team + member)
            for _ in code.when(units % team == 0 or code.below(unit, units)):
                for total, term in zip(totals, share(code, start, column, unit), strict=True):
                    code.assign(total, term + total.load())
    results = code.across([total.load() for total in totals], operator.add, team, _QUADS)
    for _ in code.when(code.below(member, 1)):
        output.row(code, row).finish(results, column, COLUMN_GROUP)
    return [code.phase(ACCESS_EFFORT * rows.size * columns * units)]
