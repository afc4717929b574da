"""Convolution with channels last: as a matrix product, or by Winograd's method where that is faster."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

from accelc.engines.tvm.cpu import LINE, Cpu
from accelc.engines.tvm.views import Dims, coalesce, dense_strides
from accelc.runtime.tensors import Array

from .arithmetic import FLOATS, Arithmetic
from .base import Kernel, Phase, Routine, Schedule, round_up, tasks_for
from .code import Code, divide, within
from .epilogue import Epilogue
from .product import Product
from .tiles import Axes, Factor
from .window import Window
from .winograd import Winograd, estimated_cycles

_LARGEST_SIDE = 6
_LARGEST_IN_TRAINING = 4
"""Rounding errors grow with the side of Winograd's squares, and gradients magnify them."""


@dataclass(frozen=True)
class Convolution(Kernel):
    """Results have the axes (group, image, y, x, filter), and weights (group, y, x, channel, filter).

    A schedule is a `Winograd`'s if it has the key "winograd", and otherwise a `Product`'s.
    """

    window: Window
    groups: int
    filters: int
    """In each group."""
    epilogue: Epilogue
    weights: Dims | None = None
    """Their strides, if they are its last tensor and not constant."""
    arithmetic: Arithmetic = FLOATS

    @property
    def effort(self) -> float:
        return self._direct().effort

    def default(self, cpu: Cpu) -> Schedule:
        return self._methods(cpu)[0].default(cpu)

    def plain(self, cpu: Cpu) -> Schedule:
        return self._direct().plain(cpu)

    def alternatives(self, best: Schedule, cpu: Cpu) -> Iterator[Schedule]:
        methods = self._methods(cpu)
        yield from (method.default(cpu) for method in methods[:3])
        yield from self._method(best).alternatives(best, cpu)
        yield from (method.default(cpu) for method in methods[3:])

    def pack(self, weights: Array, schedule: Schedule, cpu: Cpu) -> Array:
        return self._method(schedule).pack(weights, schedule, cpu)

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        method = self._method(schedule)
        if isinstance(method, Winograd) or not self._needs_copy():
            return method.routine(schedule, cpu)
        code = Code()
        padded = round_up(prod(self._padded()), LINE)
        product = method.reading(code, code.scratch, code.scratch + padded, schedule, cpu)
        return Routine([self._padding(cpu), *product.phases], product.scratch)

    def _method(self, schedule: Schedule) -> Product | Winograd:
        return self._winograd(schedule["winograd"]) if "winograd" in schedule else self._direct()

    def _methods(self, cpu: Cpu) -> list[Product | Winograd]:
        """Those that apply, the likeliest to be fastest first."""
        window, channels = self.window, self.window.image[3]
        fits = (window.size, window.step, window.dilation) == ((3, 3), (1, 1), (1, 1)) and self.arithmetic == FLOATS
        if not fits or self.groups > 1 or window.strides[3] != 1 or channels < cpu.lanes:
            return [self._direct()]
        cycles = partial(estimated_cycles, window, self.filters, self.weights is None, cpu)
        sides = sorted(range(1, 1 + (_LARGEST_SIDE if self.weights is None else _LARGEST_IN_TRAINING)), key=cycles)
        return [self._winograd(side) if side > 1 else self._direct() for side in sides]

    def _winograd(self, side: int) -> Winograd:
        return Winograd(self.window, self.filters, side, self.epilogue, self.weights and self.weights[1:])

    def _direct(self) -> Product:
        window, channels = self.window, self.window.image[3] // self.groups
        image, down, across, channel = dense_strides(self._padded()) if self._needs_copy() else window.strides
        rows = Axes.of((window.image[0], *window.places), (image, down * window.step[0], across * window.step[1]))
        depth = Axes.of((*window.size, channels), (down * window.dilation[0], across * window.dilation[1], channel))
        batch, right = Axes((self.groups,), (channels * channel,)), None
        if (strides := self.weights) is not None:
            right = Factor(Axes(batch.shape, strides[:1]), Axes.of((*window.size, channels), strides[1:4]), strides[4])
        return Product(batch, rows, depth, self.filters, self.epilogue, right, self.arithmetic)

    def _needs_copy(self) -> bool:
        return any(self.window.before + self.window.after) or self.window.strides[3] != 1

    def _padded(self) -> Dims:
        images, _, width, channels = self.window.image
        return images, self.window.reach(0), self.window.before[1] + width + self.window.after[1], channels

    def _padding(self, cpu: Cpu) -> Phase:
        """Copies the images into the scratch memory, with channels last and zeros around them."""
        window = self.window
        images, height, width, channels = self._padded()
        length = width * channels
        left, right = window.before[1] * channels, window.after[1] * channels
        (*pixels, run), (*apart, stride) = coalesce(window.image[2:], window.strides[2:])
        tasks = tasks_for(images * height * length, images * height, cpu)
        code = Code()
        for row in code.share(tasks, images * height):
            image, y = divide(row, height)
            y = code.let(y - window.before[0])
            target = code.at(code.scratch + row * length)
            for start, count in ((0, left), (length - right, right)):
                for column, lanes in code.vectors(count, cpu.lanes):
                    code.store(target + (start + column), self.arithmetic.padding(lanes))
            for outside in (y < 0, y >= window.image[1]):
                for _ in code.when(outside):
                    for column, lanes in code.vectors(length, cpu.lanes):
                        code.store(target + column, self.arithmetic.padding(lanes))
            for _ in code.when(within(y, window.image[1])):
                source = code.tensor(self.epilogue.arity) + (image * window.strides[0] + y * window.strides[1])
                for pixel in code.loop(pixels[0] if pixels else 1):
                    for column, lanes in code.vectors(run, cpu.lanes if stride == 1 else 1):
                        value = (source + (pixel * sum(apart) + column * stride)).load(lanes)
                        code.store(target + (left + pixel * run + column), value)
        return code.phase(tasks)
