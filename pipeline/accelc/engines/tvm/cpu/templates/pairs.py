"""Products that take most of their terms in pairs. `frontend.pairs` has the method."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

from tvm import tirx

from accelc.runtime.kernels.recipes import Recipe

from ...ops import MatrixProduct, Pairs
from ...search import Schedule
from ...shapes import Axes, divisors
from ...sizes import SPARE_ADDERS
from ...tir import Expr, Variable, least, offset_in, offset_of, splat
from .. import Processor
from ..code import Code, Phase, Pointer, Routine, integer
from ..epilogue import EpilogueRow
from ..tiles import Split, Tile, Upcoming, best_tiles, odd_pitch
from .product import ProductTemplate
from .reductions import across_lanes

_SUMS_OF_SQUARES = 1e-30, 1e30
"""Those of the rows that can be balanced."""
_MATTERS = 2.0**-6
"""The size from which a term of a balanced row does."""
_EXCESS, _SCALE, _USES_PAIRS = range(3)
"""What follows a balanced row: the sum of its own pairs' products, what it was divided by, and one or zero."""


@dataclass(frozen=True)
class PairTile(Tile):
    """Of each three terms, two go through the adders as a pair, and the third keeps the other multiplier busy."""

    def _sum(
        self, code: Code, rows: Sequence[Pointer], depth: Axes, panel: Pointer, upcoming: Upcoming | None,
        sums: list[list[Variable]],
    ) -> None:  # fmt: skip
        for run in code.loop(depth.size // Pairs.RUN):
            for three in code.loop(len(Pairs.FIRSTS)):
                step = code.let(run * Pairs.RUN + three * 3)
                if upcoming:
                    upcoming.fetch(code, step, 4)
                self._pair(code, [row + step for row in rows], panel + step * self.width, sums)
                self._step(code, [row + (step + 2) for row in rows], panel + (step + 2) * self.width, sums)
            step = code.let(run * Pairs.RUN + (Pairs.RUN - 1))
            self._step(code, [row + step for row in rows], panel + step * self.width, sums)

    def _pair(self, code: Code, column: Sequence[Pointer], line: Pointer, sums: list[list[Variable]]) -> None:
        rights = [self._line(code, line + later * self.width) for later in (0, 1)]
        for element, totals in zip(column, sums, strict=True):
            a, b = (code.let((element + later).load(self.lanes, 0)) for later in (0, 1))
            for w, x, total in zip(*rights, totals, strict=True):
                code.assign(total, (a + x) * (b + w) + total.load())


class PairsTemplate(ProductTemplate):
    """With one column part, each task balances its own rows. With more, a phase before balances them all.

    A tile is multiplied in the ordinary way on a processor without spare adders, and if one of its rows cannot be
    balanced: one with an infinity, or with a few terms that dwarf the rest.
    """

    @property
    def _pitch(self) -> int:
        return int(odd_pitch(self.op.depth.size))

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        pairs = self.op.arithmetic
        assert isinstance(pairs, Pairs)
        matrix = weights.reshape(self.op.depth.size, self.op.columns)
        return super().pack(matrix.scaled(pairs.term_factors[:, None]).scaled(pairs.column_factors[None]), schedule)

    def reading(self, code: Code, left: Pointer, free: Pointer, schedule: Schedule) -> Routine:
        op, pitch, depth = self.op, self._pitch, schedule["depth"]
        ordinary, paired = Tile.of(schedule, self.cpu), PairTile.of(schedule, self.cpu)
        alone, walk, blocks = schedule["column_parts"] == 1, Axes((depth,), (1,)), op.depth.size // depth
        split = Split.of(schedule, *self._counts(paired), 1, self.cpu.threads, by_columns=not alone)
        share = self._share(code, schedule, split, paired)
        top = code.let(least(share.first_tile * paired.rows, op.rows.size - paired.rows))
        band = code.reserve(split.most_tiles * paired.rows * pitch) if alone else code.at(free + top * pitch)
        if alone:
            for row in code.loop(least((share.first_tile + share.tiles) * paired.rows, op.rows.size) - top):
                self._balance(code, left, code.let(top + row), code.at(band + row * pitch))
        for visit in self._visits(code, code.weights, share, split, paired, depth, blocks):
            first = code.at(band + (visit.row - top) * pitch)
            rows = [first + below * pitch for below in range(paired.rows)]
            uses_pairs = code.let(reduce(operator.mul, ((row + (op.depth.size + _USES_PAIRS)).load() for row in rows)))
            start = code.at(first + visit.block * depth)
            starts = [start + below * pitch for below in range(paired.rows)]
            for tile, is_chosen in ((paired, uses_pairs > 0.0), (ordinary, uses_pairs < 1.0)):
                for _ in code.when(is_chosen):
                    tile.multiply(code, starts, walk, visit.right, visit.upcoming, visit.sums, adds=visit.block > 0)
            for _ in code.when(code.below(blocks - 2, visit.block)):
                self._restore(code, visit.sums, first, visit.row, visit.panel, paired, uses_pairs)
        multiplying = code.phase(split.rows * split.columns)
        if alone:
            return Routine([multiplying], 4 * free.offset)
        balancing = self._balancing(in_scratch=left.buffer is code.scratch.buffer, start=free.offset)
        return Routine([balancing, multiplying], 4 * (free.offset + op.rows.size * pitch))

    def _balancing(self, in_scratch: bool, start: int) -> Phase:
        op, code = self.op, Code()
        left = code.scratch if in_scratch else code.tensor(op.epilogue.arity)
        tasks = self.tasks_for(op.rows.size * op.depth.size, op.rows.size)
        for row in code.share(tasks, op.rows.size):
            self._balance(code, left, row, code.at(code.scratch + (start + row * self._pitch)))
        return code.phase(tasks)

    def _table(self, code: Code) -> Pointer:
        return code.tensor(self.op.epilogue.arity + (self.op.prologue.arity if self.op.prologue else 1))

    def _balance(self, code: Code, left: Pointer, row: Expr, target: Pointer) -> None:
        """Scales each term as its weights were not, and then the whole row to a mean square of one."""
        op, lanes, table = self.op, Pairs.RUN, self._table(code)
        (*taps, run), tap_strides = op.depth.shape, op.depth.strides[:-1]
        if op.prologue:
            self._make_rows(code, target, 0, row, 1, 0, run)
        source = target if op.prologue else code.at(left + offset_in(op.rows, row))
        squares, products = (code.variable(splat(0.0, lanes)) for _ in range(2))
        partners = [lane + 1 if lane in Pairs.FIRSTS else lanes for lane in range(lanes)]
        for tap in code.loop(prod(taps)):
            start = code.at(source + offset_of(tap, tuple(taps), tap_strides))
            for column, _ in code.vectors(run, lanes):
                term = code.let(tap * run + column)
                terms = code.held((start + column).load(lanes) * (table + term).load(lanes))
                code.store(target + term, terms)
                code.assign(squares, terms * terms + squares.load())
                code.assign(products, terms * tirx.Shuffle([terms, splat(0.0, lanes)], partners) + products.load())
        square, product = (code.let(across_lanes(code, each.load(), operator.add)) for each in (squares, products))
        low, high = _SUMS_OF_SQUARES
        is_fit = tirx.And(tirx.And(square > low, square < high), integer(SPARE_ADDERS) > 0)
        scale = code.held(tirx.Select(is_fit, tirx.sqrt(square * (1 / op.depth.size)), splat(1.0)))
        inverse, end = code.held(1.0 / scale), target + op.depth.size
        mattering = code.variable(splat(0.0, lanes))
        for term, _ in code.vectors(op.depth.size, lanes):
            code.store(target + term, terms := code.held((target + term).load(lanes) * inverse))
            code.assign(mattering, tirx.Select(tirx.abs(terms) > _MATTERS, mattering.load() + 1.0, mattering.load()))
        # A result that could ignore all of a row's large terms would still get their rounding errors.
        most_zeros = (table + (op.depth.size + 2 * op.columns)).load()
        is_spread = across_lanes(code, mattering.load(), operator.add) > most_zeros * 2.0
        code.store(end + _EXCESS, tirx.Select(is_fit, product * inverse * inverse, splat(0.0)))
        code.store(end + _SCALE, scale)
        code.store(end + _USES_PAIRS, tirx.Select(tirx.And(is_fit, is_spread), splat(1.0), splat(0.0)))

    def _restore(
        self, code: Code, sums: Pointer, rows: Pointer, row: Expr, panel: Expr, tile: Tile, uses_pairs: Expr
    ) -> None:
        """Takes away what pairs added to the sums, undoes the balancing, and finishes the results."""
        op = self.op
        scales = code.at(self._table(code) + (op.depth.size + panel * tile.width))
        for width in code.lengths(panel, tile.width, op.columns):
            for below in code.loop(tile.rows):
                output, end = (
                    EpilogueRow.at(code, op.epilogue, row + below),
                    rows + (below * self._pitch + op.depth.size),
                )
                excess, scale = code.let((end + _EXCESS).load() * uses_pairs), code.let((end + _SCALE).load())
                for column, lanes in code.vectors(width, tile.lanes, output.together):
                    total = (sums + (below * tile.width + column)).load(lanes)
                    total -= (scales + (op.columns + column)).load(lanes) * uses_pairs + excess
                    output.finish(total * scale * (scales + column).load(lanes), panel * tile.width + column)

    def _tiles(self) -> list[Schedule]:
        """A pair holds two lines of the panel, two terms of a row, and their two sums."""
        op = self.op
        tiles = best_tiles(op.rows.size, op.columns, self.cpu, 12, spare_registers=3, threads=self.cpu.threads, lines=2)
        return sorted(tiles, key=lambda tile: tile["vectors"] != 2)

    def _around(self, shape: Schedule, by_rows: bool | None = None) -> Schedule:
        return super()._around(shape, by_rows) | {"prefetch": False}

    def _depths(self) -> list[int]:
        return [runs * Pairs.RUN for runs in divisors(self.op.depth.size // Pairs.RUN) if runs > 1]


def product_template(op: MatrixProduct, cpu: Processor) -> ProductTemplate:
    return (PairsTemplate if isinstance(op.arithmetic, Pairs) else ProductTemplate)(op, cpu)
