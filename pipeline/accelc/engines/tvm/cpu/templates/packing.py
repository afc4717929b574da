"""Lays a right factor that is not constant out in panels, in each call."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ...ops import Bf16, Factor, MatrixProduct
from ...shapes import Axes, ceil_div, dense_strides
from ...sizes import Dim, is_open, usual
from ...tir import Expr, least, offset_in, offset_of, splat, unravel
from .. import LINE
from ..bf16 import as_words, rounded_words
from ..code import Code, CpuTemplate, Phase, Pointer
from ..tiles import Tile

_BAND = 2 * LINE


@dataclass(frozen=True)
class Packing:
    """Walks the depth in the order of the factor's memory, a few lines of the cache at a time."""

    template: CpuTemplate[MatrixProduct]
    right: Factor
    tile: Tile

    @property
    def _walk(self) -> tuple[Axes, tuple[Dim, ...]]:
        """The depth's axes as they lie in the factor, and their strides in a panel, in lines."""
        depth = self.right.depth
        axes = zip(depth.shape, depth.strides, dense_strides(depth.shape), strict=True)
        shape, strides, steps = zip(*sorted(axes, key=lambda axis: -abs(usual(axis[1]))), strict=True)
        return Axes(shape, strides), steps

    @property
    def _terms(self) -> int:
        return 2 if isinstance(self.template.op.arithmetic, Bf16) else 1

    @property
    def _is_turned(self) -> bool:
        """Whether each column is contiguous, so that whole squares can be transposed in registers."""
        op, walk = self.template.op, self._walk[0]
        are_whole = not (op.depth.size % _BAND or op.columns % self.tile.lanes)
        return are_whole and Axes.of(walk.shape, walk.strides).strides == (self._terms,)

    def phase(self, start: Dim) -> Phase:
        """Into the scratch memory from `start` on."""
        op, right, tile, (walk, _) = self.template.op, self.right, self.tile, self._walk
        panels, depth = ceil_div(op.columns, tile.width), op.depth.size
        band = ceil_div(_BAND, usual(prod(walk.shape[1:])))
        bands = depth // _BAND if self._is_turned else ceil_div(walk.shape[0], band)
        by_rows = abs(usual(right.across)) < abs(usual(walk.strides[0]))
        grid = (op.batch.size, bands, panels) if by_rows else (op.batch.size, panels, bands)
        tasks = self.template.tasks_for(op.batch.size * panels * depth * tile.width, prod(grid))
        code = Code()
        for unit in code.share(tasks, prod(grid)):
            batch, *places = map(code.let, unravel(unit, grid))
            part, panel = places if by_rows else places[::-1]
            source = code.tensor(op.epilogue.arity + 1) + offset_in(right.batch, batch)
            source = code.at(source + panel * tile.width * right.across)
            target = code.at(code.scratch + (start + (batch * panels + panel) * (depth * tile.width)))
            for width in code.lengths(panel, tile.width, op.columns):
                if self._is_turned:
                    self._transpose(code, source, target, part * _BAND, width)
                else:
                    self._gather(code, source, target, part * band, band, width)
        return code.phase(tasks)

    def _gather(self, code: Code, source: Pointer, target: Pointer, first: Expr, band: int, width: Dim) -> None:
        tile, across, (walk, steps) = self.tile, self.right.across, self._walk
        arithmetic = self.template.op.arithmetic
        for column, lanes, clears in _columns(code, width, tile):
            for k in code.loop(code.let(least(walk.shape[0] - first, band)), first):
                for offset, line in code.walk(walk.shape[1:], walk.strides[1:], steps[1:]):
                    place = code.at(target + ((k * steps[0] + line) * tile.width + column))
                    if clears:
                        code.store(place, splat(0.0, tile.lanes))
                    if lanes > 0:
                        start = source + (k * walk.strides[0] + offset + column * across)
                        words = start.load(lanes, across)
                        if isinstance(arithmetic, Bf16):
                            words = as_words(code, words, (start + arithmetic.apart).load(lanes, across))
                        code.store(place, words)

    def _transpose(self, code: Code, source: Pointer, target: Pointer, first: Expr, width: Dim) -> None:
        tile, lanes, (walk, steps) = self.tile, self.tile.lanes, self._walk
        for vector in code.loop(tile.vectors):
            is_inside = code.below(vector * lanes, width) if width != tile.width else True
            for square in code.loop(_BAND // lanes):
                top = code.let(first + square * lanes)
                lines = (offset_of(top + k, walk.shape, steps) for k in range(lanes))
                places = [code.at(target + (line * tile.width + vector * lanes)) for line in lines]
                for place in places if width != tile.width else ():
                    code.store(place, splat(0.0, lanes))
                for _ in code.when(is_inside):
                    start = code.at(source + (vector * lanes * self.right.across + top * self._terms))
                    columns = ((start + lane * self.right.across).load(lanes * self._terms) for lane in range(lanes))
                    words = [code.let(rounded_words(code, each) if self._terms > 1 else each) for each in columns]
                    for place, line in zip(places, code.transposed(words), strict=True):
                        code.store(place, line)


def _columns(code: Code, width: Dim, tile: Tile) -> Iterator[tuple[Expr, int, bool]]:
    """Each vector's start, how many of its lanes to copy, and whether to fill it with zeros first."""
    for column in range(0, tile.width, tile.lanes):
        lanes = 0 if is_open(width) else min(tile.lanes, width - column)
        yield column, lanes, lanes < tile.lanes
    if is_open(width):
        yield from ((column, lanes, False) for column, lanes in code.vectors(width, tile.lanes))
