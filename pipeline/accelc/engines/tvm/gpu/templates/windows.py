"""Windows over images whose channels are last.

A convolution is a matrix product whose left factor, the patches, is never written out. Depthwise convolution and
pooling treat each channel alone.
"""

from collections.abc import Iterator, Sequence
from math import prod

from accelc.runtime.tensors import Array

from ...functions import counted
from ...ops import Channelwise, Convolution, Factor, MatrixProduct
from ...search import Schedule
from ...shapes import Axes, ceil_div
from ...tir import Expr, Variable, splat, within
from ..code import Code, GpuTemplate, Phase, integer
from ..epilogue import Output
from ..factors import Matrices
from ..routines import Tensor
from .elementwise import kernel_over, lanes_for, points
from .product import ProductTemplate

_WIDEST_UNROLLED = 9
_THREADS_FOR_A_UNIT = 512


class ConvolutionTemplate(GpuTemplate[Convolution]):
    """A schedule is a `ProductTemplate`'s."""

    def default(self) -> Schedule:
        return self._direct().default()

    def plain(self) -> Schedule:
        return self._direct().plain()

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        return self._direct().alternatives(best)

    def pack(self, weights: Array, schedule: Schedule) -> Array:
        return self._direct().pack(weights, schedule)

    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        direct = self._direct()
        patches = Matrices(
            tensors[self.op.epilogue.arity], direct.op.batch, direct.op.rows, direct.op.depth, self.op.window
        )
        return direct.reading(patches, schedule, tensors)

    def _direct(self) -> ProductTemplate:
        op, window, channels = self.op, self.op.window, self.op.window.image[3] // self.op.groups
        image, down, across, channel = window.strides
        rows = Axes.of((window.image[0], *window.places), (image, down * window.step[0], across * window.step[1]))
        depth = Axes.of((*window.size, channels), (down * window.dilation[0], across * window.dilation[1], channel))
        batch, right = Axes((op.groups,), (channels * channel,)), None
        if (strides := op.weights) is not None:
            right = Factor(Axes(batch.shape, strides[:1]), Axes.of((*window.size, channels), strides[1:4]), strides[4])
        return ProductTemplate(
            MatrixProduct(batch, rows, depth, op.filters, op.epilogue, right, half=op.half), self.gpu
        )


class ChannelwiseTemplate(GpuTemplate[Channelwise]):
    """The schedule's `pixels` is how many neighbours along a row a thread computes, sharing their loads."""

    def default(self) -> Schedule:
        threads = prod(self.op.epilogue.shape) // lanes_for(self.op.window.image[3])
        busy = [pixels for pixels in self._pixels() if threads >= pixels * self.gpu.units * _THREADS_FOR_A_UNIT]
        return {"pixels": max((pixels for pixels in busy if pixels <= 4), default=1)}

    def plain(self) -> Schedule:
        return {"pixels": 1}

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        return ({"pixels": pixels} for pixels in self._pixels())

    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        window, pixels = self.op.window, schedule["pixels"]
        (images, *_, channels), (height, width) = window.image, window.places
        lanes = lanes_for(channels)
        grid = (images, height, ceil_div(width, pixels), channels // lanes)
        code = kernel_over(self.gpu, grid)
        for image, y, block, vector in points(code, grid):
            x, channel = code.let(block * pixels), code.let(vector * lanes)
            top, left = (code.let(place * window.step[axis] - window.before[axis]) for axis, place in enumerate((y, x)))
            neutral = code.reduction("max" if self.op.kind == "max" else "sum")[1]
            totals = [[code.variable(splat(neutral)) for _ in range(lanes)] for _ in range(pixels)]
            for down in code.loop(window.size[0]):
                row = code.let(top + down * window.dilation[0])
                for _ in code.when(within(row, window.image[1])):
                    start = code.let(image * window.strides[0] + row * window.strides[1] + channel)
                    self._slide(code, tensors, totals, start, left, down * (window.size[1] * channels) + channel)
            for pixel, sums in enumerate(totals):
                for _ in code.when(pixel < (width % pixels or pixels) or x + pixel < width):
                    results = self._results(code, sums, top, left + pixel * window.step[1])
                    Output(self.op.epilogue, tensors).row(code, (image * height + y) * width + x + pixel).finish(
                        results, channel
                    )
        return [code.phase(self.op.effort)]

    def _pixels(self) -> list[int]:
        window = self.op.window
        overlap = window.step[1] < window.size[1] <= _WIDEST_UNROLLED
        return [pixels for pixels in (1, 2, 4, 7) if pixels <= (window.places[1] if overlap else 1)]

    def _slide(
        self, code: Code, tensors: Sequence[Tensor], totals: list[list[Variable]], start: Expr, left: Expr, taps: Expr
    ) -> None:
        """Along one row of the image, which starts at `start`, with the weights from `taps` on."""
        window, lanes, kind = self.op.window, len(totals[0]), self.op.kind
        source, *weights = tensors[self.op.epilogue.arity :]
        together = window.size[1] if window.size[1] <= _WIDEST_UNROLLED else 1
        for first in code.loop(window.size[1] // together):
            factors = [
                code.load(each, taps + (first + tap) * window.image[3], lanes)
                for tap in range(together)
                for each in weights
            ]
            uses = [
                (pixel * window.step[1] + tap * window.dilation[1], pixel, tap)
                for pixel in range(len(totals))
                for tap in range(together)
            ]
            for place in sorted({place for place, *_ in uses}):
                column = code.let(left + (first * window.dilation[1] + place))
                held = [
                    code.variable(splat(code.reduction("max" if kind == "max" else "sum")[1])) for _ in range(lanes)
                ]
                for _ in code.when(within(column, window.image[2])):
                    for variable, value in zip(
                        held, code.load(source, start + column * window.strides[2], lanes, window.strides), strict=True
                    ):
                        code.assign(variable, value)
                for pixel, tap in (use[1:] for use in uses if use[0] == place):
                    for lane, total in enumerate(totals[pixel]):
                        term = held[lane].load() * factors[tap][lane] if weights else held[lane].load()
                        code.assign(total, code.larger(total.load(), term) if kind == "max" else term + total.load())

    def _results(self, code: Code, totals: Sequence[Variable], top: Expr, left: Expr) -> list[Expr]:
        if self.op.kind in ("convolve", "max"):
            return [total.load() for total in totals]
        share = code.let(1.0 / integer(counted(self.op, 0, top) * counted(self.op, 1, left)).astype("float32"))
        return [total.load() * share for total in totals]
