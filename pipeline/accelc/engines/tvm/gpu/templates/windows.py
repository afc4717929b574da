"""A convolution is a matrix product whose left factor, the patches, is never written out."""

from collections.abc import Iterator, Sequence

from accelc.runtime.tensors import Array

from ...ops import Convolution, Factor, MatrixProduct
from ...search import Schedule
from ...shapes import Axes
from ..code import GpuTemplate, Phase
from ..factors import Matrices
from ..routines import Tensor
from .product import ProductTemplate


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
