"""Convolution of images whose channels are last: a matrix product, unless another method is faster."""

from collections.abc import Iterator
from functools import partial
from math import prod

from accelc.runtime.kernels.recipes import Recipe

from ...ops import Convolution
from ...search import Schedule
from ...shapes import Dims, coalesce, dense_strides, round_up
from ...sizes import usual
from ...tir import divide, within
from .. import LINE
from ..code import Code, CpuTemplate, Phase, Routine
from ..tiles import padding
from .channelwise import GroupedTemplate, has_small_groups
from .pairs import product_template
from .product import ProductTemplate
from .winograd import WinogradTemplate, estimated_cycles

_Method = ProductTemplate | WinogradTemplate | GroupedTemplate

_LARGEST_SIDE = 6
_LARGEST_IN_TRAINING = 4
"""Rounding errors grow with the side of Winograd's squares, and gradients magnify them."""


class ConvolutionTemplate(CpuTemplate[Convolution]):
    """A schedule is a `WinogradTemplate`'s if it has the key "winograd", a `GroupedTemplate`'s if it has "pixels", and
    otherwise a `ProductTemplate`'s.
    """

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
        if not isinstance(method, ProductTemplate) or not self._needs_copy():
            return method.routine(schedule)
        code = Code()
        padded = round_up(prod(self._padded()), LINE)
        product = method.reading(code, code.scratch, code.scratch + padded, schedule)
        return Routine([self._padding(), *product.phases], product.scratch)

    def _method(self, schedule: Schedule) -> _Method:
        if "pixels" in schedule:
            return GroupedTemplate.of(self.op, self.cpu)
        return WinogradTemplate(self.op, self.cpu, schedule["winograd"]) if "winograd" in schedule else self._direct()

    def _methods(self) -> list[_Method]:
        """Those that apply, the likeliest to be fastest first."""
        if has_small_groups(self.op, self.cpu):
            return [GroupedTemplate.of(self.op, self.cpu), self._direct()]
        if not self.op.suits_winograd or self.op.window.image[3] < self.cpu.lanes:
            return [self._direct()]
        cycles = partial(estimated_cycles, usual(self.op), self.cpu.lanes)
        sides = sorted(range(1, 1 + (_LARGEST_SIDE if self.op.weights is None else _LARGEST_IN_TRAINING)), key=cycles)
        return [WinogradTemplate(self.op, self.cpu, side) if side > 1 else self._direct() for side in sides]

    def _direct(self) -> ProductTemplate:
        strides = dense_strides(self._padded()) if self._needs_copy() else self.op.window.strides
        return product_template(self.op.as_product(strides), self.cpu)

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
