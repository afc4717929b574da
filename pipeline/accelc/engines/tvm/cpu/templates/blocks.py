"""Products with weights in blocks of 8 or 4 bits.

A few rows wait for memory, and so take the weights as they are stored. More rows unpack each panel once.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from accelc.graph.blocks import BLOCK
from accelc.runtime.kernels.recipes import Recipe

from ...ops import COLUMN_GROUP, ROUNDED_BLOCK, TERMS, BlockProduct, RoundBlocks, grouped_columns
from ...search import Schedule
from ...shapes import ceil_div
from ...sizes import THREADS, larger, smaller
from ...tir import Expr, bits_of, divide, least, offset_in, splat, typed
from ..code import Code, CpuTemplate, Pointer, Routine
from ..epilogue import EpilogueRow
from ..maths import ROUNDER
from ..tiles import add_pairs, multiply_fours, multiply_pairs
from .reductions import across_lanes

_FEW_ROWS = 2
_BAND = 192
"""The rows that a task takes at most, so that they stay in its core's cache."""
_WORDS = BLOCK // TERMS
_LOW_HALVES = 0x0F0F0F0F


class RoundingTemplate(CpuTemplate[RoundBlocks]):
    def routine(self, schedule: Schedule) -> Routine:
        op, code, blocks = self.op, Code(), self.op.depth // BLOCK
        tasks = self.tasks_for(op.rows.size * op.depth, op.rows.size)
        order = [8 * (term // 8) + 2 * (term % 4) + term // 4 % 2 for term in range(BLOCK)]
        for row in code.share(tasks, op.rows.size):
            source = code.at(code.tensor(1) + offset_in(op.rows, row))
            for block in code.loop(blocks):
                x, at = code.let((source + block * BLOCK).load(BLOCK)), code.let((row * blocks + block) * ROUNDED_BLOCK)
                # As integers, NaN is the largest of all, and so spoils the block's scale as it should.
                largest = tirx.reinterpret("float32", across_lanes(code, bits_of(x) & 0x7FFFFFFF, tirx.max))
                factor = code.let(127.0 / tirx.max(largest, splat(1e-30)))
                steps = code.held(bits_of(x * factor + ROUNDER) - bits_of(splat(ROUNDER, BLOCK)))
                narrow = code.held(steps.astype(typed("int8", BLOCK)))
                code.store(
                    code.tensor(0, "int8") + TERMS * at, tirx.Shuffle([narrow], order) if op.bits == 4 else narrow
                )
                total = across_lanes(code, steps, operator.add)
                code.store(code.tensor(0) + (at + _WORDS), tirx.reinterpret("float32", total * -(1 << op.bits - 1)))
                code.store(code.tensor(0) + (at + _WORDS + 1), largest * (1 / 127))
        return Routine([code.phase(tasks)])


@dataclass(frozen=True)
class _Arithmetic:
    """How the sum over one block is formed: in steps, each of a vector of weights and a word of the left factor."""

    bits: int
    dot: str | None
    lanes: int

    @property
    def words(self) -> int:
        """Of a column's weights in a block."""
        return BLOCK * self.bits // 32

    @property
    def planes(self) -> int:
        """Sums of pairs have 16 bits, which whole bytes would overflow. So their halves are summed apart."""
        return 2 if self.dot == "pairs" and self.bits == 8 else 1

    @property
    def steps_in_a_word(self) -> int:
        return 32 // self.bits if self.dot is None else 1 if (self.dot, self.bits) == ("vnni", 8) else 2

    @property
    def left_block(self) -> int:
        return ROUNDED_BLOCK if self.dot else BLOCK

    def unpacked(self, word: Expr, step: int) -> Expr:
        """A step's weights. They travel as floats."""
        if self.dot is None:
            return ((word >> step * self.bits & (1 << self.bits) - 1) - (1 << self.bits - 1)).astype(self._floats)
        return tirx.reinterpret(self._floats, word >> 4 * step & _LOW_HALVES if self.steps_in_a_word > 1 else word)

    def first_sums(self, left: Pointer) -> list[Expr]:
        if self.dot == "pairs":
            return [splat(tirx.IntImm("int16", 0), 2 * self.lanes)] * self.planes
        return [self._offset(left) if self.dot else splat(0.0, self.lanes)]

    def added(self, total: Expr, left: Expr, weights: Expr) -> Expr:
        if self.dot == "vnni":
            return multiply_fours(total, weights, left)
        return total + (multiply_pairs(weights, left) if self.dot else left * weights)

    def finished(self, sums: Sequence[Expr], left: Pointer, scales: Expr) -> tuple[Expr, Expr]:
        """The two factors of what the block adds to its result."""
        if self.dot == "pairs":
            sums = [reduce(operator.add, (add_pairs(x, 16**n) for n, x in enumerate(sums)), self._offset(left))]
        if self.dot:
            return sums[0].astype(self._floats), scales * (left + (_WORDS + 1)).load(self.lanes, 0)
        return sums[0], scales

    def _offset(self, left: Pointer) -> Expr:
        return bits_of((left + _WORDS).load(self.lanes, 0))

    @property
    def _floats(self) -> str:
        return typed("float32", self.lanes)


class BlockProductTemplate(CpuTemplate[BlockProduct]):
    """A schedule has a tile's `rows` and `vectors`."""

    @property
    def _arithmetic(self) -> _Arithmetic:
        return _Arithmetic(self.op.bits, self.op.dot, self.cpu.lanes)

    def default(self) -> Schedule:
        return self._tile(2)

    def plain(self) -> Schedule:
        return {"rows": 1, "vectors": 1}

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        return (self._tile(vectors) for vectors in (3, 4, 2, 1))

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        return grouped_columns(weights)

    def routine(self, schedule: Schedule) -> Routine:
        op, code, arithmetic, height = self.op, Code(), self._arithmetic, schedule["rows"]
        width, blocks = schedule["vectors"] * self.cpu.lanes, op.depth // BLOCK
        panels, bands = ceil_div(op.columns, width), ceil_div(op.rows.size, _BAND)
        parts = larger(1, smaller(panels, ceil_div(THREADS * (16 if panels > 256 else 3), bands)))
        band, part = map(code.let, divide(code.task, parts))
        rows, top = code.part(band, bands, op.rows.size)
        sums = code.reserve(height * width)
        unpacked = code.reserve(blocks * arithmetic.words * arithmetic.steps_in_a_word * width)

        def finish(first: Expr, count: Expr) -> None:
            for length in code.lengths(panel, width, op.columns):
                for below in code.loop(count):
                    output = EpilogueRow.at(code, op.epilogue, first + below)
                    for column, lanes in code.vectors(length, self.cpu.lanes, output.together):
                        output.finish((sums + (below * width + column)).load(lanes), panel * width + column)

        for panel in code.loop(*code.part(part, parts, panels)):
            stored = _Panel.at(code, op, arithmetic, panel * width, schedule["vectors"])
            for _ in code.when(code.below(op.rows.size, _FEW_ROWS + 1)):
                for row in code.loop(rows, top):
                    stored.multiply([self._left(code, row)], sums)
                    finish(row, 1)
            for _ in code.when(code.below(_FEW_ROWS, op.rows.size)):
                ready = stored.unpacked_into(unpacked)
                for tile in code.loop(code.let(divide(rows + (height - 1), height)[0])):
                    first = code.let(top + tile * height)
                    starts = [self._left(code, least(first + below, top + rows - 1)) for below in range(height)]
                    stored.multiply(starts, sums, ready)
                    finish(first, code.let(least(top + rows - first, height)))
        return Routine([code.phase(bands * parts)])

    def _left(self, code: Code, row: Expr) -> Pointer:
        return code.at(code.tensor(self.op.epilogue.arity) + offset_in(self.op.rows, code.let(row)))

    def _tile(self, vectors: int) -> Schedule:
        """Each result takes a register, and so does each of its block's sums."""
        free = self.cpu.instructions.registers - vectors - 1 - (self.op.dot == "pairs")
        return {"rows": max(1, min(6, free // (vectors * (1 + self._arithmetic.planes)))), "vectors": vectors}


@dataclass(frozen=True)
class _Panel:
    """The columns of one tile: for each vector of them, where its words and its scales begin."""

    code: Code
    arithmetic: _Arithmetic
    blocks: int
    words: Sequence[Pointer]
    scales: Sequence[Pointer]

    @classmethod
    def at(cls, code: Code, op: BlockProduct, arithmetic: _Arithmetic, column: Expr, vectors: int) -> "_Panel":
        blocks, scales = op.depth // BLOCK, code.tensor(op.epilogue.arity + 1, op.scales)
        places = [divide(code.let(column + vector * arithmetic.lanes), COLUMN_GROUP) for vector in range(vectors)]

        def starts(base: Pointer, each: int) -> list[Pointer]:
            return [code.at(base + (group * (blocks * each * COLUMN_GROUP) + lane)) for group, lane in places]

        return cls(code, arithmetic, blocks, starts(code.weights, arithmetic.words), starts(scales, 1))

    def multiply(self, rows: Sequence[Pointer], target: Pointer, unpacked: Pointer | None = None) -> None:
        code, arithmetic, lanes = self.code, self.arithmetic, self.arithmetic.lanes
        with code.apart():
            totals = [[code.variable(splat(0.0, lanes)) for _ in self.words] for _ in rows]
            for block in code.loop(self.blocks):
                lefts = [code.at(row + block * arithmetic.left_block) for row in rows]
                sums = [[[*map(code.variable, arithmetic.first_sums(left))] for _ in self.words] for left in lefts]
                for step, weights in enumerate(self._steps(block, unpacked)):
                    word, plane = divmod(step, arithmetic.planes)
                    for left, line in zip(lefts, sums, strict=True):
                        terms = code.let((left + word).load(lanes, 0))
                        for factor, planes in zip(weights, line, strict=True):
                            code.assign(planes[plane], arithmetic.added(planes[plane].load(), terms, factor))
                scales = [
                    code.let(_widened((start + block * COLUMN_GROUP).load(lanes), lanes)) for start in self.scales
                ]
                for left, line, results in zip(lefts, sums, totals, strict=True):
                    for planes, total, scale in zip(line, results, scales, strict=True):
                        value, factor = arithmetic.finished([each.load() for each in planes], left, scale)
                        code.assign(total, value * factor + total.load())
            for number, total in enumerate(total for line in totals for total in line):
                code.store(target + number * lanes, total.load())

    def unpacked_into(self, memory: Pointer) -> Pointer:
        for block in self.code.loop(self.blocks):
            for step, weights in enumerate(self._steps(block, None)):
                for place, vector in zip(self._places(memory, block, step), weights, strict=True):
                    self.code.store(place, vector)
        return memory

    def _steps(self, block: Expr, unpacked: Pointer | None) -> Iterator[list[Expr]]:
        """Each step's weights. Reading them as they are stored also fetches those of the next panel."""
        code, arithmetic, lanes = self.code, self.arithmetic, self.arithmetic.lanes
        if unpacked:
            for step in range(arithmetic.words * arithmetic.steps_in_a_word):
                yield [code.let(place.load(lanes)) for place in self._places(unpacked, block, step)]
            return
        ahead = ceil_div(len(self.words) * lanes, COLUMN_GROUP) * self.blocks * COLUMN_GROUP
        for start in self.scales[:: COLUMN_GROUP // lanes]:
            code.prefetch(start + (block * COLUMN_GROUP + ahead), level=2)
        for word in range(arithmetic.words):
            places = [start + (block * arithmetic.words + word) * COLUMN_GROUP for start in self.words]
            for place in places[:: COLUMN_GROUP // lanes]:
                code.prefetch(place + ahead * arithmetic.words, level=2)
            loaded = [code.held(bits_of(place.load(lanes))) for place in places]
            for step in range(arithmetic.steps_in_a_word):
                yield [code.let(arithmetic.unpacked(each, step)) for each in loaded]

    def _places(self, memory: Pointer, block: Expr, step: int) -> list[Pointer]:
        arithmetic, vectors = self.arithmetic, len(self.words)
        first = (block * (arithmetic.words * arithmetic.steps_in_a_word) + step) * (vectors * arithmetic.lanes)
        return [memory + (first + vector * arithmetic.lanes) for vector in range(vectors)]


def _widened(scales: Expr, lanes: int) -> Expr:
    if "float" in str(scales.ty):
        return scales
    return tirx.reinterpret(typed("float32", lanes), scales.astype(typed("int32", lanes)) << 16)
