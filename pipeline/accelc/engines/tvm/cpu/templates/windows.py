"""Windows over images whose channels are last.

A convolution is a matrix product, or takes Winograd's method where that is faster. Depthwise convolution and pooling
treat each channel alone.
"""

from collections.abc import Iterator
from functools import partial
from math import inf, prod

from accelc.runtime.kernels.recipes import Recipe

from ...functions import counted
from ...ops import Channelwise, Convolution
from ...search import Schedule
from ...shapes import Dims, ceil_div, coalesce, dense_strides, round_up
from ...sizes import is_open, usual
from ...tir import Expr, all_of, divide, least, splat, within
from .. import LINE
from ..code import Code, CpuTemplate, Phase, Pointer, Routine, choose, integer
from ..epilogue import EpilogueRow
from ..tiles import padding
from .product import ProductTemplate
from .winograd import WinogradTemplate, estimated_cycles

_LARGEST_SIDE = 6
_LARGEST_IN_TRAINING = 4
"""Rounding errors grow with the side of Winograd's squares, and gradients magnify them."""


class ConvolutionTemplate(CpuTemplate[Convolution]):
    """A schedule is a `WinogradTemplate`'s if it has the key "winograd", and otherwise a `ProductTemplate`'s."""

    def default(self) -> Schedule:
        return self._methods()[0].default()

    def plain(self) -> Schedule:
        return self._direct().plain()

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        methods = self._methods()
        yield from (method.default() for method in methods[:3])
        yield from self._method(best).alternatives(best)
        yield from (method.default() for method in methods[3:])

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        return self._method(schedule).pack(weights, schedule)

    def routine(self, schedule: Schedule) -> Routine:
        method = self._method(schedule)
        if isinstance(method, WinogradTemplate) or not self._needs_copy():
            return method.routine(schedule)
        code = Code()
        padded = round_up(prod(self._padded()), LINE)
        product = method.reading(code, code.scratch, code.scratch + padded, schedule)
        return Routine([self._padding(), *product.phases], product.scratch)

    def _method(self, schedule: Schedule) -> ProductTemplate | WinogradTemplate:
        return WinogradTemplate(self.op, self.cpu, schedule["winograd"]) if "winograd" in schedule else self._direct()

    def _methods(self) -> list[ProductTemplate | WinogradTemplate]:
        """Those that apply, the likeliest to be fastest first."""
        if not self.op.suits_winograd or self.op.window.image[3] < self.cpu.lanes:
            return [self._direct()]
        cycles = partial(estimated_cycles, usual(self.op), self.cpu.lanes)
        sides = sorted(range(1, 1 + (_LARGEST_SIDE if self.op.weights is None else _LARGEST_IN_TRAINING)), key=cycles)
        return [WinogradTemplate(self.op, self.cpu, side) if side > 1 else self._direct() for side in sides]

    def _direct(self) -> ProductTemplate:
        strides = dense_strides(self._padded()) if self._needs_copy() else self.op.window.strides
        return ProductTemplate(self.op.as_product(strides), self.cpu)

    def _needs_copy(self) -> bool:
        return any(self.op.window.before + self.op.window.after) or self.op.window.strides[3] != 1

    def _padded(self) -> Dims:
        images, _, width, channels = self.op.window.image
        return images, self.op.window.reach(0), self.op.window.before[1] + width + self.op.window.after[1], channels

    def _padding(self) -> Phase:
        """Copies the images into the scratch memory, with channels last and zeros around them."""
        window = self.op.window
        images, height, width, channels = self._padded()
        length = width * channels
        left, right = window.before[1] * channels, window.after[1] * channels
        (*pixels, run), (*apart, stride) = coalesce(window.image[2:], window.strides[2:])
        tasks = self.tasks_for(images * height * length, images * height)
        code = Code()
        for row in code.share(tasks, images * height):
            image, y = divide(row, height)
            y = code.let(y - window.before[0])
            target = code.at(code.scratch + row * length)
            for start, count in ((0, left), (length - right, right)):
                for column, lanes in code.vectors(count, self.cpu.lanes):
                    code.store(target + (start + column), padding(self.op.arithmetic, lanes))
            for outside in (code.below(y, 0), code.below(window.image[1] - 1, y)):
                for _ in code.when(outside):
                    for column, lanes in code.vectors(length, self.cpu.lanes):
                        code.store(target + column, padding(self.op.arithmetic, lanes))
            for _ in code.when(within(y, window.image[1])):
                source = code.tensor(self.op.epilogue.arity) + (image * window.strides[0] + y * window.strides[1])
                for pixel in code.loop(pixels[0] if pixels else 1):
                    for column, lanes in code.vectors(run, self.cpu.lanes if stride == 1 else 1):
                        value = (source + (pixel * sum(apart) + column * stride)).load(lanes)
                        code.store(target + (left + pixel * run + column), value)
        return code.phase(tasks)


class ChannelwiseTemplate(CpuTemplate[Channelwise]):
    """The schedule's `pixels` is how many neighbours along a row are computed together, sharing their loads."""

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
        window, channels = self.op.window, self.op.window.image[3]
        height, width = window.places
        rows = window.image[0] * height
        tasks = self.tasks_for(rows * width * channels * 4, rows)
        lanes = min(self.cpu.lanes, channels)
        code = Code()
        source = code.tensor(self.op.epilogue.arity)
        weights = code.tensor(self.op.epilogue.arity + 1) if self.op.kind == "convolve" else source
        results = code.reserve(schedule["pixels"] * channels)
        for row in code.share(tasks, rows):
            image, y = divide(row, height)
            top = code.let(y * window.step[0] - window.before[0])
            for x, pixels, is_inner in self._blocks(code, schedule["pixels"]):
                for vector in code.loop(ceil_div(channels, lanes)):
                    channel = code.let(least(vector * lanes, channels - lanes))  # the last overlaps, to be whole
                    start = code.at(source + (image * window.strides[0] + channel))
                    totals = self._slide(code, start, weights + channel, top, x, pixels, lanes, is_inner)
                    for pixel, total in enumerate(totals):
                        code.store(results + (pixel * channels + channel), total)
                for pixel in code.loop(pixels):
                    output = EpilogueRow.at(code, self.op.epilogue, row * width + x + pixel)
                    for column, length in code.vectors(channels, self.cpu.lanes, output.together):
                        output.finish((results + (pixel * channels + column)).load(length), column)
        return Routine([code.phase(tasks)])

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
        self, code: Code, image: Pointer, weights: Pointer, top: Expr, x: Expr, pixels: int, lanes: int, is_inner: bool
    ) -> list[Expr]:
        window = self.op.window
        _, height, width, channels = window.image
        left = x * window.step[1] - window.before[1]
        totals = [code.variable(splat(-inf if self.op.kind == "max" else 0.0, lanes)) for _ in range(pixels)]
        for down in code.loop(window.size[0]):
            y = code.let(top + down * window.dilation[0])
            for _ in code.when(within(y, height)):
                line = code.at(image + (y * window.strides[1] + left * window.strides[2]))
                loaded: dict[int, Expr] = {}
                for across in range(window.size[1]):
                    weight = weights + (down * window.size[1] + across) * channels
                    factor = code.let(weight.load(lanes)) if self.op.kind == "convolve" else None
                    for pixel, total in enumerate(totals):
                        place = pixel * window.step[1] + across * window.dilation[1]
                        for _ in code.when(is_inner or within(left + place, width)):  # at run time, only for one pixel
                            if place not in loaded:
                                loaded[place] = code.let((line + place * window.strides[2]).load(lanes))
                            code.assign(total, self._combine(code, total.load(), loaded[place], factor))
        if self.op.kind in ("convolve", "max"):
            return [total.load() for total in totals]
        counts = (
            counted(self.op, 0, top) * counted(self.op, 1, left + pixel * window.step[1]) for pixel in range(pixels)
        )
        return [
            total.load() * (1.0 / integer(count).astype("float32")) for total, count in zip(totals, counts, strict=True)
        ]

    def _combine(self, code: Code, total: Expr, value: Expr, factor: Expr) -> Expr:
        if self.op.kind == "max":
            return code.larger(total, value)
        return value * factor + total if self.op.kind == "convolve" else total + value
