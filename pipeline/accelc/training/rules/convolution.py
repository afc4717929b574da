"""Convolution, plain and transposed, in two forms between which the tuner chooses.

Three products make up both operators and their gradients: `shrink` takes the large image and the weights to the small
image, `grow` goes back, and `correlate` takes the two images to the shape of the weights.
"""

import math
from dataclasses import dataclass

from accelc.training.algebra import along, matmul, narrow, put, swapped, take
from accelc.training.rules.base import Call, definition_of
from accelc.training.rules.windows import Window, batch_first, batch_last
from accelc.training.symbols import Tensor, apply, reshape, with_gradient


@dataclass(frozen=True)
class _Direct:
    """The engine's own convolutions."""

    window: Window
    groups: int

    def shrink(self, large: Tensor, weights: Tensor) -> Tensor:
        return _cropped(self._apply("Conv", large, weights), self.window.small)

    def grow(self, small: Tensor, weights: Tensor) -> Tensor:
        left_out = [max(0, -overhang) for overhang in self.window.overhang]
        return self._apply("ConvTranspose", small, weights, output_padding=left_out)

    def correlate(self, large: Tensor, small: Tensor) -> Tensor:
        """With batch and channels swapped, the small image is the kernel."""
        window, batch = self.window, large.shape[0]
        large = _cropped(
            large, tuple(size + min(0, more) for size, more in zip(window.large, window.overhang, strict=True))
        )
        if self.groups > 1:
            grouped = swapped(reshape(large, (batch, self.groups, -1)), 0, 1)
            large = reshape(grouped, (self.groups * batch, -1, *large.shape[2:]))
        exchanged = {"strides": window.dilations, "dilations": window.strides, "kernel_shape": window.small}
        result = self._apply("Conv", swapped(large, 0, 1), swapped(small, 0, 1), **exchanged)
        return swapped(result, 0, 1)

    def _apply(self, operator: str, image: Tensor, kernel: Tensor, **changes: object) -> Tensor:
        window = self.window
        usual = {"strides": window.strides, "dilations": window.dilations, "kernel_shape": window.kernel}
        pads = [*window.before, *(max(0, overhang) for overhang in window.overhang)]
        return apply(operator, image, kernel, group=self.groups, pads=pads, **(usual | changes))


@dataclass(frozen=True)
class _Patches:
    """Matrix products over the whole batch, for engines whose convolutions are fast only with constant weights."""

    window: Window
    groups: int

    def shrink(self, large: Tensor, weights: Tensor) -> Tensor:
        product = matmul(self._grouped(weights, weights.size // weights.shape[0]), self._patches(large))
        return batch_first(product, self.window.small, large.shape[0])

    def grow(self, small: Tensor, weights: Tensor) -> Tensor:
        window, (batch, channels) = self.window, small.shape[:2]
        taps, columns = len(window.table), batch * math.prod(window.large)
        if max(window.strides) == 1 and columns > channels:  # turning the weights then moves the least data
            turned = swapped(reshape(weights, (self.groups, channels // self.groups, -1, taps)), 1, 2)
            patches = self._grouped(take(batch_last(small), 1, window.reverse_table), columns)
            large = matmul(self._grouped(turned, taps * channels // self.groups), patches)
        else:
            patches = matmul(swapped(self._grouped(weights, weights.size // channels)), self._columns(small))
            large = put(reshape(patches, (-1, *window.table.shape, batch)), 1, window.table, math.prod(window.large))
        return batch_first(large, window.large, batch)

    def correlate(self, large: Tensor, small: Tensor) -> Tensor:
        product = matmul(self._columns(small), swapped(self._patches(large)))
        return reshape(product, (small.shape[1], -1, *self.window.kernel))

    def _patches(self, large: Tensor) -> Tensor:
        patches = take(batch_last(large), 1, self.window.table)
        return self._grouped(patches, large.shape[0] * math.prod(self.window.small))

    def _columns(self, small: Tensor) -> Tensor:
        return self._grouped(batch_last(small), small.size // small.shape[1])

    def _grouped(self, tensor: Tensor, columns: int) -> Tensor:
        return reshape(tensor, (self.groups, -1, columns) if self.groups > 1 else (-1, columns))


@definition_of("Conv")
def _convolution(call: Call) -> Tensor:
    x, w = call[0], call[1]
    form = _form(call, large=x, small=call.unchanged())
    return _biased(call, with_gradient(form.shrink(x, w), [x, w], lambda g: [form.grow(g, w), form.correlate(x, g)]))


@definition_of("ConvTranspose")
def _transposed_convolution(call: Call) -> Tensor:
    x, w = call[0], call[1]
    form = _form(call, large=call.unchanged(), small=x)
    return _biased(call, with_gradient(form.grow(x, w), [x, w], lambda g: [form.shrink(g, w), form.correlate(g, x)]))


def _form(call: Call, large: Tensor, small: Tensor) -> _Direct | _Patches:
    window = Window.of(call, large.shape[2:], small.shape[2:], call[1].shape[2:])
    return (_Patches if call.scene.patches else _Direct)(window, call.get("group", 1))


def _biased(call: Call, y: Tensor) -> Tensor:
    return y + along(call[2], 1, y.rank) if call.optional(2) else y


def _cropped(images: Tensor, size: tuple[int, ...]) -> Tensor:
    for axis, length in enumerate(size, 2):
        images = narrow(images, axis, 0, length)
    return images
