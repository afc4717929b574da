"""Matrix products: dense layers, and the core of convolution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from accelc.runtime.tensors import Array

from ...ops import ACCESS_EFFORT, MatrixProduct, Reduce
from ...search import Schedule
from ...shapes import Axes, ceil_div, dense_strides, round_up
from ...tir import Expr, Variable, divide, splat, unravel
from .. import VECTOR, Gpu
from ..code import Code, GpuTemplate, Phase, Shared
from ..epilogue import Output
from ..factors import Matrices, Panel, multiply_quad
from ..routines import Tensor
from ..tiling import PLAIN, Extent, Tiling, best_tilings, launch_cycles
from .reductions import ReduceTemplate

_WAVE_DOWN, _WAVE_ACROSS = 4, 8
"""A wave that covers a squarer part of the tile reads less of shared memory."""
PARTIAL_SUMS = 0
"""The number of the scratch memory that a product takes for itself."""


class ProductTemplate(GpuTemplate[MatrixProduct]):
    """A schedule is a `Tiling`."""

    @property
    def extent(self) -> Extent:
        return Extent(self.op.batch.size, self.op.rows.size, self.op.columns, self.op.depth.size)

    def cycles(self, left_floats: int) -> float:
        """An estimate for the default schedule, with a left factor that takes so much memory."""
        extent, gpu = self.extent, self.gpu
        floats = left_floats + extent.batch * (extent.rows + extent.depth) * extent.columns
        return launch_cycles(gpu, floats / (1 + self.op.half), best_tilings(extent, gpu)[0].cycles(extent, gpu))

    def default(self) -> Schedule:
        return best_tilings(self.extent, self.gpu)[0].schedule

    def plain(self) -> Schedule:
        return PLAIN.schedule

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        extent, gpu = self.extent, self.gpu
        others, near = (
            best_tilings(extent, gpu),
            (each for each in Tiling.of(best).neighbours() if each.fits(extent, gpu)),
        )
        near_ones = sorted(near, key=lambda tiling: tiling.cycles(extent, gpu))
        return (tiling.schedule for tiling in (*others[:4], *near_ones, *others[4:12]))

    def pack(self, weights: Array, schedule: Schedule) -> Array:
        """Rows of whole vectors, the same for every schedule, so that all architectures share them."""
        matrices = weights.reshape(self.op.batch.size, self.op.depth.size, self.op.columns)
        return np.pad(matrices, ((0, 0), (0, 0), (0, -self.op.columns % VECTOR)))

    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        op = self.op
        return self.reading(Matrices(tensors[op.epilogue.arity], op.batch, op.rows, op.depth), schedule, tensors)

    def reading(self, left: Matrices, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        """With this left factor. The last of `tensors` is the right one."""
        op, tiling, extent, right = self.op, Tiling.of(schedule), self.extent, self._right(tensors[-1])
        if tiling.splits == 1:
            return [_Multiplier(self.gpu, tiling, extent, left, right).phase(Output(op.epilogue, tensors))]
        shape = (tiling.splits, *op.epilogue.shape)
        partial = Tensor.scratch(PARTIAL_SUMS, prod(shape))
        apart, *strides = dense_strides(shape)
        adding = ReduceTemplate(Reduce("sum", tuple(strides), Axes(shape[:1], (apart,)), op.epilogue), self.gpu)
        multiplying = _Multiplier(self.gpu, tiling, extent, left, right).phase(Output.into(partial, shape))
        return [multiplying, *adding.phases({}, [*tensors[: op.epilogue.arity], partial])]

    def _right(self, tensor: Tensor) -> Matrices:
        if factor := self.op.right:
            return Matrices(tensor, factor.batch, Axes((self.op.columns,), (factor.across,)), factor.depth)
        shape = (self.op.batch.size, self.op.depth.size, round_up(self.op.columns, VECTOR))
        batch, depth, columns = (Axes((size,), (step,)) for size, step in zip(shape, dense_strides(shape), strict=True))
        return Matrices(tensor, batch, columns, depth)


@dataclass
class _Multiplier:
    gpu: Gpu
    tiling: Tiling
    extent: Extent
    left: Matrices
    right: Matrices

    def phase(self, output: Output) -> Phase:
        """The output's rows are those of each split's batch in turn."""
        tiling, extent = self.tiling, self.extent
        grid = tiling.grid(extent)
        code = Code(self.gpu, prod(grid), tiling.threads)
        split, batch, tall, wide = map(code.let, unravel(code.group, grid))
        top, edge = code.let(tall * tiling.height), code.let(wide * tiling.width)
        rows_in_fours = not self.left.lies_by_depth and tiling.rows % VECTOR == 0
        left = Panel(code, self.left, batch, top, tiling.height, tiling.depth, rows_in_fours)
        right = Panel(code, self.right, batch, edge, tiling.width, tiling.depth, in_fours=True)
        shared = code.shared(tiling.shared_vectors, VECTOR)
        place = part, down, across = self._place(code)
        sums = self._sums(code, left, right, shared, split, place)

        rows, columns = (
            left.indices(down, tiling.down, tiling.rows),
            right.indices(across, tiling.across, tiling.columns),
        )
        results = [
            (
                row,
                [
                    (columns[at], [total.load() for total in line[at : at + VECTOR]])
                    for at in range(0, len(line), VECTOR)
                ],
            )
            for row, line in zip(rows, sums, strict=True)
        ]
        for row, vectors in results if tiling.slices == 1 else self._added_up(code, shared, part, results):
            for _ in code.when(extent.rows % tiling.height == 0 or top + row < extent.rows):
                target = output.row(code, (split * extent.batch + batch) * extent.rows + top + row)
                for column, values in vectors:
                    target.finish(values, code.let(edge + column), tiling.width)
        work = tiling.height * tiling.width + ACCESS_EFFORT / VECTOR * (tiling.height + tiling.width)
        return code.phase(prod(grid) * work * (tiling.steps(extent) * tiling.depth + ACCESS_EFFORT))

    def _place(self, code: Code) -> tuple[Expr, ...]:
        """A thread's slice, and its place down and across the tile."""
        tiling = self.tiling
        tall, wide = min(tiling.down, _WAVE_DOWN), min(tiling.across, _WAVE_ACROSS)
        part, y, x, down, across = unravel(
            code.thread, (tiling.slices, tiling.down // tall, tiling.across // wide, tall, wide)
        )
        return tuple(map(code.let, (part, y * tall + down, x * wide + across)))

    def _sums(
        self, code: Code, left: Panel, right: Panel, shared: Shared, split: Expr, place: Sequence[Expr]
    ) -> list[list[Variable]]:
        """While one step is multiplied, the next is on its way into registers."""
        tiling, steps, (part, down, across) = self.tiling, self.tiling.steps(self.extent), place
        overhangs = tiling.splits * steps * tiling.depth > self.extent.depth
        quads = tiling.depth // (VECTOR * tiling.slices)
        sums = [[code.variable(splat(0.0)) for _ in range(tiling.columns)] for _ in range(tiling.rows)]

        def fetch(step: Expr) -> None:
            first = code.let((split * steps + step) * tiling.depth)
            left.fetch(first, overhangs)
            right.fetch(first, overhangs)

        fetch(0)
        for step in code.loop(steps):
            left_start = code.let(divide(step, tiling.buffers)[1] * sum(tiling.staged))
            right_start = left_start + tiling.staged[0]
            left.put(shared, left_start)
            right.put(shared, right_start)
            code.barrier()
            for _ in code.when(step + 1 < steps):
                fetch(step + 1)
            for quad in range(quads):
                lefts = left.read(shared, left_start, part * quads + quad, down, tiling.down, tiling.rows)
                rights = right.read(shared, right_start, part * quads + quad, across, tiling.across, tiling.columns)
                multiply_quad(code, lefts, rights, sums)
            if tiling.buffers == 1 and steps > 1:
                code.barrier()
        return sums

    def _added_up(self, code: Code, shared: Shared, part: Expr, results: Sequence["_Row"]) -> Iterator["_Row"]:
        """Each slice posts its sums, and all threads share the adding and the epilogue."""
        tiling, across = self.tiling, self.tiling.width // VECTOR
        count = tiling.height * across
        code.barrier()
        for row, vectors in results:
            for column, values in vectors:
                shared.store(part * count + row * across + divide(column, VECTOR)[0], values)
        code.barrier()
        for number in code.loop(ceil_div(count, code.threads)):
            index = code.let(number * code.threads + code.thread)
            for _ in code.when(count % code.threads == 0 or index < count):
                totals = [code.variable(value) for value in shared.load(index)]
                for other in code.loop(tiling.slices - 1, 1):
                    for total, value in zip(totals, shared.load(other * count + index), strict=True):
                        code.assign(total, total.load() + value)
                row, column = divide(index, across)
                yield row, [(column * VECTOR, [total.load() for total in totals])]


_Row = tuple[Expr, Sequence[tuple[Expr, Sequence[Expr]]]]
"""A row of a tile, and some vectors of its results with their columns."""
