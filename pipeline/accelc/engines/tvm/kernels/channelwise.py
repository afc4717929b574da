"""Depthwise convolution and pooling: windows that treat each channel alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from accelc.engines.tvm.cpu import Cpu

from .base import Kernel, Routine, Schedule, ceil_div, tasks_for
from .code import Code, Expr, Pointer, clamp, divide, integer, least, splat, within
from .epilogue import Epilogue
from .functions import larger
from .window import Window

Kind = Literal["convolve", "max", "mean", "mean with padding"]


@dataclass(frozen=True)
class Channelwise(Kernel):
    """Channels are contiguous. A convolution's last tensor is its weights, with the axes (y, x, channel).

    The schedule's `pixels` is how many neighbours along a row are computed together, sharing their loads.
    """

    kind: Kind
    window: Window
    epilogue: Epilogue

    @property
    def effort(self) -> float:
        return math.prod(self.epilogue.shape) * (math.prod(self.window.size) + 40)  # mostly waiting for memory

    def default(self, cpu: Cpu) -> Schedule:
        width = self.window.places[1]
        return {"pixels": ceil_div(width, ceil_div(width, 8 if self.kind == "convolve" else 4))}

    def plain(self, cpu: Cpu) -> Schedule:
        return {"pixels": 1}

    def alternatives(self, best: Schedule, cpu: Cpu) -> Iterator[Schedule]:
        for pixels in (4, 7, 14, 2):
            if pixels <= min(self.window.places[1], cpu.instructions.registers // 2):
                yield {"pixels": pixels}

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        window, channels = self.window, self.window.image[3]
        height, width = window.places
        rows = window.image[0] * height
        tasks = tasks_for(rows * width * channels * 4, rows, cpu)
        lanes = min(cpu.lanes, channels)
        code = Code()
        source = code.tensor(self.epilogue.arity)
        weights = code.tensor(self.epilogue.arity + 1) if self.kind == "convolve" else source
        results = code.reserve(schedule["pixels"] * channels)
        for row in code.share(tasks, rows):
            image, y = divide(row, height)
            top = code.let(y * window.step[0] - window.before[0])
            for x, pixels in self._blocks(code, schedule["pixels"]):
                for vector in code.loop(ceil_div(channels, lanes)):
                    channel = code.let(least(vector * lanes, channels - lanes))  # the last overlaps, to be whole
                    start = code.at(source + (image * window.strides[0] + channel))
                    totals = self._slide(code, start, weights + channel, top, x, pixels, lanes)
                    for pixel, total in enumerate(totals):
                        code.store(results + (pixel * channels + channel), total)
                for pixel in code.loop(pixels):
                    finish = self.epilogue.row(code, row * width + x + pixel).finish
                    for column, length in code.vectors(channels, cpu.lanes, self.epilogue.together):
                        finish((results + (pixel * channels + column)).load(length), column)
        return Routine([code.phase(tasks)])

    def _blocks(self, code: Code, pixels: int) -> Iterator[tuple[Expr, int]]:
        """Blocks of a row, by first pixel and length: a loop over those that meet no border, and the others singly."""
        window, width = self.window, self.window.places[1]
        span = (pixels - 1) * window.step[1] + (window.size[1] - 1) * window.dilation[1] + 1
        starts = range(0, width, pixels)
        inner = [
            x for x in starts
            if x + pixels <= width and 0 <= x * window.step[1] - window.before[1] <= window.image[2] - span
        ]  # fmt: skip
        for x in starts:
            if not inner or not inner[0] <= x <= inner[-1]:
                yield x, min(pixels, width - x)
            elif x == inner[0]:
                for block in code.loop(len(inner)):
                    yield block * pixels + x, pixels

    def _slide(
        self, code: Code, image: Pointer, weights: Pointer, top: Expr, x: Expr, pixels: int, lanes: int
    ) -> list[Expr]:
        window = self.window
        _, height, width, channels = window.image
        left = x * window.step[1] - window.before[1]
        totals = [code.variable(splat(-math.inf if self.kind == "max" else 0.0, lanes)) for _ in range(pixels)]
        for down in code.loop(window.size[0]):
            y = code.let(top + down * window.dilation[0])
            for _ in code.when(within(y, height)):
                line = code.at(image + (y * window.strides[1] + left * window.strides[2]))
                loaded: dict[int, Expr] = {}
                for across in range(window.size[1]):
                    weight = weights + (down * window.size[1] + across) * channels
                    factor = code.let(weight.load(lanes)) if self.kind == "convolve" else None
                    for pixel, total in enumerate(totals):
                        place = pixel * window.step[1] + across * window.dilation[1]
                        if isinstance(left, int) and not 0 <= left + place < width:
                            continue
                        if place not in loaded:
                            loaded[place] = code.let((line + place * window.strides[2]).load(lanes))
                        code.assign(total, self._combine(total.load(), loaded[place], factor))
        if self.kind in ("convolve", "max"):
            return [total.load() for total in totals]
        counts = (self._counted(0, top) * self._counted(1, left + pixel * window.step[1]) for pixel in range(pixels))
        return [
            total.load() * (1.0 / integer(count).astype("float32")) for total, count in zip(totals, counts, strict=True)
        ]

    def _combine(self, total: Expr, value: Expr, factor: Expr) -> Expr:
        if self.kind == "max":
            return larger(total, value)
        return value * factor + total if self.kind == "convolve" else total + value

    def _counted(self, axis: int, start: Expr) -> Expr:
        """How many of a window's rows or columns count towards its mean."""
        window = self.window
        low, high = 0, window.image[1 + axis]
        if self.kind == "mean with padding":
            low, high = -window.before[axis], high + window.after[axis]
        return clamp(start + window.size[axis], low, high) - clamp(start, low, high)
