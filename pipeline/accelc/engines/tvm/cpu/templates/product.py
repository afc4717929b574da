"""Matrix products: dense layers, attention, and the core of direct convolution."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from tvm import tirx

from accelc.runtime.kernels.recipes import Recipe

from ...ops import Bytes, MatrixProduct
from ...search import Schedule
from ...shapes import Axes, ceil_div
from ...sizes import THREADS, Dim, is_open, larger, smaller, usual
from ...tir import Expr, divide, least, offset_in, splat
from .. import LINE
from ..amx import AmxTile, amx_tiles
from ..code import Code, CpuTemplate, Phase, Pointer, Routine, choose, integer
from ..epilogue import EpilogueRow, load
from ..tiles import Split, Tile, Upcoming, best_tiles, even_parts, nearby_parts, odd_pitch, pack_panels
from .packing import Packing

_ANY_ROWS = 5040
"""Ranks tiles for rows that are open: every likely height divides it."""
_LONGEST_BAND = 384
_FEW_ROWS = 64
_STREAMS, _AHEAD = 8, 256
"""For a single row: how many places of a panel are read at once, and how many floats ahead each is fetched."""
_WIDEST_WARM_PANEL = 4 * LINE
"""The processor fetches a wider one from its second-level cache at only two thirds of the speed."""
_SHORT_BLOCK = 6144
"""Floats of the right factor that stay in the first-level cache."""


@dataclass(frozen=True)
class _Share:
    """What falls to one task."""

    batch: Expr
    tiles: Expr
    first_tile: Expr
    panels: Expr
    first_panel: Expr


@dataclass(frozen=True)
class _Visit:
    """One tile of rows meets one block of a panel."""

    block: Expr
    panel: Expr
    number: Expr
    """The tile's, among its task's."""
    row: Expr
    height: Expr
    right: Pointer
    upcoming: Upcoming | None
    sums: Pointer


class ProductTemplate(CpuTemplate[MatrixProduct]):
    """A schedule has a `Tile`'s fields; the `depth` summed at a time; and `row_parts` by `column_parts` tasks,
    ordered so that each thread takes its own rows if `by_rows`, and otherwise its own columns. Where the number of
    rows is open, a task has at most a `band` of tiles. With `amx`, its tile is an `AmxTile`.
    """

    @property
    def _is_interleaved(self) -> bool:
        """Whether the batch's left factors share lines of the cache, as a convolution's groups do."""
        op = self._usual
        return not op.right and op.batch.size > 1 and op.batch.strides[-1] < op.rows.strides[-1]

    @cached_property
    def _usual(self) -> MatrixProduct:
        return usual(self.op)

    def default(self) -> Schedule:
        return self._around(self._tiles()[0])

    def plain(self) -> Schedule:
        return self._around({"rows": 1, "vectors": min(4, ceil_div(self._usual.columns, self.cpu.lanes))})

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        tiles, panels = usual(self._counts(Tile.of(best, self.cpu)))
        tile = {name: value for name, value in best.items() if name in ("rows", "vectors", "amx")}
        others = [self._around(other, best["by_rows"]) for other in self._tiles()[:6] if other != tile]
        depths = self._depths()
        yield from others[:1]
        yield self._around(tile, not best["by_rows"])
        yield best | {"prefetch": not best["prefetch"]}
        yield from others[1:2]
        yield from (best | {"depth": depth} for depth in depths[::-1] if depth <= best["depth"] // 2 <= 2 * depth - 1)
        yield from (best | {"depth": depth} for depth in [more for more in depths if more >= 2 * best["depth"]][:1])
        yield from (
            best | {"row_parts": parts} for parts in nearby_parts(best["row_parts"], tiles) if "band" not in best
        )
        yield from (best | {"column_parts": parts} for parts in nearby_parts(best["column_parts"], panels))
        yield from others[2:]

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        matrices = weights.reshape(self.op.batch.size, self.op.depth.size, self.op.columns)
        return pack_panels(matrices, Tile.of(schedule, self.cpu).width)

    def routine(self, schedule: Schedule) -> Routine:
        op, code = self.op, Code()
        routine = self.reading(code, code.tensor(op.epilogue.arity), code.scratch, schedule)
        if op.right or op.arithmetic or is_open(op.depth.size) or len(op.depth.shape) > 1:
            return routine
        if not is_open(are_several := smaller(1, op.rows.size - 1)):
            return routine
        (tiled,), single = routine.phases, self._single_row(Tile.of(schedule, self.cpu))
        return Routine([tiled.only_if(are_several), single.only_if(1 - are_several)])

    def _single_row(self, tile: Tile) -> Phase:
        """As when a language model makes one token. Memory is at its fastest when it is read in several streams."""
        op, code, panels = self.op, Code(), self._counts(tile)[1]
        streams = max(count for count in range(1, _STREAMS + 1) if op.depth.size % count == 0)
        stretch, tasks = op.depth.size // streams, smaller(panels, 16 * THREADS)
        sums = code.reserve(tile.width)
        for panel in code.share(tasks, panels):
            total = code.variable(splat(0.0, tile.width))
            for step in code.loop(stretch):
                products = []
                for term in (code.let(step + stream * stretch) for stream in range(streams)):
                    line = code.at(code.weights + (panel * op.depth.size + term) * tile.width)
                    for start in range(0, tile.width, LINE):
                        code.prefetch(line + (start + _AHEAD), level=1)
                    factor = (code.tensor(op.epilogue.arity) + offset_in(op.depth, term)).load(tile.width, 0)
                    products.append(factor * line.load(tile.width))
                code.assign(total, reduce(operator.add, products) + total.load())
            code.store(sums, total.load())
            self._finish(code, sums, 0, 1, panel, tile)
        return code.phase(tasks)

    def reading(self, code: Code, left: Pointer, free: Pointer, schedule: Schedule) -> Routine:
        """With the left factor at `left`, and the scratch memory from `free` on."""
        if self.op.right is None:
            return Routine([self._multiplying(code, left, code.weights, schedule)], 4 * free.offset)
        tile = Tile.of(schedule, self.cpu)
        packed = self.op.batch.size * self._counts(tile)[1] * self.op.depth.size * tile.width
        phases = [Packing(self, self.op.right, tile).phase(free.offset), self._multiplying(code, left, free, schedule)]
        return Routine(phases, 4 * (free.offset + packed))

    def _multiplying(self, code: Code, left: Pointer, right: Pointer, schedule: Schedule) -> Phase:
        op, tile = self.op, Tile.of(schedule, self.cpu, self.op.arithmetic)
        if schedule.get("amx"):
            tile = AmxTile(tile.rows, tile.vectors, tile.lanes, row_stride=op.rows.strides[-1])
        walk, blocks = self._blocks(schedule, tile)
        split = Split.of(schedule, *self._counts(tile), op.batch.size, self.cpu.threads)
        pitch = odd_pitch(walk.size) if op.prologue else 0
        band, share = code.reserve(split.most_tiles * tile.rows * pitch), self._share(code, schedule, split, tile)
        left = code.at(left + offset_in(op.batch, share.batch))
        with tile.set_up(code, walk):
            for visit in self._visits(code, right, share, split, tile, walk.size, blocks):
                first, row = code.let(visit.block * walk.size), visit.row
                start, own = left + offset_in(op.depth, first), code.at(band + visit.number * (tile.rows * pitch))
                for _ in code.when(op.prologue is not None and code.below(visit.panel - share.first_panel, 1)):
                    self._make_rows(code, own, pitch, row, tile.rows, first, walk.size)
                for fitted in _fitted(code, visit.height, tile):
                    made = [own + below * pitch for below in range(fitted.rows)]
                    rows = made if op.prologue else self._starts(code, start, row, fitted, tile)
                    fitted.multiply(code, rows, walk, visit.right, visit.upcoming, visit.sums, adds=visit.block > 0)
                for _ in code.when(code.below(blocks - 2, visit.block)):
                    self._finish(code, visit.sums, share.batch * op.rows.size + row, visit.height, visit.panel, tile)
        return code.phase(op.batch.size * split.rows * split.columns)

    def _share(self, code: Code, schedule: Schedule, split: Split, tile: Tile) -> _Share:
        (tiles, panels), size, parts = self._counts(tile), self.op.batch.size, split.rows * split.columns
        batch, part = divide(code.task, size)[::-1] if self._is_interleaved else divide(code.task, parts)
        row_part, column_part = divide(part, split.columns) if schedule["by_rows"] else divide(part, split.rows)[::-1]
        batch, row_part, column_part = map(code.let, (batch, row_part, column_part))
        return _Share(batch, *code.part(row_part, split.rows, tiles), *code.part(column_part, split.columns, panels))

    def _visits(
        self, code: Code, right: Pointer, share: _Share, split: Split, tile: Tile, depth: Dim, blocks: Dim
    ) -> Iterator[_Visit]:
        """Loops over a task's blocks of this depth, within them its panels, and within them its tiles."""
        tiles, panels = self._counts(tile)
        block_size, tile_size = depth * tile.width, tile.rows * tile.width
        spacing = tile_size * smaller(1, blocks - 1)  # sums that are finished at once all have the same place
        sums = code.reserve(larger(tile_size, spacing * split.most_tiles * split.most_panels))
        right = code.at(right + (share.batch * panels + share.first_panel) * (blocks * block_size))
        fetching = share.tiles if is_open(tiles) else split.usual_tiles
        for block in code.loop(blocks):
            for panel in code.loop(share.panels):
                this = code.let(panel * blocks + block)
                wrapped = choose(code.below(block + 1, blocks), block + 1, share.panels * blocks)
                following = code.let(choose(code.below(panel + 1, share.panels), this + blocks, wrapped))
                for number in code.loop(share.tiles):
                    ahead = right + following * block_size
                    upcoming = (
                        None if self.op.warm else Upcoming.share(code, ahead, block_size, number, fetching, depth)
                    )
                    row, height = self._rows_of(code, share.first_tile + number, tile)
                    kept, own = code.at(sums + (panel * split.most_tiles + number) * spacing), right + this * block_size
                    yield _Visit(block, share.first_panel + panel, number, row, height, own, upcoming, kept)

    def _blocks(self, schedule: Schedule, tile: Tile) -> tuple[Axes, Dim]:
        """What is summed at a time, and how often. Few rows wait for the weights, and short blocks hide that better."""
        whole, rows = self.op.depth, self.op.rows.size
        if is_open(whole.size):
            return whole, 1
        long, walk = schedule["depth"], whole.blocks()[schedule["depth"]]
        shorter = [depth for depth in self._depths() if long % depth == 0 and depth * tile.width <= _SHORT_BLOCK]
        if not (is_open(rows) and shorter and len(whole.shape) == 1):
            return walk, whole.size // long
        short, are_many = shorter[-1], smaller(1, rows // _FEW_ROWS)
        blocks = whole.size // long * are_many + whole.size // short * (1 - are_many)
        return Axes((long * are_many + short * (1 - are_many),), walk.strides), blocks

    def _rows_of(self, code: Code, number: Expr, tile: Tile) -> tuple[Expr, Expr]:
        """A tile's first row and its height. The last overlaps, to be whole. Open rows are dealt out evenly."""
        rows = self.op.rows.size
        if not is_open(rows) or rows % tile.rows == 0:
            return code.let(least(number * tile.rows, rows - tile.rows)), tile.rows
        lowest, taller = divmod(rows, ceil_div(rows, tile.rows))
        return code.let(number * lowest + least(number, taller)), code.let(
            choose(code.below(number, taller), 1, 0) + lowest
        )

    def _starts(self, code: Code, start: Pointer, row: Expr, fitted: Tile, tile: Tile) -> list[Pointer]:
        if len(self.op.rows.shape) == 1 or self.op.rows.shape[-1] % tile.rows == 0:  # one register addresses them all
            first = code.at(start + offset_in(self.op.rows, row))
            return [first + below * self.op.rows.strides[-1] for below in range(fitted.rows)]
        return [code.at(start + offset_in(self.op.rows, row + below)) for below in range(fitted.rows)]

    def _make_rows(
        self, code: Code, target: Pointer, pitch: Dim, row: Expr, height: int, first: Expr, columns: Dim
    ) -> None:
        prologue = self.op.prologue
        assert prologue
        for below in code.loop(height):
            source = EpilogueRow.at(code, prologue, row + below, self.op.epilogue.arity)
            for column, lanes in code.vectors(columns, self.cpu.lanes, source.together):
                place = source.starts[0] + (first + column) * prologue.tensors[0].strides[-1]
                made = source.applied(load(place, lanes, prologue.tensors[0]), first + column)
                code.store(target + (below * pitch + column), made[0])

    def _finish(self, code: Code, sums: Pointer, row: Expr, height: Expr, panel: Expr, tile: Tile) -> None:
        for width in code.lengths(panel, tile.width, self.op.columns):
            for below in code.loop(height):
                output = EpilogueRow.at(code, self.op.epilogue, row + below)
                for column, lanes in code.vectors(width, tile.lanes, output.together):
                    total = (sums + (below * tile.width + column)).load(lanes)
                    output.finish(tile.result(total), panel * tile.width + column)

    def _counts(self, tile: Tile) -> tuple[Dim, Dim]:
        return ceil_div(self.op.rows.size, tile.rows), ceil_div(self.op.columns, tile.width)

    def _tiles(self) -> list[Schedule]:
        # Rows that are unevenly spaced need an address register each, and those 4 KB apart share one set of the cache.
        tall = len(self.op.rows.shape) == 1 and self._usual.rows.strides[0] % 512 != 0
        spare = 2 if isinstance(self.op.arithmetic, Bytes) and self.op.arithmetic.dot != "vnni" else 0
        rows = _ANY_ROWS if is_open(self.op.rows.size) else self.op.rows.size
        threads = ceil_div(self.cpu.threads, self._usual.batch.size)
        tiles = best_tiles(rows, self._usual.columns, self.cpu, 14 if tall else 8, spare, threads)
        if self.op.warm:
            tiles.sort(key=lambda tile: tile["vectors"] * self.cpu.lanes > _WIDEST_WARM_PANEL)
        return amx_tiles(self.op) + tiles

    def _depths(self) -> list[int]:
        """In rising order."""
        if is_open(self.op.depth.size):  # it is summed all at once
            return [usual(self.op.depth.size)]
        return sorted(depth for depth in self.op.depth.blocks() if depth >= min(32, self.op.depth.size))

    def _around(self, shape: Schedule, by_rows: bool | None = None) -> Schedule:
        """Completes a schedule so that what a task reads more than once stays in its core's cache."""
        op, cpu = self._usual, self.cpu
        tile, has_open_rows = Tile.of(shape, cpu), is_open(self.op.rows.size)
        tiles, panels = usual(self._counts(tile))
        fitting = [
            depth
            for depth in self._depths()
            if depth * tile.width <= cpu.cache // (6 if tiles > 1 or has_open_rows or op.warm else 64)
        ]
        depth = fitting[-1] if fitting else self._depths()[0]
        if by_rows is None:
            by_rows = op.rows.size >= op.columns or op.depth.size * op.columns <= cpu.cache // 4
        wanted = ceil_div(4 * cpu.threads, op.batch.size)
        row_parts = ceil_div(op.rows.size * depth, cpu.cache // 2)
        if self._is_interleaved:
            row_parts = max(row_parts, ceil_div(op.rows.size * op.rows.strides[-1], cpu.cache // 2))
        if by_rows:
            # Each task reads all of the right factor. If that is in the cache, small tasks cost nothing.
            row_parts *= 4 if op.depth.size * op.columns <= cpu.cache and wanted * row_parts > 1 else 1
            row_parts = even_parts(max(row_parts, wanted), tiles, cpu) if wanted * row_parts > 1 else 1
            column_parts = min(panels, ceil_div(wanted, row_parts))
        else:
            column_parts = panels if depth == op.depth.size else even_parts(wanted, panels, cpu)
            row_parts = min(tiles, max(row_parts, ceil_div(wanted, column_parts)))
        parts = {"row_parts": row_parts, "column_parts": column_parts, "by_rows": by_rows}
        if has_open_rows:
            in_cache = op.depth.size * op.columns <= cpu.cache // 4
            band = min(_LONGEST_BAND, cpu.cache // (8 if in_cache else 2) // depth) // tile.rows
            column_parts = 1 if in_cache else panels if depth == op.depth.size else even_parts(wanted, panels, cpu)
            parts = {
                "row_parts": ceil_div(wanted, column_parts),
                "column_parts": column_parts,
                "by_rows": True,
                "band": max(1, band),
            }
        return shape | {"prefetch": tile.gains_by_prefetching(depth), "depth": depth} | parts


def _fitted(code: Code, height: Expr, tile: Tile) -> Iterator[Tile]:
    """Branches on a tile's height, which must be known to keep its sums in registers."""
    for rows in [height] if isinstance(height, int) else range(tile.rows, 0, -1):
        for _ in code.when(isinstance(height, int) or tirx.EQ(integer(height), integer(rows))):
            yield replace(tile, rows=rows)
