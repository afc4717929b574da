"""Depthwise convolution and pooling: windows that treat each channel alone."""

from collections.abc import Iterator, Sequence
from math import prod

from ...functions import counted
from ...ops import ACCESS_EFFORT, Channelwise
from ...search import Schedule
from ...shapes import ceil_div
from ...sizes import is_open, usual
from ...tir import Expr, Variable, splat, within
from ..code import Code, GpuTemplate, Phase, integer
from ..epilogue import Output
from ..routines import Tensor
from .elementwise import kernel_over, lanes_for, points

_WIDEST_UNROLLED = 9
_THREADS_FOR_A_UNIT = 512


class ChannelwiseTemplate(GpuTemplate[Channelwise]):
    """The schedule's `pixels` is how many neighbours along a row a thread computes, sharing their loads."""

    def default(self) -> Schedule:
        spare = usual(prod(self.op.epilogue.shape)) // self._lanes // (self.gpu.units * _THREADS_FOR_A_UNIT)
        return {"pixels": max((pixels for pixels in self._pixels() if pixels <= min(4, spare)), default=1)}

    def plain(self) -> Schedule:
        return {"pixels": 1}

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        return ({"pixels": pixels} for pixels in self._pixels())

    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        window, pixels, output = self.op.window, schedule["pixels"], Output(self.op.epilogue, tensors)
        (images, *_, channels), (height, width) = window.image, window.places
        grid = (images, height, ceil_div(width, pixels), channels // self._lanes)
        code = kernel_over(self.gpu, grid)
        neutral = code.reduction("max" if self.op.kind == "max" else "sum")[1]
        for image, y, block, vector in points(code, grid):
            x, channel = code.let(block * pixels), code.let(vector * self._lanes)
            top, left = (code.let(place * window.step[axis] - window.before[axis]) for axis, place in enumerate((y, x)))
            totals = [[code.variable(splat(neutral)) for _ in range(self._lanes)] for _ in range(pixels)]
            for down in code.loop(window.size[0]):
                row = code.let(top + down * window.dilation[0])
                for _ in code.when(within(row, window.image[1])):
                    start = code.let(image * window.strides[0] + row * window.strides[1] + channel)
                    self._slide(code, tensors, totals, start, left, down * (window.size[1] * channels) + channel)
            for pixel, sums in enumerate(totals):
                for _ in code.when(
                    pixel < (1 if is_open(width % pixels) else width % pixels or pixels) or code.below(x + pixel, width)
                ):
                    results = self._results(code, sums, top, left + pixel * window.step[1])
                    output.row(code, (image * height + y) * width + x + pixel).finish(results, channel)
        return [code.phase(prod(self.op.epilogue.shape) * (prod(window.size) + 2 * ACCESS_EFFORT))]

    @property
    def _lanes(self) -> int:
        return lanes_for(self.op.window.image[3])

    def _pixels(self) -> list[int]:
        window = self.op.window
        overlaps = window.step[1] < window.size[1] <= _WIDEST_UNROLLED
        return [pixels for pixels in (1, 2, 4, 7) if pixels <= (usual(window.places[1]) if overlaps else 1)]

    def _slide(
        self, code: Code, tensors: Sequence[Tensor], totals: list[list[Variable]], start: Expr, left: Expr, taps: Expr
    ) -> None:
        """Along one row of the image, which starts at `start`, with the weights from `taps` on."""
        window, (source, *weights) = self.op.window, tensors[self.op.epilogue.arity :]
        combine, neutral = code.reduction("max" if self.op.kind == "max" else "sum")
        together = window.size[1] if window.size[1] <= _WIDEST_UNROLLED else 1
        for first in code.loop(window.size[1] // together):
            loaded: dict[int, list[Expr]] = {}
            for tap in range(together):
                factors = (
                    code.load(weights[0], taps + (first + tap) * window.image[3], self._lanes) if weights else None
                )
                for pixel, sums in enumerate(totals):
                    if (place := pixel * window.step[1] + tap * window.dilation[1]) not in loaded:
                        column = code.let(left + (first * window.dilation[1] + place))
                        at, inside = start + column * window.strides[2], within(column, window.image[2])
                        loaded[place] = code.load_if(inside, source, at, self._lanes, window.strides, neutral)
                    for lane, (total, value) in enumerate(zip(sums, loaded[place], strict=True)):
                        code.assign(total, combine(value * factors[lane] if factors else value, total.load()))

    def _results(self, code: Code, totals: Sequence[Variable], top: Expr, left: Expr) -> list[Expr]:
        if self.op.kind in ("convolve", "max"):
            return [total.load() for total in totals]
        share = code.let(1.0 / integer(counted(self.op, 0, top) * counted(self.op, 1, left)).astype("float32"))
        return [total.load() * share for total in totals]
