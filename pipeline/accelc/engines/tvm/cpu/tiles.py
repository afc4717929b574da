"""The innermost part of every matrix product: a tile of results, summed in registers.

Words of bytes or of bf16, and their sums, travel as floats, so tiles, panels, padding and blocking serve every kind.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from math import prod

from tvm import tirx

from accelc.runtime.kernels.recipes import Recipe

from ..ops import TERMS, Arithmetic, Bf16, Bytes
from ..search import Schedule
from ..shapes import Axes, ceil_div, round_up
from ..sizes import THREADS, Dim, is_open, larger, smaller, usual
from ..tir import Expr, Variable, bits_of, divide, lanes_of, least, offset_of, splat, typed
from . import LINE, Processor
from .bf16 import multiply_twos
from .code import Code, Pointer, choose

_FIRST_CACHE = 8192
"""Floats in the first-level cache of the processors that have least."""
_STEPS_AHEAD = 8
_FEW_TILES = 8
_TOP_BITS = 0x80808080 - 2**32
"""Flipping them takes 128 from each unsigned byte of a word, and leaves it signed."""
_PAIRWISE = {8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"), 16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")}
"""By the lanes of a vector."""


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` registers. The right factor is packed in panels that are as wide as the tile."""

    rows: int
    vectors: int
    lanes: int
    prefetch: bool = False
    """Whether to fetch the panel into the first-level cache, a few steps ahead."""
    arithmetic: Arithmetic = None

    @classmethod
    def of(cls, schedule: Schedule, cpu: Processor, arithmetic: Arithmetic = None) -> "Tile":
        return cls(schedule["rows"], schedule["vectors"], cpu.lanes, schedule.get("prefetch", False), arithmetic)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def gains_by_prefetching(self, depth: int) -> bool:
        """Only vectors as wide as a line of the cache use up a long panel faster than the processor fetches it."""
        return self.lanes >= LINE and depth * self.width > 2 * _FIRST_CACHE

    def set_up(self, code: Code, depth: Axes) -> AbstractContextManager[None]:
        """Surrounds a task's sums of this depth."""
        return nullcontext()

    def multiply(
        self,
        code: Code,
        rows: Sequence[Pointer],
        depth: Axes,
        panel: Pointer,
        upcoming: "Upcoming | None",
        target: Pointer,
        adds: Expr = False,
    ) -> None:
        """Multiplies rows by a stretch of a panel. The result replaces what is at `target`, unless it `adds` to it."""
        panel, target, adds = code.at(panel), code.at(target), code.let(choose(adds, 1, 0))
        with code.apart():
            sums = [[code.variable(splat(0.0, self.lanes)) for _ in range(self.vectors)] for _ in rows]
            self._sum(code, rows, depth, panel, upcoming, sums)
            places = [(target + number * self.lanes, total) for number, total in enumerate(chain(*sums))]
            for _ in code.when(adds > 0):
                for place, total in places:
                    code.assign(total, self._add(total.load(), place.load(self.lanes)))
            for place, total in places:
                code.store(place, total.load())

    def result(self, total: Expr) -> Expr:
        """The floats that a finished sum means."""
        return bits_of(total).astype(total.ty) if isinstance(self.arithmetic, Bytes) else total

    def _sum(
        self, code: Code, rows: Sequence[Pointer], depth: Axes, panel: Pointer, upcoming: "Upcoming | None",
        sums: list[list[Variable]],
    ) -> None:  # fmt: skip
        (*taps, run), (*tap_strides, stride) = depth.shape, depth.strides
        unrolled = 4 if run % 4 == 0 and usual(run) >= 32 and self.rows * self.vectors <= 16 else 1
        for tap in code.loop(prod(taps)):
            skipped = code.let(offset_of(tap, tuple(taps), tuple(tap_strides)))
            for position, steps in code.vectors(run, unrolled):
                step, along = code.let(tap * run + position), code.let(skipped + position * stride)
                if upcoming:
                    upcoming.fetch(code, step, steps)
                for later in range(steps):
                    column = [row + (along + later * stride) for row in rows]
                    self._step(code, column, panel + (step + later) * self.width, sums)

    def _line(self, code: Code, line: Pointer) -> list[Expr]:
        vectors = [code.let((line + vector * self.lanes).load(self.lanes)) for vector in range(self.vectors)]
        for start in range(0, self.width * self.prefetch, LINE):
            code.prefetch(line + (_STEPS_AHEAD * self.width + start), level=1)
        return vectors

    def _step(self, code: Code, column: Sequence[Pointer], line: Pointer, sums: list[list[Variable]]) -> None:
        right = self._line(code, line)
        for element, totals in zip(column, sums, strict=True):
            left = code.let(element.load(self.lanes, 0))
            for factor, total in zip(right, totals, strict=True):
                code.assign(total, self._accumulate(total.load(), left, factor))

    def _accumulate(self, total: Expr, left: Expr, right: Expr) -> Expr:
        if isinstance(self.arithmetic, Bf16):
            return multiply_twos(total, left, right)
        if not isinstance(self.arithmetic, Bytes):
            return left * right + total
        if self.arithmetic.dot == "signed":
            centred = _as_bytes(bits_of(left) ^ splat(tirx.IntImm("int32", _TOP_BITS), self.lanes))
            sums, signed = bits_of(total), _as_bytes(right)
            return _as_words(tirx.call_llvm_pure_intrin(sums.ty, "llvm.aarch64.neon.sdot", sums, centred, signed))
        if self.arithmetic.dot == "vnni":
            return _as_words(multiply_fours(bits_of(total), left, right))
        return _as_words(bits_of(total) + add_pairs(multiply_pairs(left, right)))

    def _add(self, total: Expr, other: Expr) -> Expr:
        return _as_words(bits_of(total) + bits_of(other)) if isinstance(self.arithmetic, Bytes) else total + other


@dataclass(frozen=True)
class Upcoming:
    """Weights come from main memory. Fetching the next block bit by bit, while this one is used, hides the wait."""

    start: Pointer
    pace: Expr
    """Floats for each step."""
    fastest: int
    """The most that the pace can be."""

    @classmethod
    def share(cls, code: Code, start: Pointer, floats: Dim, number: Expr, sums: Expr, depth: Dim) -> "Upcoming":
        """The part of `floats` that falls to one of `sums` sums, each of `depth` steps."""
        alone = ceil_div(usual(floats), usual(depth))
        pace = code.let(divide(sums + (alone - 1), sums)[0])
        return cls(code.at(start + number * (depth * pace)), pace, pace if isinstance(pace, int) else alone)

    def fetch(self, code: Code, step: Expr, steps: int) -> None:
        first, lines = code.at(self.start + step * self.pace), ceil_div(self.fastest * steps, LINE)
        code.prefetch(first, level=2)
        for _ in code.when(lines > 1 and self.pace * steps > LINE):
            for line in range(1, lines):
                code.prefetch(first + least(line * LINE, self.pace * steps - 1), level=2)


def padding(arithmetic: Arithmetic, lanes: int) -> Expr:
    """A vector of what means zero in a left factor."""
    if not (isinstance(arithmetic, Bytes) and arithmetic.zero):  # TVM takes a reinterpreted 0 for a null pointer
        return splat(0.0, lanes)
    return _as_words(splat(tirx.IntImm("int32", int.from_bytes([arithmetic.zero] * TERMS, signed=True)), lanes))


def multiply_fours(total: Expr, unsigned: Expr, signed: Expr) -> Expr:
    """Adds to each integer the four products of two words' bytes."""
    lanes = lanes_of(total)
    return _x86(typed("int32", lanes), f"avx512.vpdpbusd.{32 * lanes}", total, _as_bytes(unsigned), _as_bytes(signed))


def multiply_pairs(unsigned: Expr, signed: Expr) -> Expr:
    """The products of words' bytes, added in twos, in 16 bits."""
    lanes = lanes_of(signed)
    return _x86(typed("int16", 2 * lanes), _PAIRWISE[lanes][0], _as_bytes(unsigned), _as_bytes(signed))


def add_pairs(pairs: Expr, factor: int = 1) -> Expr:
    """In 32 bits."""
    lanes = lanes_of(pairs) // 2
    return _x86(typed("int32", lanes), _PAIRWISE[lanes][1], pairs, splat(tirx.IntImm("int16", factor), 2 * lanes))


def _as_bytes(words: Expr) -> Expr:
    return tirx.reinterpret(typed("int8", TERMS * lanes_of(words)), words)


def _x86(kind: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(kind, f"llvm.x86.{name}", *operands)


def _as_words(sums: Expr) -> Expr:
    return tirx.reinterpret(typed("float32", lanes_of(sums)), sums)


def odd_pitch(floats: Dim) -> Dim:
    """Room for a row, in an odd number of lines, so that rows use all of the cache's sets."""
    return round_up(floats, 2 * LINE) + LINE


def pack_panels(matrices: Recipe, width: int) -> Recipe:
    """From the axes (matrix, depth, column) to (matrix, panel, depth, column), filling the last panel with zeros."""
    count, depth, _ = matrices.shape
    return matrices.padded(2, width).reshape(count, depth, -1, width).transpose(0, 2, 1, 3)


@dataclass(frozen=True)
class Split:
    """The tiles and panels of each product of a batch, dealt out into `rows` by `columns` tasks."""

    rows: Dim
    columns: Dim
    most_tiles: int
    most_panels: Dim
    usual_tiles: int

    @classmethod
    def of(
        cls, schedule: Schedule, tiles: Dim, panels: Dim, batch: Dim, threads: int, by_columns: bool = True
    ) -> "Split":
        """As scheduled for so many threads. A call with more of them, or with few rows, gets finer parts."""
        rows, columns = schedule["row_parts"], smaller(schedule["column_parts"], panels)
        band = schedule.get("band") or ceil_div(usual(tiles), rows)
        for_each = min(usual(batch * rows * columns), 4 * threads)
        wanted = ceil_div(ceil_div(THREADS * for_each, threads), batch)
        usual_tiles, most_panels = max(1, min(band, usual(tiles) // rows)), ceil_div(panels, columns)
        rows = ceil_div(tiles, band) if is_open(tiles) else rows
        columns = smaller(panels, larger(columns, ceil_div(wanted, rows))) if by_columns else columns
        finer = ceil_div(wanted, columns)
        if is_open(tiles):  # each part reads its panels again, which a few tiles do not repay unless a thread is idle
            finer = smaller(finer, larger(ceil_div(THREADS, batch * columns), tiles // _FEW_TILES))
        return cls(smaller(tiles, larger(rows, finer)), columns, band, most_panels, usual_tiles)


def best_tiles(
    rows: int, columns: int, cpu: Processor, tallest: int = 14, spare_registers: int = 0, threads: int = 1,
    lines: int = 1,
) -> list[Schedule]:  # fmt: skip
    """The tallest sensible tile of each width, ranked by a count of multiplications, loads and waste at the edges.

    Any of the `threads` that share the tiles, and get none in the last round, count as waste too. So many `lines`
    of the panel are in registers at once.
    """

    def cost(height: int, vectors: int) -> float:
        each = max(height * vectors, 8) + 0.3 * height + 0.6 * vectors  # 8 sums in flight hide the latency
        return each * ceil_div(ceil_div(rows, height) * ceil_div(columns, vectors * cpu.lanes), threads)

    ranked = []
    for vectors in range(1, min(8, ceil_div(columns, cpu.lanes)) + 1):
        fitting = min(rows, tallest, (cpu.instructions.registers - 1 - spare_registers) // vectors - lines)
        ranked += sorted((cost(height, vectors), height, vectors) for height in range(1, fitting + 1))[:2]
    return [{"rows": height, "vectors": vectors} for _, height, vectors in sorted(ranked)]


def even_parts(wanted: int, units: int, cpu: Processor) -> int:
    """About `wanted` parts of `units`, so many that the threads get equal shares where that is possible."""
    return max(1, min(round_up(wanted, cpu.threads), units))


def nearby_parts(parts: int, units: int) -> list[int]:
    return [other for other in (min(2 * parts, units), parts // 2) if other >= 1 and other != parts]
