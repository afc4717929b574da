"""Matrix units, which multiply fp16 and sum in fp32: what each vendor's instruction expects, and tilings for them.

A wave multiplies fragments of 16 by 16 numbers, through a function in `amdgpu.ll` or `prelude.cu`. Each lane reads
vectors of eight terms. Which terms those are does not matter, as long as both factors agree. Columns are dealt out so
that a lane's sums are vectors of neighbours in a row.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import ClassVar

from ..shapes import round_up
from ..tir import Expr
from . import VECTOR, Gpu
from .tiling import Extent, Tiling, ranked

SIDE, WAVE = 16, 32
"""Of a fragment, and of the wave that holds it."""
SUMS = SIDE * SIDE // WAVE
"""For each lane."""
HALVES = 2 * VECTOR
"""In a vector."""

_FRAGMENTS, _WAVES = (1, 2, 4), (1, 2, 4, 8)
_MOST_REGISTERS, _USUAL_REGISTERS = 272, 232
"""By the estimate: for the search, which drops what spills, and for a default."""
_SHORTEST_STEP = 32
"""A shorter one would use too little of each line that it brings into the cache."""
_SHARED_LOAD = 16
"""A vector's cost in multiply-adds, when shared memory is what the wave waits for."""

Places = Callable[[Expr], Sequence[tuple[Expr, Expr]]]
"""Within a fragment, for a lane."""


@dataclass(frozen=True)
class MatrixUnit:
    architectures: str
    """A pattern."""
    speedup: int
    """About how many times faster it multiplies than the ordinary lanes, on the slowest card that has it."""
    left: Places
    right: Places
    """The own index, and the vector of terms, of each address that a lane reads."""
    results: Places
    """The row and the first column of each vector of a lane's sums."""
    loader: str = ""
    """A function that passes what the lanes read on to the lanes that need it."""

    @property
    def vectors(self) -> int:
        """That a lane holds of each fragment."""
        return len(self.left(0))


def _radeon_results(lane: Expr) -> list[tuple[Expr, Expr]]:
    """The right factor is the instruction's first, so that a lane's sums are of one row."""
    return [(lane & 15, (lane >> 4) * SUMS + column) for column in (0, VECTOR)]


def _rdna3(lane: Expr) -> list[tuple[Expr, Expr]]:
    """Both halves of the wave hold the whole fragment."""
    return [(lane & 15, vector) for vector in (0, 1)]


def _rdna3_right(lane: Expr) -> list[tuple[Expr, Expr]]:
    """The lower half of the wave gets the sums for the even lanes' columns."""
    return [((own & 1) * 8 + (own >> 1), vector) for own, vector in _rdna3(lane)]


def _in_halves(lane: Expr) -> list[tuple[Expr, Expr]]:
    return [(lane & 15, lane >> 4)]


def _nvidia_right(lane: Expr) -> list[tuple[Expr, Expr]]:
    """Two instructions of eight columns each give a lane two of its four neighbours."""
    return [((lane & 6) * 2 + (lane >> 4) * 2 + (lane & 1), (lane >> 3) & 1)]


def _nvidia_results(lane: Expr) -> list[tuple[Expr, Expr]]:
    return [((lane >> 2) + row, (lane & 3) * VECTOR) for row in (0, 8)]


MATRIX_UNITS = {
    "wmma_rdna3": MatrixUnit(r"gfx11[05]\d", 2, _rdna3, _rdna3_right, _radeon_results),  # gfx117x has RDNA 4's
    "wmma_rdna4": MatrixUnit(r"gfx120\d", 4, _in_halves, _in_halves, _radeon_results),
    "mma_turing": MatrixUnit(r"sm_75", 4, _in_halves, _nvidia_right, _nvidia_results, "ldmatrix"),
    "mma_ampere": MatrixUnit(r"sm_([89]\d|\d{3})", 4, _in_halves, _nvidia_right, _nvidia_results, "ldmatrix"),
}
"""By the name of the function that multiplies."""


def matrix_unit_of(gpu: Gpu) -> str:
    """Empty if it has none."""
    return next((name for name, unit in MATRIX_UNITS.items() if re.fullmatch(unit.architectures, gpu.architecture)), "")


def plane_of(size: int, depth: int) -> int:
    """The vectors of shared memory for eight terms of so many own indices, with the padding that `fragments` needs."""
    banks = 8  # in vectors
    return round_up(size + size // HALVES, banks) + max(1, banks * HALVES // depth)


@dataclass(frozen=True)
class UnitTiling(Tiling):
    """Here each wave has `rows` by `columns` fragments, and `down` by `across` waves make a tile."""

    IN_A_VECTOR: ClassVar[int] = HALVES

    @property
    def height(self) -> int:
        return SIDE * super().height

    @property
    def width(self) -> int:
        return SIDE * super().width

    @property
    def threads(self) -> int:
        return WAVE * super().threads

    @property
    def sums(self) -> int:
        return SUMS * super().sums

    @property
    def staged(self) -> tuple[int, int]:
        planes = self.depth // HALVES
        return planes * plane_of(self.height, self.depth), planes * plane_of(self.width, self.depth)

    @property
    def registers(self) -> int:
        return self.sums + VECTOR * self._vectors + 6 * self.loads + 24

    @property
    def work(self) -> float:
        return self.sums / MATRIX_UNITS[self.unit].speedup + _SHARED_LOAD * self._vectors / SIDE

    def fits(self, extent: Extent, gpu: Gpu) -> bool:
        return (
            self.depth % (SIDE * self.slices) == 0 and self.registers <= _MOST_REGISTERS and super().fits(extent, gpu)
        )

    def _other_shares(self) -> Iterator[Tiling]:
        yield from (replace(self, rows=rows) for rows in _FRAGMENTS if rows != self.rows)
        yield from (replace(self, columns=columns) for columns in _FRAGMENTS if columns != self.columns)

    @property
    def _vectors(self) -> int:
        return (self.rows + self.columns) * MATRIX_UNITS[self.unit].vectors


@cache
def best_unit_tilings(extent: Extent, gpu: Gpu) -> list[Tiling]:
    def sides(size: int) -> list[tuple[int, int]]:
        return [pair for pair in product(_FRAGMENTS, _WAVES) if SIDE * pair[0] * pair[1] < 2 * max(size, SIDE)]

    if not (unit := matrix_unit_of(gpu)):
        return []
    tilings = (
        UnitTiling(rows, columns, down, across, slices * terms, slices, unit=unit)
        for (rows, down), (columns, across) in product(sides(extent.rows), sides(extent.columns))
        for slices, terms in product(_WAVES, (16, 32, 64))
        if min(_SHORTEST_STEP, extent.depth) <= slices * terms < 2 * max(extent.depth, SIDE)
    )
    return ranked((tiling for tiling in tilings if tiling.registers <= _USUAL_REGISTERS), extent, gpu)
