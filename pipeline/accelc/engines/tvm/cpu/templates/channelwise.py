"""Windows that slide over vectors of channels: pooling, and convolution whose groups fit in a vector."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf, log, prod
from typing import ClassVar

from tvm import tirx

from accelc.runtime.kernels.recipes import Recipe

from ...functions import counted
from ...ops import TERMS, Access, Channelwise, Convolution
from ...search import Schedule
from ...shapes import ceil_div, divisors
from ...sizes import THREADS, is_open, smaller, usual
from ...tir import Expr, all_of, divide, least, splat, typed, within
from .. import LINE, Processor
from ..code import Code, CpuTemplate, Pointer, Routine, choose, integer
from ..epilogue import EpilogueRow

_LINES_OF_CHANNELS = 4
"""Of each pixel, that a task takes."""


class ChannelwiseTemplate(CpuTemplate[Channelwise]):
    """The schedule's `pixels` is how many neighbours along a row are computed together, sharing their loads."""

    _CHANNELS_FOR_EACH_PIXEL: ClassVar[float] = 8

    def default(self) -> Schedule:
        width, widest = self.op.window.places[1], 8 if self.op.kind == "convolve" else 4
        return {"pixels": 4 if is_open(width) else ceil_div(width, ceil_div(width, widest))}

    def plain(self) -> Schedule:
        return {"pixels": 1}

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        for pixels in (4, 7, 14, 2):
            if pixels <= min(usual(self.op.window.places[1]), self.cpu.instructions.registers // 2):
                yield {"pixels": pixels}

    def routine(self, schedule: Schedule) -> Routine:
        window, parts = self.op.window, self._channel_parts
        (height, width), channels = window.places, window.image[3] // parts
        rows = window.image[0] * height
        bands = ceil_div(self.tasks_for(parts * rows * width * channels * 4, parts * rows), parts)
        if not self._is_shared_by_channels:
            bands = smaller(rows, ceil_div(bands, THREADS) * THREADS if parts > 1 else bands)
        lanes = min(self.cpu.lanes, channels)
        code = Code()
        source = code.tensor(self.op.epilogue.arity, "uint8" if self.op.arithmetic else "float32")
        results = code.reserve(schedule["pixels"] * channels)
        part, band = divide(code.task, bands) if self._is_shared_by_channels else divide(code.task, parts)[::-1]
        first = code.let(part * channels)
        for row in code.loop(*code.part(code.let(band), bands, rows)):
            image, y = divide(row, height)
            top = code.let(y * window.step[0] - window.before[0])
            for x, pixels, is_inner in self._blocks(code, schedule["pixels"]):
                for vector in code.loop(ceil_div(channels, lanes)):
                    channel = code.let(least(vector * lanes, channels - lanes))  # the last overlaps, to be whole
                    start = code.at(source + (image * window.strides[0] + first + channel))
                    totals = self._slide(code, start, first + channel, top, x, pixels, lanes, is_inner)
                    for pixel, total in enumerate(totals):
                        code.store(results + (pixel * channels + channel), total)
                for pixel in code.loop(pixels):
                    output = EpilogueRow.at(code, self.op.epilogue, row * width + x + pixel)
                    for column, length in code.vectors(channels, self.cpu.lanes, output.together):
                        output.finish((results + (pixel * channels + column)).load(length), first + column)
        return Routine([code.phase(parts * bands)])

    @property
    def _channel_parts(self) -> int:
        """So that the rows under a window, and their weights, stay in the first-level cache for the next row.

        An image that comes from further away than the second is read faster whole.
        """
        vectors, rest = divmod(self.op.window.image[3], self.cpu.lanes)
        if is_open(vectors) or rest or usual(prod(self.op.window.image[1:])) > self.cpu.cache * self.cpu.threads:
            return 1
        wanted = _LINES_OF_CHANNELS * LINE * (TERMS if self.op.arithmetic else 1) / self.cpu.lanes
        return min(divisors(vectors), key=lambda parts: abs(log(vectors / parts / wanted)))

    @property
    def _is_shared_by_channels(self) -> bool:
        """A product with few rows gives each thread some of the columns, which it then finds in its own cache here."""
        *pixels, channels = usual(self.op.window.image)
        return bool(prod(pixels) * self._CHANNELS_FOR_EACH_PIXEL <= channels)

    def _blocks(self, code: Code, pixels: int) -> Iterator[tuple[Expr, int, bool]]:
        """Blocks of a row, by first pixel, length, and whether they keep clear of the borders. Those share a loop."""
        window, width = self.op.window, self.op.window.places[1]
        span = (pixels - 1) * window.step[1] + (window.size[1] - 1) * window.dilation[1] + 1
        if is_open(width, window.image[2], window.before[1]):
            for block in code.loop(ceil_div(width, pixels)):
                x, left = code.let(block * pixels), code.let(block * (pixels * window.step[1]) - window.before[1])
                is_inner = code.let(
                    choose(
                        all_of(code.below(x + (pixels - 1), width), within(integer(left), window.image[2] - span + 1)),
                        1,
                        0,
                    )
                )
                for _ in code.when(is_inner > 0):
                    yield x, pixels, True
                for _ in code.when(is_inner < 1):
                    yield from ((pixel, 1, False) for pixel in code.loop(code.let(least(width - x, pixels)), x))
            return
        starts = range(0, width, pixels)
        inner = [
            x for x in starts
            if x + pixels <= width and 0 <= x * window.step[1] - window.before[1] <= window.image[2] - span
        ]  # fmt: skip
        for x in starts:
            if not inner or not inner[0] <= x <= inner[-1]:
                yield x, min(pixels, width - x), False
            elif x == inner[0]:
                for block in code.loop(len(inner)):
                    yield block * pixels + x, pixels, True

    def _slide(
        self, code: Code, image: Pointer, channel: Expr, top: Expr, x: Expr, pixels: int, lanes: int, is_inner: bool
    ) -> list[Expr]:
        window = self.op.window
        _, height, width, _ = window.image
        left = x * window.step[1] - window.before[1]
        totals = [code.variable(splat(-inf if self.op.kind == "max" else 0.0, lanes)) for _ in range(pixels)]
        for down in code.loop(window.size[0]):
            y = code.let(top + down * window.dilation[0])
            for _ in code.when(within(y, height)):
                line = code.at(image + (y * window.strides[1] + left * window.strides[2]))
                taps = range(window.size[1])
                factors = [self._factors(code, channel, down * window.size[1] + across, lanes) for across in taps]
                for member, row in enumerate(zip(*factors, strict=True)):
                    loaded: dict[int, Expr] = {}
                    for across, weight in enumerate(row):
                        factor = code.let(weight) if self.op.kind == "convolve" else None
                        for pixel, total in enumerate(totals):
                            place = pixel * window.step[1] + across * window.dilation[1]
                            for _ in code.when(is_inner or within(left + place, width)):  # at run time, for one pixel
                                if place not in loaded:
                                    loaded[place] = code.let(
                                        self._term(line + place * window.strides[2], member, lanes)
                                    )
                                code.assign(total, self._combine(code, total.load(), loaded[place], factor))
        if self.op.kind in ("convolve", "max"):
            return [total.load() for total in totals]
        counts = (
            counted(self.op, 0, top) * counted(self.op, 1, left + pixel * window.step[1]) for pixel in range(pixels)
        )
        return [
            total.load() * (1.0 / integer(count).astype("float32")) for total, count in zip(totals, counts, strict=True)
        ]

    def _factors(self, code: Code, channel: Expr, tap: Expr, lanes: int) -> list[Expr]:
        """One for each channel that a result reads."""
        if self.op.kind != "convolve":
            return [None]
        return [(code.tensor(self.op.epilogue.arity + 1) + (tap * self.op.window.image[3] + channel)).load(lanes)]

    def _term(self, pixel: Pointer, member: int, lanes: int) -> Expr:
        if not self.op.arithmetic:
            return pixel.load(lanes)
        steps, zero = pixel.load(lanes).astype(typed("int32", lanes)), self.op.arithmetic.zero
        return (steps - zero if zero else steps).astype(typed("float32", lanes))

    def _combine(self, code: Code, total: Expr, value: Expr, factor: Expr) -> Expr:
        if self.op.kind == "max":
            return code.larger(total, value)
        return value * factor + total if self.op.kind == "convolve" else total + value


def has_small_groups(op: Convolution, cpu: Processor) -> bool:
    """Whether a vector of results needs only the same vector of channels."""
    is_plain = op.groups > 1 and op.weights is None and not op.arithmetic and op.window.strides[3] == 1
    channels = op.groups * op.filters
    return is_plain and op.window.image[3] == channels and cpu.lanes % op.filters == channels % cpu.lanes == 0


@dataclass(frozen=True)
class GroupedTemplate(ChannelwiseTemplate):
    """For each channel of a group, a depthwise convolution of vectors in which that channel fills its whole group."""

    _CHANNELS_FOR_EACH_PIXEL = 1  # the products around it are wider, and so are shared out by columns sooner
    members: int

    @classmethod
    def of(cls, op: Convolution, cpu: Processor) -> "GroupedTemplate":
        groups, *pixels, filters = op.epilogue.shape
        tensors = tuple(Access(each.strides[1:], each.dtype) for each in op.epilogue.tensors)
        epilogue = replace(op.epilogue, shape=(*pixels, groups * filters), tensors=tensors)
        return cls(Channelwise("convolve", op.window, epilogue), cpu, filters)

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        """To the axes (vector, y, x, channel of a group, lane)."""
        groups, *_, filters = weights.shape
        together = self.cpu.lanes // filters
        return weights.reshape(groups // together, together, -1, filters).transpose(0, 2, 1, 3)

    def _factors(self, code: Code, channel: Expr, tap: Expr, lanes: int) -> list[Expr]:
        start = code.weights + (channel * prod(self.op.window.size) + tap * lanes) * self.members
        return [(start + member * lanes).load(lanes) for member in range(self.members)]

    def _term(self, pixel: Pointer, member: int, lanes: int) -> Expr:
        if self.members == lanes:
            return (pixel + member).load(lanes, 0)
        return tirx.Shuffle([pixel.load(lanes)], [lane - lane % self.members + member for lane in range(lanes)])
