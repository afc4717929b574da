"""How a matrix product is shared among groups and threads, and a model of which way is fastest."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from itertools import product
from typing import ClassVar

from ..search import Schedule
from ..shapes import ceil_div, round_up
from . import VECTOR, Gpu

_ROWS, _COLUMNS = (1, 2, 4, 7, 8), (4, 8)
_SIDES = (1, 2, 4, 8, 16, 32)
_LANES, _REGISTERS, _MOST_GROUPS = 128, 65536, 16
"""Of one compute unit."""
_FLOATS_IN_A_CYCLE = 8
"""What a unit fetches from the last cache."""
_STREAMED_IN_A_CYCLE = 3
"""What it reads or writes for the first time, which that cache is less likely to hold."""
_SHARED_LOAD, _STAGING, _STEP, _RESULT = 6, 24, 24, 8
"""Costs in multiply-adds: of a vector from shared memory, of bringing one there, of a step's barrier, of a result."""
_MEMORY_CYCLES, _LAUNCH_CYCLES = 400, 8000


@dataclass(frozen=True)
class Extent:
    """The size of a product."""

    batch: int
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class Tiling:
    """Each thread has `rows` by `columns` sums, and `down` by `across` threads make a tile of results.

    A step brings `depth` terms into shared memory, in one or two `buffers`. Layers with few results share each sum
    out: among `slices` of a group's threads, and among `splits` groups, which takes a second kernel. `confined` keeps
    a group to one of the two compute units that RDNA otherwise pairs.
    """

    IN_A_VECTOR: ClassVar[int] = VECTOR
    """Terms, in shared memory."""
    rows: int
    columns: int
    down: int
    across: int
    depth: int
    slices: int = 1
    buffers: int = 1
    splits: int = 1
    confined: bool = False
    unit: str = ""
    """The matrix unit, in a `UnitTiling`."""

    @classmethod
    def of(cls, schedule: Schedule) -> "Tiling":
        return cls(**{field.name: schedule[field.name] for field in fields(cls)})

    @property
    def schedule(self) -> Schedule:
        return asdict(self)

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return self.columns * self.across

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices

    @property
    def sums(self) -> int:
        return self.rows * self.columns

    @property
    def staged(self) -> tuple[int, int]:
        """The vectors of shared memory for one step of each factor, with room for padding."""
        padded = self.depth // VECTOR | 1
        return self.height * padded, self.width * padded

    @property
    def shared_vectors(self) -> int:
        """Slices add their sums up in the memory that the factors were in."""
        return max(
            self.buffers * sum(self.staged), (self.slices > 1) * self.slices * self.height * self.width // VECTOR
        )

    @property
    def fetched(self) -> tuple[int, ...]:
        """The rows and the columns whose terms a step brings."""
        return self.height, self.width

    @property
    def loads(self) -> int:
        """The vectors that each thread fetches in a step."""
        return sum(ceil_div(side * self.depth // self.IN_A_VECTOR, self.threads) for side in self.fetched)

    @property
    def registers(self) -> int:
        """An estimate, for each thread."""
        return self.sums + VECTOR * self.rows + 2 * self.columns + 7 * self.loads + 24

    @property
    def work(self) -> float:
        """A thread's for each term, in multiply-adds."""
        return self.sums + _SHARED_LOAD * (self.rows + self.columns) / VECTOR

    def grid(self, extent: Extent) -> tuple[int, int, int, int]:
        return self.splits, extent.batch, ceil_div(extent.rows, self.height), ceil_div(extent.columns, self.width)

    def steps(self, extent: Extent) -> int:
        return ceil_div(extent.depth, self.depth * self.splits)

    def fits(self, extent: Extent, gpu: Gpu) -> bool:
        return (
            gpu.wave <= self.threads <= min(256, gpu.threads)
            and self.depth % (VECTOR * self.slices) == 0
            and 16 * self.shared_vectors <= gpu.shared_bytes
            and self.loads <= 8
            and (gpu.pairs_units or not self.confined)
            and self.depth * self.steps(extent) * (self.splits - 1) < extent.depth
        )

    def passes(self, together: int) -> float:
        """The cycles for one instruction of all threads of so many groups. A wave cannot issue in every cycle."""
        return max(together * self.threads, 2 * _LANES) / _LANES

    def step_cycles(self, together: int) -> float:
        """A step lasts as long as the longest of its arithmetic, its traffic, and the wait for memory."""
        work = self.depth // self.slices * self.work + _STAGING * self.loads + _STEP * (3 - self.buffers)
        work *= self.passes(together)
        traffic = together * self.depth * sum(self.fetched) * VECTOR / self.IN_A_VECTOR / _FLOATS_IN_A_CYCLE
        return max(work, traffic, _MEMORY_CYCLES) + 0.1 * (work + traffic)

    def cycles(self, extent: Extent, gpu: Gpu) -> float:
        splits, batch, tall, wide = self.grid(extent)
        groups = ceil_div(splits * batch * tall * wide, gpu.units)
        together = groups_together(gpu, groups, self.threads * self.registers, 16 * self.shared_vectors)
        passes, step = self.passes(together), self.step_cycles(together)
        ending = _MEMORY_CYCLES * (2 + (self.slices > 1)) + passes * _RESULT * self.sums
        partial = 2 * splits * batch * extent.rows * extent.columns / (gpu.units * _FLOATS_IN_A_CYCLE)
        return groups / together * (self.steps(extent) * step + ending) + (splits > 1) * (_LAUNCH_CYCLES + partial)

    def neighbours(self) -> Iterator["Tiling"]:
        """Some of them do not fit."""
        yield replace(self, buffers=3 - self.buffers)
        yield replace(self, confined=not self.confined)
        for name in ("depth", "splits", "down", "across", "slices"):
            for size in (getattr(self, name) * 2, getattr(self, name) // 2):
                if size:
                    yield replace(self, **{name: size})
        yield from self._other_shares()

    def _other_shares(self) -> Iterator["Tiling"]:
        yield from (replace(self, rows=rows) for rows in _ROWS if rows != self.rows and 2 * rows >= self.rows)
        yield from (replace(self, columns=columns) for columns in _COLUMNS if columns != self.columns)
        if (self.rows, self.columns) == (8, 8):  # often the fastest, but too near to spilling for a default
            yield from (
                replace(self, columns=16, across=across) for across in (self.across // 2, self.across) if across
            )


def groups_together(gpu: Gpu, groups: int, registers: int, shared_bytes: int) -> int:
    """How many of a unit's groups run at once, if each takes so much."""
    return max(1, min(groups, _REGISTERS // registers, 2 * gpu.shared_bytes // shared_bytes, _MOST_GROUPS))


def launch_cycles(gpu: Gpu, floats: float, working: float = 2 * _MEMORY_CYCLES) -> float:
    """Of a kernel that passes so many different floats through memory, and that would otherwise take `working`."""
    streaming = floats / (gpu.units * _STREAMED_IN_A_CYCLE)
    return _LAUNCH_CYCLES + max(streaming, working) + 0.1 * min(streaming, working)


PLAIN = Tiling(rows=4, columns=4, down=8, across=8, depth=8)


@cache
def best_tilings(extent: Extent, gpu: Gpu) -> list[Tiling]:
    return ranked(_shapes(extent), extent, gpu) or [PLAIN]


def ranked(shapes: Iterable[Tiling], extent: Extent, gpu: Gpu) -> list[Tiling]:
    """The best for each shape of a thread's and a group's tile, the likeliest to be fastest first."""
    best: dict[tuple[int, ...], Tiling] = {}
    for tiling in sorted(_tilings(shapes, extent, gpu), key=lambda tiling: tiling.cycles(extent, gpu)):
        best.setdefault((tiling.rows, tiling.columns, tiling.down, tiling.across), tiling)
    return list(best.values())


def _shapes(extent: Extent) -> Iterator[Tiling]:
    heights = [pair for pair in product(_ROWS, _SIDES) if pair[0] * pair[1] < 2 * round_up(extent.rows, 2)]
    widths = [pair for pair in product(_COLUMNS, _SIDES) if pair[0] * pair[1] < 2 * round_up(extent.columns, VECTOR)]
    for (rows, down), (columns, across), threads, terms in product(heights, widths, (64, 128, 256), (4, 8, 16)):
        slices = threads // (down * across)
        if not slices or (slices > 1 and slices * terms >= 2 * extent.depth and (threads, terms) != (64, 4)):
            continue
        yield Tiling(rows, columns, down, across, slices * terms, slices)


def _tilings(shapes: Iterable[Tiling], extent: Extent, gpu: Gpu) -> Iterator[Tiling]:
    """Those that fit, with their buffers and splits."""
    for tiling in shapes:
        if 32 * sum(tiling.staged) <= gpu.shared_bytes and tiling.steps(extent) > 1:
            tiling = replace(tiling, buffers=2)
        if tiling.fits(extent, gpu):
            yield tiling
            _, batch, tall, wide = tiling.grid(extent)
            if (splits := min(2 * gpu.units // (batch * tall * wide), tiling.steps(extent) // 4)) > 1:
                yield replace(tiling, splits=ceil_div(tiling.steps(extent), ceil_div(tiling.steps(extent), splits)))
