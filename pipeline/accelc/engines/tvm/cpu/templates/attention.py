"""Attention, a few queries at a time, so that their scores never leave the core's cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from tvm import tirx

from ...ops import Attention
from ...search import Schedule
from ...shapes import Axes, ceil_div, round_up
from ...sizes import THREADS, larger, smaller
from ...tir import Expr, divide, least, offset_in, splat
from .. import LINE
from ..code import Code, CpuTemplate, Pointer, Routine
from ..epilogue import EpilogueRow
from ..tiles import Tile
from .reductions import RowCopy

_ROWS = 6


class AttentionTemplate(CpuTemplate[Attention]):
    """The schedule's `tiles` is how many tiles of queries meet a panel of keys while that is in the first cache."""

    def default(self) -> Schedule:
        return {"tiles": 2}

    def plain(self) -> Schedule:
        return {"tiles": 1}

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        return ({"tiles": tiles} for tiles in (4, 1, 2))

    def routine(self, schedule: Schedule) -> Routine:
        """A task takes some of one head's queries, and packs that head's keys and values for itself."""
        op, code, height = self.op, Code(), _ROWS * schedule["tiles"]
        scoring = Tile(_ROWS, (self.cpu.instructions.registers - 2) // (_ROWS + 1), self.cpu.lanes)
        weighing = replace(scoring, vectors=min(scoring.vectors, ceil_div(op.columns, scoring.lanes)))
        first = op.epilogue.arity + sum(each.arity - 1 for each in op.scoring)
        blocks = ceil_div(op.rows.size, height)
        parts = larger(1, smaller(op.rows.size // 48, ceil_div(3 * THREADS, op.batch.size)))
        head, part = map(code.let, divide(code.task, parts))
        queries = code.at(code.tensor(first) + offset_in(op.batch, head))
        keys = self._packed_keys(code, code.at(code.tensor(first + 1) + offset_in(op.keys.batch, head)), scoring)
        values = self._packed_values(code, code.at(code.tensor(first + 2) + offset_in(op.values.batch, head)), weighing)
        panels, pitch = ceil_div(op.length, scoring.width), round_up(op.length, 2 * LINE) + LINE
        scores, weights = code.reserve(panels * height * scoring.width), code.reserve(height * pitch)
        scales, sums = code.reserve(height), code.reserve(_ROWS * weighing.width)
        for block in code.loop(*code.part(part, parts, blocks)):
            top = code.let(block * height)
            rows = code.let(least(op.rows.size - top, height))
            tiles = code.let(divide(rows + (_ROWS - 1), _ROWS)[0])
            for panel in code.loop(panels):
                for tile in code.loop(tiles):
                    own = (least(top + tile * _ROWS + below, op.rows.size - 1) for below in range(_ROWS))
                    starts = [code.at(queries + offset_in(op.rows, code.let(row))) for row in own]
                    target = scores + (panel * height + tile * _ROWS) * scoring.width
                    scoring.multiply(
                        code, starts, op.depth, keys + panel * (op.depth.size * scoring.width), None, target
                    )
            for below in code.loop(rows):
                row = RowCopy(code, code.at(weights + below * pitch), op.length, scoring.lanes)
                self._score(row, scores + below * scoring.width, head * op.rows.size + top + below, scoring, height)
                code.store(scales + below, self._soften(row))
            for panel in code.loop(ceil_div(op.columns, weighing.width)):
                for tile in code.loop(tiles):
                    starts = [
                        code.at(weights + least(tile * _ROWS + below, rows - 1) * pitch) for below in range(_ROWS)
                    ]
                    right = values + panel * (op.length * weighing.width)
                    weighing.multiply(code, starts, Axes((op.length,), (1,)), right, None, sums)
                    for below in code.loop(code.let(least(rows - tile * _ROWS, _ROWS))):
                        output = EpilogueRow.at(code, op.epilogue, head * op.rows.size + top + tile * _ROWS + below)
                        scale = code.let((scales + (tile * _ROWS + below)).load())
                        for width in code.lengths(panel, weighing.width, op.columns):
                            for column, lanes in code.vectors(width, weighing.lanes):
                                total = (sums + (below * weighing.width + column)).load(lanes)
                                output.finish(total * scale, panel * weighing.width + column)
        return Routine([code.phase(op.batch.size * parts)])

    def _packed_keys(self, code: Code, source: Pointer, tile: Tile) -> Pointer:
        """With the axes (panel, depth, key). The last key fills the last panel up."""
        op, depth, lanes = self.op, self.op.depth.size, tile.lanes
        packed = code.reserve(round_up(op.length, tile.width) * depth)
        for vector in code.loop(ceil_div(op.length, tile.width) * tile.vectors):
            panel, place = divide(vector, tile.vectors)
            target = code.at(packed + (panel * (depth * tile.width) + place * lanes))
            if op.keys.depth.strides == (1,) and depth % lanes == 0:
                for step in code.loop(depth // lanes):
                    keys = (least(vector * lanes + lane, op.length - 1) for lane in range(lanes))
                    square = [code.let((source + (key * op.keys.across + step * lanes)).load(lanes)) for key in keys]
                    for term, line in enumerate(_transposed(code, square)):
                        code.store(target + (step * lanes + term) * tile.width, line)
                continue
            for term in code.loop(depth):
                for lane in code.loop(lanes):
                    key = least(vector * lanes + lane, op.length - 1)
                    value = (source + (key * op.keys.across + offset_in(op.keys.depth, term))).load()
                    code.store(target + (term * tile.width + lane), value)
        return packed

    def _packed_values(self, code: Code, source: Pointer, tile: Tile) -> Pointer:
        """With the axes (panel, key, column)."""
        op, across = self.op, self.op.values.across
        packed = code.reserve(round_up(op.columns, tile.width) * op.length)
        for panel in code.loop(ceil_div(op.columns, tile.width)):
            for key in code.loop(op.length):
                start = code.at(source + (offset_in(op.values.depth, key) + panel * tile.width * across))
                target = code.at(packed + (panel * op.length + key) * tile.width)
                for width in code.lengths(panel, tile.width, op.columns):
                    if width < tile.width:
                        code.store(target, splat(0.0, tile.width))
                    for column, lanes in code.vectors(width, tile.lanes):
                        code.store(target + column, (start + column * across).load(lanes, across))
        return packed

    def _score(self, row: RowCopy, products: Pointer, number: Expr, tile: Tile, height: int) -> None:
        """Fills a row with its products, once they have been through the scale and the mask."""
        op, code = self.op, row.code
        firsts = accumulate((each.arity - 1 for each in op.scoring), initial=op.epilogue.arity - 1)
        steps = [EpilogueRow.at(code, each, number, first) for each, first in zip(op.scoring, firsts, strict=False)]
        row.pad(-float("inf"))
        for panel in code.loop(ceil_div(op.length, tile.width)):
            start = code.at(products + panel * (height * tile.width))
            for width in code.lengths(panel, tile.width, op.length):
                for column, lanes in code.vectors(width, tile.lanes):
                    score = (start + column).load(lanes)
                    for step in steps:
                        score = step.applied(score, panel * tile.width + column)[0]
                    code.store(row.memory + (panel * tile.width + column), score)

    def _soften(self, row: RowCopy) -> Expr:
        code, scale = row.code, row.exponentiate()
        if not self.op.zeroes_nan:
            return scale
        for _ in code.when(tirx.isnan(scale)):
            for vector in code.loop(ceil_div(row.length, row.lanes)):
                code.store(row.memory + vector * row.lanes, splat(0.0, row.lanes))
        return tirx.Select(tirx.isnan(scale), splat(1.0), scale)


def _transposed(code: Code, square: Sequence[Expr]) -> Sequence[Expr]:
    """Each round interleaves the upper half of the vectors with the lower."""
    lanes, half = len(square), len(square) // 2
    orders = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [code.held(tirx.Shuffle(list(pair), order)) for pair in pairs for order in orders]
    return square
