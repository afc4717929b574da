"""The innermost part of every matrix product: a tile of results, summed in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from accelc.engines.tvm.cpu import LINE, Cpu
from accelc.engines.tvm.views import Dims
from accelc.runtime.tensors import Array

from .base import Schedule, ceil_div, round_up
from .code import Code, Expr, Pointer, offset_of, splat


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` registers. The right factor is packed in panels that are as wide as the tile."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def of(cls, schedule: Schedule, cpu: Cpu) -> "Tile":
        return cls(schedule["rows"], schedule["vectors"], cpu.lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def multiply(
        self, code: Code, rows: Sequence[Pointer], depth: Dims, strides: Dims, panel: Pointer, upcoming: "Upcoming"
    ) -> list[list[Expr]]:
        """Multiplies rows, each a walk over the axes `depth`, by a stretch of a panel."""
        sums = [[code.variable(splat(0.0, self.lanes)) for _ in range(self.vectors)] for _ in rows]
        for tap in code.loop(prod(depth[:-1])):
            skipped = code.let(offset_of(tap, depth[:-1], strides[:-1]))
            for position in code.loop(depth[-1]):
                step = code.let(tap * depth[-1] + position)
                line, along = code.at(panel + step * self.width), code.let(skipped + position * strides[-1])
                right = [code.let((line + vector * self.lanes).load(self.lanes)) for vector in range(self.vectors)]
                upcoming.fetch(code, step)
                for row, totals in zip(rows, sums, strict=True):
                    left = code.let((row + along).load(self.lanes, 0))
                    for factor, total in zip(right, totals, strict=True):
                        code.assign(total, left * factor + total.load())
        return [[total.load() for total in totals] for totals in sums]

    def places(self, start: Pointer, results: list[list[Expr]]) -> Iterator[tuple[Pointer, Expr]]:
        """Pairs each result with its place in memory that is as wide as the tile."""
        for row, vectors in enumerate(results):
            for vector, result in enumerate(vectors):
                yield start + (row * self.width + vector * self.lanes), result

    def upcoming(self, code: Code, block: Pointer, depth: int, number: Expr, tiles: int) -> "Upcoming":
        """The part of the next block of a panel that falls to one of the `tiles` tiles which use the present one."""
        pace = ceil_div(self.width, tiles)
        return Upcoming(code.at(block + number * (depth * pace)), pace)


@dataclass(frozen=True)
class Upcoming:
    """Weights come from main memory. Fetching the next block evenly, while this one is used, hides the wait."""

    start: Pointer
    pace: int
    """Floats for each step of the sum."""

    def fetch(self, code: Code, step: Expr) -> None:
        for line in range(0, self.pace, LINE):
            code.prefetch(self.start + (step * self.pace + line), level=2)


def pack_panels(matrices: Array, width: int) -> Array:
    """From the axes (..., depth, column) to (..., panel, depth, column), filling the last panel with zeros."""
    *outer, columns = matrices.shape
    if columns % width:
        matrices = np.pad(matrices, [(0, 0)] * len(outer) + [(0, round_up(columns, width) - columns)])
    return matrices.reshape(*outer, -1, width).swapaxes(-2, -3)


def best_tiles(rows: int, columns: int, cpu: Cpu, tallest: int = 14) -> list[Schedule]:
    """The tallest sensible tile of each width, ranked by a count of multiplications, loads and waste at the edges."""

    def cost(height: int, vectors: int) -> float:
        each = max(height * vectors, 8) + 0.3 * height + 0.6 * vectors  # 8 sums in flight hide the latency
        return each * ceil_div(rows, height) * ceil_div(columns, vectors * cpu.lanes)

    ranked = []
    for vectors in range(1, min(8, ceil_div(columns, cpu.lanes)) + 1):
        fitting = min(rows, tallest, (cpu.instructions.registers - 1) // vectors - 1)
        ranked += sorted((cost(height, vectors), height, vectors) for height in range(1, fitting + 1))[:2]
    return [{"rows": height, "vectors": vectors} for _, height, vectors in sorted(ranked)]


def even_parts(wanted: int, units: int, cpu: Cpu) -> int:
    """About `wanted` parts of `units`, so many that the threads get equal shares where that is possible."""
    return max(1, min(round_up(wanted, cpu.threads), units))


def nearby_parts(parts: int, units: int) -> list[int]:
    return [other for other in (min(2 * parts, units), parts // 2) if other >= 1 and other != parts]
