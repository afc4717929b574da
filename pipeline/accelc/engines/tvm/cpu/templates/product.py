"""Matrix products: dense layers, attention, and the core of direct convolution."""

from collections.abc import Iterator
from math import prod

from accelc.runtime.tensors import Array

from ...ops import Factor, MatrixProduct
from ...search import Schedule
from ...shapes import Axes, ceil_div, dense_strides
from ...tir import Expr, divide, least, offset_of, splat, unravel
from .. import LINE
from ..code import Code, CpuTemplate, Phase, Pointer, Routine, choose
from ..epilogue import EpilogueRow
from ..tiles import Tile, Upcoming, best_tiles, even_parts, nearby_parts, pack_panels


class ProductTemplate(CpuTemplate[MatrixProduct]):
    """A schedule has a `Tile`'s fields; the `depth` summed at a time; and `row_parts` by `column_parts` tasks,
    ordered so that each thread takes its own rows if `by_rows`, and otherwise its own columns.
    """

    @property
    def _is_interleaved(self) -> bool:
        """Whether the batch's left factors share lines of the cache, as a convolution's groups do."""
        return not self.op.right and self.op.batch.size > 1 and self.op.batch.strides[-1] < self.op.rows.strides[-1]

    def default(self) -> Schedule:
        return self._around(self._tiles()[0])

    def plain(self) -> Schedule:
        return self._around({"rows": 1, "vectors": min(4, ceil_div(self.op.columns, self.cpu.lanes))})

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        tiles, panels = self._counts(Tile.of(best, self.cpu))
        tile = {"rows": best["rows"], "vectors": best["vectors"]}
        others = [self._around(other, best["by_rows"]) for other in self._tiles()[:6] if other != tile]
        depths = self._depths()
        yield from others[:1]
        yield self._around(tile, not best["by_rows"])
        yield best | {"prefetch": not best["prefetch"]}
        yield from others[1:2]
        yield from (best | {"depth": depth} for depth in depths[::-1] if depth <= best["depth"] // 2 <= 2 * depth - 1)
        yield from (best | {"depth": depth} for depth in [more for more in depths if more >= 2 * best["depth"]][:1])
        yield from (best | {"row_parts": parts} for parts in nearby_parts(best["row_parts"], tiles))
        yield from (best | {"column_parts": parts} for parts in nearby_parts(best["column_parts"], panels))
        yield from others[2:]

    def pack(self, weights: Array, schedule: Schedule) -> Array:
        matrices = weights.reshape(self.op.batch.size, self.op.depth.size, self.op.columns)
        return pack_panels(matrices, Tile.of(schedule, self.cpu).width)

    def routine(self, schedule: Schedule) -> Routine:
        code = Code()
        return self.reading(code, code.tensor(self.op.epilogue.arity), code.scratch, schedule)

    def reading(self, code: Code, left: Pointer, free: Pointer, schedule: Schedule) -> Routine:
        """With the left factor at `left`, and the scratch memory from `free` on."""
        if self.op.right is None:
            return Routine([self._multiplying(code, left, code.weights, schedule)], 4 * free.offset)
        tile = Tile.of(schedule, self.cpu)
        packed = self.op.batch.size * self._counts(tile)[1] * self.op.depth.size * tile.width
        phases = [self._packing(self.op.right, free.offset, tile), self._multiplying(code, left, free, schedule)]
        return Routine(phases, 4 * (free.offset + packed))

    def _multiplying(self, code: Code, left: Pointer, right: Pointer, schedule: Schedule) -> Phase:
        op, depth = self.op, schedule["depth"]
        tile = Tile.of(schedule, self.cpu, op.integers)
        tiles, panels = self._counts(tile)
        row_parts, column_parts = schedule["row_parts"], schedule["column_parts"]
        blocks, block_size, tile_size = op.depth.size // depth, depth * tile.width, tile.rows * tile.width
        walk = op.depth.blocks()[depth]
        most_tiles = ceil_div(tiles, row_parts)
        sums = code.reserve(tile_size * (most_tiles * ceil_div(panels, column_parts) if blocks > 1 else 1))

        parts = row_parts * column_parts
        batch, part = divide(code.task, op.batch.size)[::-1] if self._is_interleaved else divide(code.task, parts)
        row_part, column_part = divide(part, column_parts) if schedule["by_rows"] else divide(part, row_parts)[::-1]
        own_tiles, first_tile = code.part(row_part, row_parts, tiles)
        own_panels, first_panel = code.part(column_part, column_parts, panels)
        right = code.at(right + (batch * panels + first_panel) * (blocks * block_size))
        for block in code.loop(blocks):
            start = code.at(left + (_offset(op.batch, batch) + _offset(op.depth, block * depth)))
            for panel in code.loop(own_panels):
                this = code.let(panel * blocks + block)
                wrapped = choose(block + 1 < blocks, block + 1, own_panels * blocks)
                following = right + code.let(choose(panel + 1 < own_panels, this + blocks, wrapped)) * block_size
                for number in code.loop(own_tiles):
                    # The last tile overlaps the one before it, to be whole.
                    row = code.let(least((first_tile + number) * tile.rows, op.rows.size - tile.rows))
                    upcoming = Upcoming.share(code, following, block_size, number, tiles // row_parts, depth)
                    rows = self._starts(code, start, row, tile)
                    kept = code.at(sums + ((panel * most_tiles + number) * tile_size if blocks > 1 else 0))
                    tile.multiply(code, rows, walk, right + this * block_size, upcoming, kept, adds=block > 0)
                    for _ in code.when(block + 1 >= blocks):
                        self._finish(code, kept, batch * op.rows.size + row, first_panel + panel, tile)
        return code.phase(op.batch.size * parts)

    def _starts(self, code: Code, start: Pointer, row: Expr, tile: Tile) -> list[Pointer]:
        if len(self.op.rows.shape) == 1 or self.op.rows.shape[-1] % tile.rows == 0:  # one register addresses them all
            first = code.at(start + _offset(self.op.rows, row))
            return [first + below * self.op.rows.strides[-1] for below in range(tile.rows)]
        return [code.at(start + _offset(self.op.rows, row + below)) for below in range(tile.rows)]

    def _finish(self, code: Code, sums: Pointer, row: Expr, panel: Expr, tile: Tile) -> None:
        for width in code.lengths(panel, tile.width, self.op.columns):
            for below in code.loop(tile.rows):
                output = EpilogueRow.at(code, self.op.epilogue, row + below)
                for column, lanes in code.vectors(width, tile.lanes, output.together):
                    total = (sums + (below * tile.width + column)).load(lanes)
                    output.finish(tile.result(total), panel * tile.width + column)

    def _packing(self, right: Factor, start: int, tile: Tile) -> Phase:
        """Walks the depth in the order of the factor's memory, a few lines of the cache at a time."""
        panels, depth = self._counts(tile)[1], self.op.depth.size
        axes = zip(right.depth.shape, right.depth.strides, dense_strides(right.depth.shape), strict=True)
        (outer, *inner), (stride, *strides), (step, *steps) = zip(*sorted(axes, key=lambda a: -abs(a[1])), strict=True)
        band = ceil_div(2 * LINE, prod(inner))
        bands = ceil_div(outer, band)
        by_rows = abs(right.across) < abs(stride)
        grid = (self.op.batch.size, bands, panels) if by_rows else (self.op.batch.size, panels, bands)
        tasks = self.tasks_for(self.op.batch.size * panels * depth * tile.width, prod(grid))
        code = Code()
        for unit in code.share(tasks, prod(grid)):
            batch, *places = map(code.let, unravel(unit, grid))
            part, panel = places if by_rows else places[::-1]
            source = code.tensor(self.op.epilogue.arity + 1) + _offset(right.batch, batch)
            source = code.at(source + panel * tile.width * right.across)
            target = code.at(code.scratch + (start + (batch * panels + panel) * (depth * tile.width)))
            for width in code.lengths(panel, tile.width, self.op.columns):
                for column in range(0, tile.width, tile.lanes):
                    lanes = min(tile.lanes, width - column)
                    for k in code.loop(code.let(least(outer - part * band, band)), part * band):
                        for offset, line in code.walk(tuple(inner), tuple(strides), tuple(steps)):
                            place = code.at(target + ((k * step + line) * tile.width + column))
                            if lanes < tile.lanes:
                                code.store(place, splat(0.0, tile.lanes))
                            if lanes > 0:
                                first = source + (k * stride + offset + column * right.across)
                                code.store(place, first.load(lanes, right.across))
        return code.phase(tasks)

    def _counts(self, tile: Tile) -> tuple[int, int]:
        return ceil_div(self.op.rows.size, tile.rows), ceil_div(self.op.columns, tile.width)

    def _tiles(self) -> list[Schedule]:
        # Rows that are unevenly spaced need an address register each, and those 4 KB apart share one set of the cache.
        tall = len(self.op.rows.shape) == 1 and self.op.rows.strides[0] % 512 != 0
        spare = 2 if self.op.integers and self.op.integers.dot == "pairs" else 0
        return best_tiles(self.op.rows.size, self.op.columns, self.cpu, 14 if tall else 8, spare)

    def _depths(self) -> list[int]:
        """In rising order."""
        return sorted(depth for depth in self.op.depth.blocks() if depth >= min(32, self.op.depth.size))

    def _around(self, shape: Schedule, by_rows: bool | None = None) -> Schedule:
        """Completes a schedule so that what a task reads more than once stays in its core's cache."""
        op, cpu = self.op, self.cpu
        tile = Tile.of(shape, cpu)
        tiles, panels = self._counts(tile)
        fitting = [depth for depth in self._depths() if depth * tile.width <= cpu.cache // (6 if tiles > 1 else 64)]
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
        return shape | {"prefetch": tile.gains_by_prefetching(depth), "depth": depth} | parts


def _offset(axes: Axes, index: Expr) -> Expr:
    return offset_of(index, axes.shape, axes.strides)
