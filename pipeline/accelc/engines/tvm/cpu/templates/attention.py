"""Attention, a few queries at a time, so that their scores never leave the core's cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from tvm import tirx

from ...ops import Attention
from ...search import Schedule
from ...shapes import Axes, ceil_div, round_up
from ...sizes import THREADS, larger, smaller
from ...tir import Expr, divide, least, offset_in, splat
from .. import LINE
from ..code import Code, CpuTemplate, Phase, Pointer, Routine
from ..epilogue import EpilogueRow
from ..tiles import Tile, odd_pitch
from .reductions import RowCopy

_ROWS = 6
_FEW_ROWS = 8
_SUMS_IN_FLIGHT, _KEYS_AHEAD = 8, 16


class AttentionTemplate(CpuTemplate[Attention]):
    """The schedule's `tiles` is how many tiles of queries meet a panel of keys while that is in the first cache."""

    def default(self) -> Schedule:
        return {"tiles": 2}

    def plain(self) -> Schedule:
        return {"tiles": 1}

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        return ({"tiles": tiles} for tiles in (4, 1, 2))

    def routine(self, schedule: Schedule) -> Routine:
        """Packing keys and values repays only enough queries. If their number is open, one of two phases is empty."""
        op, lanes = self.op, self.cpu.lanes
        has_vectors = (op.depth.strides, op.keys.depth.strides, op.values.across) == ((1,), (1,), 1)
        is_even = has_vectors and op.depth.size % lanes == op.columns % lanes == 0
        are_many = smaller(1, op.rows.size // (_FEW_ROWS + 1)) if is_even else 1
        ways = ((self._one_by_one, 1 - are_many), (partial(self._in_tiles, schedule), are_many))
        return Routine([way().only_if(runs) for way, runs in ways if runs != 0])

    def _one_by_one(self) -> Phase:
        """A task takes one query, as when a language model makes a token, and reads keys and values in place."""
        op, code, lanes = self.op, Code(), self.cpu.lanes
        first = op.epilogue.arity + sum(each.arity - 1 for each in op.scoring)
        head, row = map(code.let, divide(code.task, op.rows.size))
        query = code.at(code.tensor(first) + (offset_in(op.batch, head) + offset_in(op.rows, row)))
        keys = code.at(code.tensor(first + 1) + offset_in(op.keys.batch, head))
        values = code.at(code.tensor(first + 2) + offset_in(op.values.batch, head))
        products, weights = (code.reserve(round_up(op.length, lanes)) for _ in range(2))
        for vector in code.loop(ceil_div(op.length, lanes)):
            places = [code.let(least(vector * lanes + lane, op.length - 1)) for lane in range(lanes)]
            sums = [code.variable(splat(0.0, lanes)) for _ in places]
            for term in code.loop(op.depth.size // lanes):
                factor = code.let((query + term * lanes).load(lanes))
                for key, total in zip(places, sums, strict=True):
                    at = code.at(keys + (key * op.keys.across + term * lanes))
                    code.prefetch(at + lanes * op.keys.across, level=1)
                    code.assign(total, factor * at.load(lanes) + total.load())
            code.store(products + vector * lanes, _sums_of(code, [total.load() for total in sums]))
        scores = RowCopy(code, weights, op.length, lanes)
        self._score(scores, products, code.task, Tile(1, 1, lanes), 1)
        scale, output = code.let(self._soften(scores)), EpilogueRow.at(code, op.epilogue, code.task)
        for start, width in code.vectors(op.columns, lanes, _SUMS_IN_FLIGHT):
            total = code.variable(splat(0.0, width))
            for key in code.loop(op.length):
                for column in range(0, width, LINE):
                    code.prefetch(values + (offset_in(op.values.depth, key + _KEYS_AHEAD) + start + column), level=1)
                at = values + (offset_in(op.values.depth, key) + start)
                code.assign(total, (weights + key).load(width, 0) * at.load(width) + total.load())
            output.finish(total.load() * scale, start)
        return code.phase(op.batch.size * op.rows.size)

    def _in_tiles(self, schedule: Schedule) -> Phase:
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
        panels, pitch = ceil_div(op.length, scoring.width), odd_pitch(op.length)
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
        return code.phase(op.batch.size * parts)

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
                    for term, line in enumerate(code.transposed(square)):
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


def _sums_of(code: Code, vectors: Sequence[Expr]) -> Expr:
    """One vector of the sums of as many vectors as it has lanes. Each round halves their number."""
    lanes = len(vectors)
    orders = [list(range(start, 2 * lanes, 2)) for start in (0, 1)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [code.held(tirx.Shuffle([*pair], orders[0]) + tirx.Shuffle([*pair], orders[1])) for pair in pairs]
    return vectors[0]
