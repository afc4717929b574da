"""Winograd's convolution, with the transforms and the products of some patches in one task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from accelc.runtime.kernels.recipes import Recipe

from ...ops import Convolution
from ...search import Schedule
from ...shapes import Axes, Dims, ceil_div, round_up
from ...sizes import Dim, is_open, usual
from ...tir import Expr, clamp, divide, least, most, splat, unravel, within
from ...winograd import dot, patch_grid, transform_inputs, transform_results, transforms
from .. import LINE
from ..code import Code, CpuTemplate, Phase, Pointer, Routine, choose
from ..epilogue import EpilogueRow
from ..tiles import Split, Tile, Upcoming, best_tiles, even_parts, nearby_parts, pack_panels


def estimated_cycles(op: Convolution, lanes: int, side: int) -> float:
    """A rough cost that ranks the methods before any is measured. A side of 1 is direct convolution."""
    window, filters = op.window, op.filters
    channels, points = window.image[3], (side + 2) ** 2
    patches = prod(patch_grid(op, side))
    arithmetic = patches * points * channels * filters / (1.7 * lanes)
    fetching = points * channels * filters * 0.8
    transforming = patches * points * (channels + filters) * (7 + side) / lanes if side > 1 else 0
    packing = 0 if op.weights is None else fetching
    return float(max(arithmetic, fetching) + 0.3 * min(arithmetic, fetching) + transforming + packing)


@dataclass(frozen=True)
class WinogradTemplate(CpuTemplate[Convolution]):
    """A schedule has a `Tile`'s fields, and `row_parts` by `column_parts` tasks.

    With one column part, each task transforms its own patches, which thus never leave its cache. With more, which
    suits large weights, a phase before transforms them all.
    """

    side: int
    """Of a square of results."""

    @property
    def _grid(self) -> Dims:
        return patch_grid(self.op, self.side)

    @property
    def _patches(self) -> Dim:
        return prod(self._grid)

    @property
    def _channels(self) -> int:
        return int(self.op.window.image[3])

    def default(self) -> Schedule:
        return self._around(self._tiles()[0])

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        tiles, panels = usual(self._counts(Tile.of(best, self.cpu)))
        tile, alone = {"rows": best["rows"], "vectors": best["vectors"]}, best["column_parts"] == 1
        others = [self._around(other, alone) for other in self._tiles()[:6] if other != tile]
        yield self._around(tile, not alone)
        yield from others[:2]
        yield from (best | {"row_parts": parts} for parts in nearby_parts(best["row_parts"], tiles))
        yield from (best | {"column_parts": parts} for parts in nearby_parts(best["column_parts"], panels))
        yield best | {"prefetch": not best["prefetch"]}
        yield from others[2:]

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        """To the axes (panel, point, channel, filter)."""
        matrix = transforms(self.side).filters
        panels = pack_panels(weights.reshape(1, 9 * self._channels, self.op.filters), Tile.of(schedule, self.cpu).width)
        return panels.reshape(panels.shape[1], 9, -1).mixed(np.kron(matrix, matrix))

    def routine(self, schedule: Schedule) -> Routine:
        tile, points, channels = Tile.of(schedule, self.cpu), (self.side + 2) ** 2, self._channels
        tiles, panels = self._counts(tile)
        alone = schedule["column_parts"] == 1
        split = Split.of(schedule, tiles, panels, 1, self.cpu.threads, by_columns=not alone)
        row_parts, column_parts, tallest = split.rows, split.columns, split.most_tiles * tile.rows
        # Inputs and sums have the axes (point, patch, channel).
        patch_row = round_up(channels, LINE) + LINE * (channels % 256 == 0)
        input_plane = _plane((tallest if alone else most(self._patches, tile.rows)) * patch_row)
        sum_plane = _plane(tallest * tile.width)
        block = channels * tile.width
        shared = 0 if alone else points * input_plane
        before = [] if self.op.weights is None else [self._packing(self.op.weights, shared, tile)]
        scratch = 4 * (shared + len(before) * panels * points * block)

        code = Code()
        packed = code.scratch + shared if before else code.weights
        by_rows = schedule["row_parts"] >= self.cpu.threads or is_open(tiles)
        row_part, column_part = divide(code.task, column_parts) if by_rows else divide(code.task, row_parts)[::-1]
        own_tiles, first_tile = code.part(row_part, row_parts, tiles)
        own_panels, first_panel = code.part(column_part, column_parts, panels)
        # The last tile overlaps the one before it, to be whole. If there is none, its last rows are multiplied in vain.
        first = code.let(least(first_tile * tile.rows, most(self._patches - tile.rows, 0)))
        count = code.let(least((first_tile + own_tiles) * tile.rows, self._patches) - first)
        if alone:
            transformed = code.reserve(points * input_plane)
            for patch in code.loop(count):
                self._transform(code, first + patch, transformed + patch * patch_row, input_plane)
        else:
            transformed = code.at(code.scratch + first * patch_row)
        products = code.reserve(points * sum_plane)
        fetching = own_tiles if is_open(tiles) else split.usual_tiles
        for panel in code.loop(own_panels, first_panel):
            for point in code.loop(points):
                weights = code.at(packed + (panel * points + point) * block)
                for number in code.loop(own_tiles):
                    row = code.let(least(number * tile.rows, most(count - tile.rows, 0)))
                    start = code.at(transformed + (point * input_plane + row * patch_row))
                    rows = [start + below * patch_row for below in range(tile.rows)]
                    upcoming = Upcoming.share(code, weights + block, block, number, fetching, channels)
                    target = products + (point * sum_plane + row * tile.width)
                    tile.multiply(code, rows, Axes((channels,), (1,)), weights, upcoming, target)
            for width in code.lengths(panel, tile.width, self.op.filters):
                for patch in code.loop(count):
                    source = products + patch * tile.width
                    self._restore(code, first + patch, source, sum_plane, panel * tile.width, width)
        multiplying = code.phase(row_parts * column_parts)
        if alone:
            return Routine([*before, multiplying], scratch)

        code = Code()
        tasks = self.tasks_for(self._patches * points * channels, self._patches)
        for patch in code.share(tasks, self._patches):
            self._transform(code, patch, code.scratch + patch * patch_row, input_plane)
        return Routine([*before, code.phase(tasks), multiplying], scratch)

    def _packing(self, strides: Dims, start: Dim, tile: Tile) -> Phase:
        """Does what `pack` does, into the scratch memory from `start` on."""
        _, down, across, channel_stride, filter_stride = strides
        span, panels, block = self.side + 2, self._counts(tile)[1], self._channels * tile.width
        units, matrix = panels * self._channels, transforms(self.side).filters
        tasks = self.tasks_for(panels * span**2 * block, units)
        code = Code()
        taps = code.reserve(9 * tile.width)
        half_done = code.reserve(3 * span * tile.width)
        for unit in code.share(tasks, units):
            panel, channel = divide(unit, self._channels)
            source = code.tensor(self.op.epilogue.arity + 1) + channel * channel_stride
            source = code.at(source + panel * tile.width * filter_stride)
            target = code.at(code.scratch + (start + panel * span**2 * block + channel * tile.width))
            for width in code.lengths(panel, tile.width, self.op.filters):
                for column in range(width - width % tile.lanes, tile.width, tile.lanes):
                    for tap in code.loop(9):
                        code.store(taps + (tap * tile.width + column), splat(0.0, tile.lanes))
                for column, lanes in code.vectors(width, tile.lanes):
                    for offset, tap in code.walk((3, 3), (down, across), (3 * tile.width, tile.width)):
                        value = (source + (offset + column * filter_stride)).load(lanes, filter_stride)
                        code.store(taps + (tap + column), value)
            for (place,) in code.walk((3 * tile.vectors,), (tile.lanes,)):
                above = _loaded(code, taps, [3 * y * tile.width + place for y in range(3)], tile.lanes)
                for y, value in enumerate(dot(weights, above) for weights in matrix):
                    code.store(half_done + (3 * y * tile.width + place), value)
            steps = (3 * tile.width, tile.lanes), (span * block, tile.lanes)
            for place, point in code.walk((span, tile.vectors), *steps):
                row = _loaded(code, half_done, [x * tile.width + place for x in range(3)], tile.lanes)
                for x, value in enumerate(dot(weights, row) for weights in matrix):
                    code.store(target + (x * block + point), value)
        return code.phase(tasks)

    def _transform(self, code: Code, patch: Expr, target: Pointer, plane: Dim) -> None:
        window, span, lanes = self.op.window, self.side + 2, self.cpu.lanes
        _, height, width, channels = window.image
        image, down, across = unravel(patch, self._grid)
        top, left = code.let(down * self.side - window.before[0]), code.let(across * self.side - window.before[1])
        source, target = code.tensor(self.op.epilogue.arity) + image * window.strides[0], code.at(target)
        lines = [code.at(source + clamp(top + y, 0, height - 1) * window.strides[1]) for y in range(span)]
        vectors = ceil_div(channels, lanes)
        half_done = code.reserve(span * span * lanes)
        zeros = splat(0.0, lanes)
        for vector in code.loop(vectors):
            channel = code.let(least(vector * lanes, channels - lanes))  # the last overlaps, to be whole
            for x in code.loop(span):
                offset = code.let(clamp(left + x, 0, width - 1) * window.strides[2] + channel)
                column = [(line + offset).load(lanes) for line in lines]
                column = [code.let(choose(within(top + y, height), value, zeros)) for y, value in enumerate(column)]
                for y, value in enumerate(transform_inputs(code, self.side, column)):
                    code.store(half_done + (y * span + x) * lanes, choose(within(left + x, width), value, zeros))
            for y in code.loop(span):
                row = _loaded(code, half_done, [(y * span + x) * lanes for x in range(span)], lanes)
                for x, value in enumerate(transform_inputs(code, self.side, row)):
                    code.store(target + ((y * span + x) * plane + channel), value)

    def _restore(self, code: Code, patch: Expr, source: Pointer, plane: int, first: Expr, filters: int) -> None:
        """Transforms a patch's sums for `filters` filters, from `first` on, and finishes the results."""
        span, side, lanes = self.side + 2, self.side, self.cpu.lanes
        height, width = self.op.window.places
        image, down, across = unravel(patch, self._grid)
        top, left, source = code.let(down * side), code.let(across * side), code.at(source)
        vectors = ceil_div(filters, lanes)
        pixel = vectors * lanes
        half_done, done = code.reserve(side * span * pixel), code.reserve(side * pixel)
        for x in code.loop(span):
            for vector in code.loop(vectors):
                column = _loaded(code, source, [(y * span + x) * plane + vector * lanes for y in range(span)], lanes)
                for y, value in enumerate(transform_results(code, side, column)):
                    code.store(half_done + ((y * span + x) * pixel + vector * lanes), value)
        for y in code.loop(code.let(least(height - top, side)) if height % side else side):
            for vector in code.loop(vectors):
                row = _loaded(code, half_done, [(y * span + x) * pixel + vector * lanes for x in range(span)], lanes)
                for x, value in enumerate(transform_results(code, side, row)):
                    code.store(done + (x * pixel + vector * lanes), value)
            for x in code.loop(code.let(least(width - left, side)) if width % side else side):
                output = EpilogueRow.at(code, self.op.epilogue, (image * height + top + y) * width + left + x)
                for place, length in code.vectors(filters, lanes, output.together):
                    output.finish((done + (x * pixel + place)).load(length), first + place)

    def _tiles(self) -> list[Schedule]:
        return best_tiles(usual(self._patches), self.op.filters, self.cpu, threads=self.cpu.threads)

    def _counts(self, tile: Tile) -> tuple[Dim, int]:
        return ceil_div(self._patches, tile.rows), ceil_div(self.op.filters, tile.width)

    def _around(self, shape: Schedule, alone: bool | None = None) -> Schedule:
        """Completes a schedule so that a task's patches stay in the cache, but are enough to repay reading weights."""
        tile = Tile.of(shape, self.cpu)
        tiles, panels = usual(self._counts(tile))
        points = (self.side + 2) ** 2
        weights = points * self._channels * self.op.filters
        fitting = self.cpu.cache // 4 // (points * (self._channels + tile.width))
        patches = max(fitting, tile.rows) if weights <= 0.6 * self.cpu.cache else max(2 * fitting, 32)
        row_parts = min(tiles, max(ceil_div(self.cpu.threads, panels), usual(self._patches) // patches))
        if alone is None:
            alone = usual(self._patches) >= self.cpu.threads * (20 if weights <= 4 * self.cpu.cache else 32)
        if alone or panels == 1:
            row_parts, panels = even_parts(row_parts, tiles, self.cpu), 1
        parts = {"row_parts": row_parts, "column_parts": panels}
        return {"winograd": self.side} | shape | {"prefetch": tile.gains_by_prefetching(self._channels)} | parts


def _plane(floats: Dim) -> Dim:
    """An odd number of cache lines, so that a patch's points fall into different sets of the cache."""
    return (ceil_div(floats, LINE) // 2 * 2 + 1) * LINE


def _loaded(code: Code, start: Pointer, offsets: Sequence[Expr], lanes: int) -> list[Expr]:
    return [code.let((start + offset).load(lanes)) for offset in offsets]
