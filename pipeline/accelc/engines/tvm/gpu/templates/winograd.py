"""Winograd's convolution, as three kernels: one transforms patches, one multiplies, and one transforms back.

In a transform, each thread takes one channel of one patch. It then has dozens of loads under way at once in few
registers, and its neighbours take the neighbouring channels.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from accelc.runtime.kernels.recipes import Recipe

from ...ops import ACCESS_EFFORT, Convolution, Factor, MatrixProduct
from ...search import Schedule
from ...shapes import Axes, Dims, ceil_div, dense_strides
from ...sizes import is_open
from ...tir import Expr, all_of, clamp, splat, unravel, within
from ...winograd import dot, patch_grid, transform_inputs, transform_results, transforms
from .. import Gpu
from ..code import Code, GpuTemplate, Phase, choose
from ..epilogue import Output
from ..routines import Tensor
from ..tiling import launch_cycles
from .elementwise import kernel_over, points
from .product import PARTIAL_SUMS, ProductTemplate

_SIDES, _SIDES_IN_HALF = (2, 4), (2,)
"""Transformed weights stay in fp16, and larger squares would magnify their rounding errors. All else is in fp32."""
_FEWEST_CHANNELS = 16
_MOST_FLOATS = 2**25
"""In a scratch memory: the 128 MiB that any driver can bind. More patches go through in several rounds."""
_MOST_ROUNDS = 16
_INPUTS, _SUMS, _WEIGHTS = range(PARTIAL_SUMS + 1, PARTIAL_SUMS + 4)


@dataclass(frozen=True)
class WinogradTemplate(GpuTemplate[Convolution]):
    """A schedule is that of the product, whose batch is a patch's points, with the side as "winograd"."""

    side: int
    """Of a square of results."""

    @classmethod
    def all_for(cls, op: Convolution, gpu: Gpu) -> list["WinogradTemplate"]:
        if not op.suits_winograd or op.window.image[3] < _FEWEST_CHANNELS or is_open(*op.window.image):
            return []
        methods = (cls(op, gpu, side) for side in (_SIDES_IN_HALF if op.half else _SIDES))
        return [each for each in methods if each._rounds <= _MOST_ROUNDS and prod(each._weights) <= _MOST_FLOATS]

    def cycles(self) -> float:
        """An estimate for the default schedule."""
        gpu, inputs, sums = self.gpu, prod(self._inputs), prod(self._sums)
        kept = self.side**2 / self._points / (1 + self.op.half)  # the images' share of the memory that points take
        transforming = sum(launch_cycles(gpu, floats * (1 + kept)) for floats in (inputs, sums))
        weights = launch_cycles(gpu, prod(self._weights) * (1 + 9 / self._points)) if self.op.weights else 0
        return weights + self._rounds * (transforming + self._product.cycles(inputs))

    def default(self) -> Schedule:
        return {"winograd": self.side} | self._product.default()

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        return ({"winograd": self.side} | schedule for schedule in self._product.alternatives(best))

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        matrix = transforms(self.side).filters
        transformed = weights.reshape(1, 9, -1).astype(np.float32).mixed(np.kron(matrix, matrix))
        return self._product.pack(transformed.astype(weights.dtype), schedule)

    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        source, weights = tensors[self.op.epilogue.arity :]
        inputs, sums = Tensor.scratch(_INPUTS, prod(self._inputs)), Tensor.scratch(_SUMS, prod(self._sums))
        phases = []
        if self.op.weights:
            given, weights = weights, Tensor.scratch(_WEIGHTS, prod(self._weights))
            phases.append(self._packing(given, self.op.weights, weights))
        multiplying = self._product.phases(schedule, [sums, inputs, weights])
        for number in range(self._rounds):
            first = min(number * self._patches, prod(self._grid) - self._patches)  # the last overlaps, to be whole
            restoring = self._restoring(first, sums, Output(self.op.epilogue, tensors))
            phases += [self._transforming(first, source, inputs), *multiplying, restoring]
        return phases

    @property
    def _grid(self) -> Dims:
        return patch_grid(self.op, self.side)

    @property
    def _points(self) -> int:
        return (self.side + 2) ** 2

    @property
    def _rounds(self) -> int:
        return ceil_div(prod(self._grid), max(1, _MOST_FLOATS // (self._points * max(self._weights[1:]))))

    @property
    def _patches(self) -> int:
        """In a round."""
        return ceil_div(prod(self._grid), self._rounds)

    @property
    def _inputs(self) -> Dims:
        return self._points, self._patches, self.op.window.image[3]

    @property
    def _weights(self) -> Dims:
        return self._points, self.op.window.image[3], self.op.filters

    @property
    def _sums(self) -> Dims:
        return self._points, self._patches, self.op.filters

    @property
    def _product(self) -> ProductTemplate:
        def walks(shape: Dims) -> list[Axes]:
            return [Axes((size,), (stride,)) for size, stride in zip(shape, dense_strides(shape), strict=True)]

        batch, rows, depth = walks(self._inputs)
        matrices, terms, _ = walks(self._weights)
        right = Factor(matrices, terms, across=1) if self.op.weights else None
        epilogue = Output.into(Tensor.scratch(_SUMS, prod(self._sums)), self._sums).epilogue
        return ProductTemplate(MatrixProduct(batch, rows, depth, self.op.filters, epilogue, right), self.gpu)

    def _packing(self, source: Tensor, strides: Dims, target: Tensor) -> Phase:
        """Does what `pack` does, for weights that change."""
        grid, matrix = self._weights[1:], transforms(self.side).filters
        code = kernel_over(self.gpu, grid)
        for channel, column in points(code, grid):
            start = code.let(channel * strides[3] + column * strides[4])
            taps = [
                [code.load(source, start + (y * strides[1] + x * strides[2]))[0] for x in range(3)] for y in range(3)
            ]
            transformed = _both_ways(code, taps, lambda line: [dot(weights, line) for weights in matrix])
            _scatter(code, target, grid, channel, column, transformed)
        return code.phase(2 * ACCESS_EFFORT * prod(self._weights))

    def _transforming(self, first: int, source: Tensor, target: Tensor) -> Phase:
        """Padding reads the nearest pixel and drops it, so that no load waits behind a branch."""
        window, grid = self.op.window, self._inputs[1:]
        code = kernel_over(self.gpu, grid)
        for patch, channel in points(code, grid):
            image, *corner = unravel(code.let(first + patch), self._grid)
            start = code.let(image * window.strides[0] + channel)
            rows, columns = (self._reach(code, axis, corner[axis]) for axis in (0, 1))
            pixels = [
                [
                    code.let(
                        choose(all_of(has_row, has_column), code.load(source, start + down + across)[0], splat(0.0))
                    )
                    for across, has_column in columns
                ]
                for down, has_row in rows
            ]
            transformed = _both_ways(code, pixels, lambda line: transform_inputs(code, self.side, line))
            _scatter(code, target, grid, patch, channel, transformed)
        return code.phase(2 * ACCESS_EFFORT * prod(self._inputs))

    def _reach(self, code: Code, axis: int, patch: Expr) -> list[tuple[Expr, Expr]]:
        """The offset of each of a patch's rows or columns, and whether it lies in the image."""
        window, lines = self.op.window, []
        size, stride = window.image[1 + axis], window.strides[1 + axis]
        for step in range(-window.before[axis], self.side + 2 - window.before[axis]):
            place = code.let(patch * self.side + step)
            if step >= 0 and (self._grid[1 + axis] - 1) * self.side + step < size:
                lines.append((place * stride, True))
            else:
                lines.append((code.let(clamp(place, 0, size - 1) * stride), within(place, size)))
        return lines

    def _restoring(self, first: int, source: Tensor, output: Output) -> Phase:
        side, span, grid = self.side, self.side + 2, self._sums[1:]
        height, width = self.op.window.places
        code = kernel_over(self.gpu, grid)
        for patch, column in points(code, grid):
            image, down, across = unravel(code.let(first + patch), self._grid)
            start, top, left = map(code.let, (patch * grid[1] + column, down * side, across * side))
            sums = [
                [code.load(source, start + (y * span + x) * prod(grid))[0] for x in range(span)] for y in range(span)
            ]
            corner = code.let((image * height + top) * width + left)
            for y, line in enumerate(_both_ways(code, sums, lambda line: transform_results(code, side, line))):
                for x, result in enumerate(line):
                    has_row = y < (height % side or side) or top + y < height
                    has_column = x < (width % side or side) or left + x < width
                    for _ in code.when(all_of(has_row, has_column)):
                        output.row(code, corner + (y * width + x)).finish([result], column)
        return code.phase(2 * ACCESS_EFFORT * prod(self._sums))


_Square = Sequence[Sequence[Expr]]


def _both_ways(code: Code, square: _Square, transform: Callable[[Sequence[Expr]], Sequence[Expr]]) -> _Square:
    """Down its columns, and then along its rows."""
    for _ in range(2):
        square = [list(map(code.let, transform(line))) for line in zip(*square, strict=True)]
    return square


def _scatter(code: Code, target: Tensor, grid: Dims, row: Expr, column: Expr, square: _Square) -> None:
    """Each point goes into a matrix of its own, whose shape is `grid`."""
    start = code.let(row * grid[1] + column)
    for point, value in enumerate(value for line in square for value in line):
        code.store(target, start + point * prod(grid), [value])
