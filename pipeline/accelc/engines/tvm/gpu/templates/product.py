"""Matrix products: dense layers, and the core of convolution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from accelc.runtime.kernels.recipes import Recipe

from ...ops import ACCESS_EFFORT, MatrixProduct, Reduce
from ...search import Schedule
from ...shapes import Axes, ceil_div, dense_strides, round_up
from ...sizes import bounds, is_open, usual
from ...tir import Expr, divide, offset_in, splat, unravel
from .. import VECTOR, Gpu
from ..code import Code, GpuTemplate, Phase, Shared
from ..epilogue import Output
from ..factors import Matrices, Panel, ResultRow, multiply_quad
from ..fragments import WaveSums
from ..matrix_units import UnitTiling, best_unit_tilings
from ..routines import Tensor
from ..tiling import PLAIN, Extent, Tiling, best_tilings, launch_cycles
from .few_rows import by_rows, row_by_row
from .reductions import ReduceTemplate

_WAVE_DOWN, _WAVE_ACROSS = 4, 8
"""A wave that covers a squarer part of the tile reads less of shared memory."""
_FEWEST_OPEN_ROWS = 32
PARTIAL_SUMS = 0
"""The number of the scratch memory that a product takes for itself."""


class ProductTemplate(GpuTemplate[MatrixProduct]):
    """A schedule is a `Tiling`."""

    @property
    def extent(self) -> Extent:
        """For the cost model. Open rows are taken to be enough for a group, whatever the example had."""
        extent = usual(self._open_extent)
        return replace(extent, rows=max(extent.rows, _FEWEST_OPEN_ROWS)) if is_open(self.op.rows.size) else extent

    @property
    def _open_extent(self) -> Extent:
        return Extent(self.op.batch.size, self.op.rows.size, self.op.columns, self.op.depth.size)

    def cycles(self, left_floats: int) -> float:
        """An estimate for the default schedule, with a left factor that takes so much memory."""
        extent, gpu = self.extent, self.gpu
        floats = left_floats + extent.batch * (extent.rows + extent.depth) * extent.columns
        return launch_cycles(gpu, floats / (1 + self.op.half), self.tilings[0].cycles(extent, gpu))

    @property
    def tilings(self) -> list[Tiling]:
        """The likeliest to be fastest first. The best without matrix units comes early, since some cards fake them."""
        extent, gpu = self.extent, self.gpu
        ordinary, with_units = best_tilings(extent, gpu), best_unit_tilings(extent, gpu) if self.op.half else []
        if with_units and with_units[0].cycles(extent, gpu) <= ordinary[0].cycles(extent, gpu):
            return [*with_units[:3], ordinary[0], *with_units[3:]]
        return [*ordinary[:3], *with_units[:1], *ordinary[3:]]

    def default(self) -> Schedule:
        return self.tilings[0].schedule

    def plain(self) -> Schedule:
        return PLAIN.schedule

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        extent, gpu = self.extent, self.gpu
        others, near = self.tilings, (each for each in _tiling_of(best).neighbours() if each.fits(extent, gpu))
        near_ones = sorted(near, key=lambda tiling: tiling.cycles(extent, gpu))
        return (tiling.schedule for tiling in (*others[:4], *near_ones, *others[4:12]))

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        """Rows of whole vectors, the same for every schedule."""
        matrices = weights.reshape(self.op.batch.size, self.op.depth.size, self.op.columns)
        return matrices.padded(2, VECTOR)

    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        op, left = self.op, tensors[self.op.epilogue.arity]
        in_tiles = partial(self.reading, Matrices(left, op.batch, op.rows, op.depth), schedule, tensors)
        if op.right or not is_open(op.rows.size):  # for a fixed number of rows, the search finds tiles that suit it
            return in_tiles()

        def share(code: Code, start: Expr, column: Expr, term: Expr) -> list[Expr]:
            (factor,) = code.load(left, start + offset_in(op.depth, term))
            return [
                factor * each for each in code.load(tensors[-1], term * round_up(op.columns, VECTOR) + column, VECTOR)
            ]

        output = Output(op.epilogue, tensors)
        return by_rows(
            partial(row_by_row, self.gpu, op.rows, op.columns, op.depth.size, share, output), in_tiles, op.rows.size
        )

    def reading(self, left: Matrices, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        """With this left factor. The last of `tensors` is the right one."""
        op, tiling, extent, right = self.op, _tiling_of(schedule), self._open_extent, self._right(tensors[-1])
        if isinstance(tiling, UnitTiling) and not left.tensor.dtype == right.tensor.dtype == "float16":
            tiling = best_tilings(self.extent, self.gpu)[0]
        if tiling.splits == 1:
            return [_Multiplier(self.gpu, tiling, extent, left, right).phase(Output(op.epilogue, tensors))]
        shape = (tiling.splits, *op.epilogue.shape)
        sums = Tensor.scratch(PARTIAL_SUMS, prod(shape))
        apart, *strides = dense_strides(shape)
        adding = ReduceTemplate(Reduce("sum", tuple(strides), Axes(shape[:1], (apart,)), op.epilogue), self.gpu)
        multiplying = _Multiplier(self.gpu, tiling, extent, left, right).phase(Output.into(sums, shape))
        return [multiplying, *adding.phases({}, [*tensors[: op.epilogue.arity], sums])]

    def _right(self, tensor: Tensor) -> Matrices:
        if factor := self.op.right:
            return Matrices(tensor, factor.batch, Axes((self.op.columns,), (factor.across,)), factor.depth)
        shape = (self.op.batch.size, self.op.depth.size, round_up(self.op.columns, VECTOR))
        batch, depth, columns = (Axes((size,), (step,)) for size, step in zip(shape, dense_strides(shape), strict=True))
        return Matrices(tensor, batch, columns, depth)


def _tiling_of(schedule: Schedule) -> Tiling:
    return (UnitTiling if schedule["unit"] else Tiling).of(schedule)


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
        factors = self.left, self.right, batch, top, edge
        sums = (
            WaveSums(code, tiling, *factors) if isinstance(tiling, UnitTiling) else _ThreadSums(code, tiling, *factors)
        )
        shared = code.shared(tiling.shared_vectors, VECTOR)
        self._multiply(code, sums, shared, split)
        results = sums.results()
        for row, vectors in results if tiling.slices == 1 else self._added_up(code, shared, sums.part, results):
            for _ in code.when(extent.rows % tiling.height == 0 or code.below(top + row, extent.rows)):
                target = output.row(code, (split * extent.batch + batch) * extent.rows + top + row)
                for column, values in vectors:
                    target.finish(values, code.let(edge + column), tiling.width)
        work = tiling.height * tiling.width + ACCESS_EFFORT // VECTOR * (tiling.height + tiling.width)
        effort = prod(grid) * work * (tiling.steps(extent) * tiling.depth + ACCESS_EFFORT)
        return replace(code.phase(effort), confined=tiling.confined)

    def _multiply(self, code: Code, sums: "_ThreadSums | WaveSums", shared: Shared, split: Expr) -> None:
        """While one step is multiplied, the next is on its way into registers."""
        tiling, steps, left, right = self.tiling, self.tiling.steps(self.extent), sums.left, sums.right
        overhangs = bounds(tiling.splits * steps * tiling.depth - self.extent.depth)[1] > 0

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
            for _ in code.when(code.below(step + 1, steps)):
                fetch(step + 1)
            sums.add(shared, left_start, right_start)
            if tiling.buffers == 1 and steps != 1:
                code.barrier()

    def _added_up(self, code: Code, shared: Shared, part: Expr, results: Sequence[ResultRow]) -> Iterator[ResultRow]:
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


class _ThreadSums:
    """The results that one thread sums by itself."""

    def __init__(
        self, code: Code, tiling: Tiling, left: Matrices, right: Matrices, batch: Expr, top: Expr, edge: Expr
    ) -> None:
        self._code, self._tiling = code, tiling
        rows_in_fours = not left.lies_by_depth and tiling.rows % VECTOR == 0
        self.left = Panel(code, left, batch, top, tiling.height, tiling.depth, rows_in_fours)
        self.right = Panel(code, right, batch, edge, tiling.width, tiling.depth, in_fours=True)
        tall, wide = min(tiling.down, _WAVE_DOWN), min(tiling.across, _WAVE_ACROSS)
        part, y, x, down, across = unravel(
            code.thread, (tiling.slices, tiling.down // tall, tiling.across // wide, tall, wide)
        )
        self.part, self._down, self._across = map(code.let, (part, y * tall + down, x * wide + across))
        self._sums = [[code.variable(splat(0.0)) for _ in range(tiling.columns)] for _ in range(tiling.rows)]

    def add(self, shared: Shared, left_start: Expr, right_start: Expr) -> None:
        tiling, quads = self._tiling, self._tiling.depth // (VECTOR * self._tiling.slices)
        for quad in (self.part * quads + number for number in range(quads)):
            lefts = self.left.read(shared, left_start, quad, self._down, tiling.down, tiling.rows)
            rights = self.right.read(shared, right_start, quad, self._across, tiling.across, tiling.columns)
            multiply_quad(self._code, lefts, rights, self._sums)

    def results(self) -> list[ResultRow]:
        tiling, starts = self._tiling, range(0, self._tiling.columns, VECTOR)
        rows = self.left.indices(self._down, tiling.down, tiling.rows)
        columns = self.right.indices(self._across, tiling.across, tiling.columns)
        return [
            (row, [(columns[at], [total.load() for total in line[at : at + VECTOR]]) for at in starts])
            for row, line in zip(rows, self._sums, strict=True)
        ]
