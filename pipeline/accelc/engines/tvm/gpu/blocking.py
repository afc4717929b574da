"""How attention is shared among groups and threads, and a model of which way is fastest."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product

from ..search import Schedule
from ..shapes import ceil_div, round_up
from . import VECTOR, Gpu
from .tiling import Tiling, groups_together, launch_cycles

_ROWS, _COLUMNS = (1, 2, 4, 8), (4, 8)
_DOWN, _ACROSS = (2, 4, 8, 16, 32), (4, 8, 16, 32)
_FEWEST_THREADS = 64
_MOST_REGISTERS, _MOST_SHARED = 200, 32 * 1024
"""With more, too few waves share a unit to hide each other's waits."""
_SCORE, _MAXIMUM = 16, 3
"""Costs in multiply-adds: of taking a score to its weight, and of learning another thread's maximum."""
_STEPS_AT_THE_ENDS = 2


@dataclass(frozen=True)
class Heads:
    """The size of attention. `depth` is that of a query or a key, and `columns` that of a value."""

    count: int
    queries: int
    keys: int
    depth: int
    columns: int
    has_turned_values: bool = False
    """Whether they lie along the keys in memory. They then need padding in shared memory, as keys do."""


class _Product(Tiling):
    """One whose left factor is in shared memory already."""

    @property
    def fetched(self) -> tuple[int, ...]:
        return (self.width,)


@dataclass(frozen=True)
class Blocking:
    """A group of `down` by `across` threads keeps a block of queries, and goes through the keys a block at a time.

    Each thread has the scores of `rows` queries by `columns` keys, and a share of the same queries' results. A step
    brings `depth` terms of the block's keys into shared memory, or the values of `span` of them. Where there are few
    queries, `splits` groups share the keys out, which takes a second kernel.
    """

    rows: int
    columns: int
    down: int
    across: int
    depth: int
    span: int
    splits: int = 1

    @property
    def schedule(self) -> Schedule:
        return asdict(self)

    @property
    def scoring(self) -> Tiling:
        """Queries by keys."""
        return _Product(self.rows, self.columns, self.down, self.across, self.depth)

    def weighing(self, heads: Heads) -> Tiling:
        """Weights by values."""
        columns = round_up(ceil_div(heads.columns, self.across), VECTOR)
        return _Product(self.rows, columns, self.down, self.across, self.span)

    def grid(self, heads: Heads) -> tuple[int, int, int]:
        return self.splits, heads.count, ceil_div(heads.queries, self.scoring.height)

    def blocks(self, heads: Heads) -> int:
        """Of keys, for each group."""
        return ceil_div(heads.keys, self.scoring.width * self.splits)

    def shared_vectors(self, heads: Heads) -> tuple[int, int, int]:
        """For the queries, for a step of keys or values, and for the weights."""
        scoring, weighing = self.scoring, self.weighing(heads)
        queries = scoring.height * (round_up(heads.depth, self.depth) // VECTOR | 1)
        step = max(
            scoring.staged[1], weighing.staged[1] if heads.has_turned_values else weighing.width * self.span // VECTOR
        )
        return queries, step, scoring.width // VECTOR * (scoring.height | 1)

    def shared_bytes(self, heads: Heads) -> int:
        """Each thread also posts a number for each of its rows."""
        return 16 * sum(self.shared_vectors(heads)) + 4 * self.rows * self.scoring.threads

    def registers(self, heads: Heads) -> int:
        """An estimate, for each thread."""
        scoring, weighing = self.scoring, self.weighing(heads)
        held = self.rows * (self.columns + weighing.columns + 4) + 7 * max(scoring.loads, weighing.loads)
        return held + VECTOR * (self.rows + self.columns) + 32

    def fits(self, heads: Heads, gpu: Gpu) -> bool:
        scoring = self.scoring
        return (
            gpu.wave <= scoring.threads <= min(256, gpu.threads)
            and scoring.width % self.span == 0
            and self.shared_bytes(heads) <= min(_MOST_SHARED, gpu.shared_bytes)
            and self.registers(heads) <= _MOST_REGISTERS
            and scoring.width * self.blocks(heads) * (self.splits - 1) < heads.keys
        )

    def cycles(self, heads: Heads, gpu: Gpu) -> float:
        scoring, weighing, (splits, count, tall) = self.scoring, self.weighing(heads), self.grid(heads)
        groups = ceil_div(splits * count * tall, gpu.units)
        together = groups_together(gpu, groups, scoring.threads * self.registers(heads), self.shared_bytes(heads))
        softmax = self.rows * (_SCORE * self.columns + _MAXIMUM * self.across + weighing.columns)
        block = ceil_div(heads.depth, self.depth) * scoring.step_cycles(together) + scoring.passes(together) * softmax
        block += scoring.width // self.span * weighing.step_cycles(together)
        ends = _STEPS_AT_THE_ENDS * weighing.step_cycles(together)
        merging = (splits > 1) * launch_cycles(gpu, (2 * splits + 1) * count * heads.queries * heads.columns)
        return groups / together * (self.blocks(heads) * block + ends) + merging

    def neighbours(self) -> Iterator["Blocking"]:
        """Some of them do not fit."""
        yield from (replace(self, splits=splits) for splits in (2 * self.splits, self.splits // 2) if splits)
        for name in ("depth", "span"):
            size = getattr(self, name)
            yield from (replace(self, **{name: other}) for other in (2 * size, round_up(size // 2, VECTOR)))


def plain_blocking(heads: Heads) -> Blocking:
    """It fits any device."""
    return Blocking(rows=1, columns=4, down=4, across=16, depth=min(16, round_up(heads.depth, VECTOR)), span=4)


@cache
def best_blockings(heads: Heads, gpu: Gpu) -> list[Blocking]:
    """The best for each shape of a thread's and a group's tile, the likeliest to be fastest first."""
    best: dict[tuple[int, ...], Blocking] = {}
    for blocking in sorted(_blockings(heads, gpu), key=lambda blocking: blocking.cycles(heads, gpu)):
        best.setdefault((blocking.rows, blocking.columns, blocking.down, blocking.across), blocking)
    return list(best.values()) or [plain_blocking(heads)]


def _blockings(heads: Heads, gpu: Gpu) -> Iterator[Blocking]:
    depths = sorted({round_up(ceil_div(heads.depth, steps), VECTOR) for steps in (1, 2, 4, 8, 16)})
    for sizes in product(_ROWS, _COLUMNS, _DOWN, _ACROSS, depths, (8, 16, 32, 64)):
        blocking = Blocking(*sizes)
        if blocking.down * blocking.across >= _FEWEST_THREADS and blocking.fits(heads, gpu):
            yield blocking
            (_, count, tall), blocks = blocking.grid(heads), blocking.blocks(heads)
            for groups in (gpu.units, 2 * gpu.units):
                if (splits := min(groups // (count * tall), blocks)) > 1:
                    yield replace(blocking, splits=ceil_div(blocks, ceil_div(blocks, splits)))
