"""A convolution is a matrix product whose left factor, the patches, is never written out.

It takes Winograd's method instead where that is faster.
"""

from collections.abc import Iterator, Sequence
from math import prod

from accelc.runtime.tensors import Array

from ...ops import Convolution, Factor, MatrixProduct
from ...search import Schedule
from ...shapes import Axes
from ..code import GpuTemplate, Phase
from ..factors import Matrices
from ..routines import Tensor
from .product import ProductTemplate
from .winograd import WinogradTemplate


class ConvolutionTemplate(GpuTemplate[Convolution]):
    """A schedule is a `WinogradTemplate`'s if it has the key "winograd", and otherwise a `ProductTemplate`'s."""

    def default(self) -> Schedule:
        return self._methods()[0].default()

    def plain(self) -> Schedule:
        return self._direct().plain()

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        yield from (method.default() for method in self._methods())
        yield from self._method(best).alternatives(best)

    def pack(self, weights: Array, schedule: Schedule) -> Array:
        return self._method(schedule).pack(weights, schedule)

    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        method = self._method(schedule)
        if isinstance(method, WinogradTemplate):
            return method.phases(schedule, tensors)
        op = method.op
        patches = Matrices(tensors[op.epilogue.arity], op.batch, op.rows, op.depth, self.op.window)
        return method.reading(patches, schedule, tensors)

    def _method(self, schedule: Schedule) -> ProductTemplate | WinogradTemplate:
        return WinogradTemplate(self.op, self.gpu, schedule["winograd"]) if "winograd" in schedule else self._direct()

    def _methods(self) -> list[ProductTemplate | WinogradTemplate]:
        """Those that apply, the likeliest to be fastest first."""
        direct = self._direct()
        cycles: dict[ProductTemplate | WinogradTemplate, float] = {direct: direct.cycles(prod(self.op.window.image))}
        cycles |= {method: method.cycles() for method in WinogradTemplate.all_for(self.op, self.gpu)}
        return sorted(cycles, key=cycles.__getitem__)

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
