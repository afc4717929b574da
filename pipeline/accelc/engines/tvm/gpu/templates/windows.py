"""A convolution is a matrix product whose left factor, the patches, is never written out.

It takes Winograd's method instead where that is faster.
"""

from collections.abc import Iterator, Sequence
from math import prod

from accelc.runtime.kernels.recipes import Recipe

from ...ops import Convolution
from ...search import Schedule
from ...sizes import usual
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

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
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
        cycles: dict[ProductTemplate | WinogradTemplate, float] = {
            direct: direct.cycles(usual(prod(self.op.window.image)))
        }
        cycles |= {method: method.cycles() for method in WinogradTemplate.all_for(self.op, self.gpu)}
        return sorted(cycles, key=cycles.__getitem__)

    def _direct(self) -> ProductTemplate:
        return ProductTemplate(self.op.as_product(self.op.window.strides), self.gpu)
