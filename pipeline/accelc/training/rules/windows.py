"""Convolution and pooling, which both slide a window over an image.

Three products make up a convolution, a transposed one and their gradients: `shrink` takes the large image and the
weights to the small image, `grow` goes back, and `correlate` takes the two images to the shape of the weights. They
come in two forms, between which the tuner chooses.

Pooling is a reduction over patches, since WebGPU has neither MaxPool's indices nor MaxUnpool.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from functools import reduce as fold

import numpy as np

from accelc.runtime.tensors import Array
from accelc.training.algebra import NOWHERE, along, equal, matmul, narrow, put, reduce, swapped, take, total
from accelc.training.rules.base import OperatorCall, definition_of
from accelc.training.symbols import Dims, Tensor, apply, constant, reshape, transpose, with_gradient

_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class _SlidingWindow:
    """A kernel that slides over an image of size `large`, and stops at the positions of one of size `small`."""

    large: Dims
    small: Dims
    kernel: Dims
    strides: Dims
    dilations: Dims
    before: Dims
    """The padding ahead of each axis."""

    @classmethod
    def of(cls, call: OperatorCall, large: Dims, small: Dims, kernel: Dims) -> "_SlidingWindow":
        strides, dilations = (tuple(call.get(name, [1] * len(kernel))) for name in ("strides", "dilations"))
        style = call.get("auto_pad", "NOTSET")
        before = tuple(call.get("pads", [0] * len(kernel))[: len(kernel)])
        if style.startswith("SAME") or call.get("output_shape"):
            unpadded = cls(large, small, kernel, strides, dilations, (0,) * len(kernel))
            extra = call.get("output_padding", [0] * len(kernel))
            totals = [max(0, overhang + more) for overhang, more in zip(unpadded.overhang, extra, strict=True)]
            before = tuple((padding + (style != "SAME_UPPER")) // 2 for padding in totals)
        return cls(large, small, kernel, strides, dilations, before)

    @cached_property
    def coordinates(self) -> list[Array]:
        """For each axis, where each tap of the kernel lies at each stop."""
        axes = zip(self.kernel, self.dilations, self.small, self.strides, self.before, strict=True)
        return [
            np.add.outer(np.arange(taps) * dilation, np.arange(stops) * stride) - before
            for taps, dilation, stops, stride, before in axes
        ]

    @property
    def overhang(self) -> Dims:
        """How far the last stop reaches past the image; negative if it leaves some of it out."""
        return tuple(int(at.max()) + 1 - size for at, size in zip(self.coordinates, self.large, strict=True))

    @cached_property
    def table(self) -> Array:
        """By tap and stop, the position in the flattened image."""
        table = np.zeros((1, 1), np.int64)
        for at, size in zip(self.coordinates, self.large, strict=True):
            outer, inner = table[:, None, :, None], at[None, :, None, :]
            is_inside = (outer != NOWHERE) & (inner >= 0) & (inner < size)
            table = np.where(is_inside, outer * size + inner, NOWHERE).reshape(len(table) * len(at), -1)
        return table

    @cached_property
    def reverse_table(self) -> Array:
        """By tap and position in the image, the stop at which the tap lies there."""
        reverse = np.full((len(self.table), math.prod(self.large)), NOWHERE)
        taps, stops = np.nonzero(self.table != NOWHERE)
        reverse[taps, self.table[taps, stops]] = stops
        return reverse


def _batch_last(images: Tensor) -> Tensor:
    """As [channels, positions, batch], where patches are copied in long runs and lie as the weights expect them."""
    batch, channels = images.shape[:2]
    return reshape(transpose(images, [*range(1, images.rank), 0]), (channels, -1, batch))


def _batch_first(tensor: Tensor, size: Dims, batch: int) -> Tensor:
    """Undoes `_batch_last`, though only in name if the next operator wants the batch last again."""
    return transpose(reshape(tensor, (-1, *size, batch)), [len(size) + 1, *range(len(size) + 1)])


@dataclass(frozen=True)
class _Direct:
    """The engine's own convolutions."""

    window: _SlidingWindow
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

    window: _SlidingWindow
    groups: int

    def shrink(self, large: Tensor, weights: Tensor) -> Tensor:
        product = matmul(self._grouped(weights, weights.size // weights.shape[0]), self._patches(large))
        return _batch_first(product, self.window.small, large.shape[0])

    def grow(self, small: Tensor, weights: Tensor) -> Tensor:
        window, (batch, channels) = self.window, small.shape[:2]
        taps, columns = len(window.table), batch * math.prod(window.large)
        if max(window.strides) == 1 and columns > channels:  # turning the weights then moves the least data
            turned = swapped(reshape(weights, (self.groups, channels // self.groups, -1, taps)), 1, 2)
            patches = self._grouped(take(_batch_last(small), 1, window.reverse_table), columns)
            large = matmul(self._grouped(turned, taps * channels // self.groups), patches)
        else:
            patches = matmul(swapped(self._grouped(weights, weights.size // channels)), self._columns(small))
            large = put(reshape(patches, (-1, *window.table.shape, batch)), 1, window.table, math.prod(window.large))
        return _batch_first(large, window.large, batch)

    def correlate(self, large: Tensor, small: Tensor) -> Tensor:
        product = matmul(self._columns(small), swapped(self._patches(large)))
        return reshape(product, (small.shape[1], -1, *self.window.kernel))

    def _patches(self, large: Tensor) -> Tensor:
        patches = take(_batch_last(large), 1, self.window.table)
        return self._grouped(patches, large.shape[0] * math.prod(self.window.small))

    def _columns(self, small: Tensor) -> Tensor:
        return self._grouped(_batch_last(small), small.size // small.shape[1])

    def _grouped(self, tensor: Tensor, columns: int) -> Tensor:
        return reshape(tensor, (self.groups, -1, columns) if self.groups > 1 else (-1, columns))


@definition_of("Conv")
def _convolution(call: OperatorCall) -> Tensor:
    x, w = call[0], call[1]
    form = _form(call, large=x, small=call.unchanged())
    return _biased(call, with_gradient(form.shrink(x, w), [x, w], lambda g: [form.grow(g, w), form.correlate(x, g)]))


@definition_of("ConvTranspose")
def _transposed_convolution(call: OperatorCall) -> Tensor:
    x, w = call[0], call[1]
    form = _form(call, large=call.unchanged(), small=x)
    return _biased(call, with_gradient(form.grow(x, w), [x, w], lambda g: [form.shrink(g, w), form.correlate(g, x)]))


def _form(call: OperatorCall, large: Tensor, small: Tensor) -> _Direct | _Patches:
    window = _SlidingWindow.of(call, large.shape[2:], small.shape[2:], call[1].shape[2:])
    return (_Patches if call.context.patches else _Direct)(window, call.get("group", 1))


def _biased(call: OperatorCall, y: Tensor) -> Tensor:
    return y + along(call[2], 1, y.rank) if call.optional(2) else y


def _cropped(images: Tensor, size: tuple[int, ...]) -> Tensor:
    for axis, length in enumerate(size, 2):
        images = narrow(images, axis, 0, length)
    return images


@definition_of("MaxPool")
def _max_pool(call: OperatorCall) -> Tensor:
    window = _pooling_window(call)
    patches = take(_batch_last(call[0]), 1, window.table, padding=_LOWEST)
    top = reduce("ReduceMax", patches, [1])
    # Among equals the first gets the whole gradient, as in PyTorch.
    claims = equal(patches, top) * along(constant(np.arange(len(window.table), 0, -1)), 1, 4)
    y = with_gradient(top, [patches], lambda g: [equal(claims, reduce("ReduceMax", claims, [1])) * g])
    return _batch_first(y, window.small, call[0].shape[0])


@definition_of("AveragePool")
def _average_pool(call: OperatorCall) -> Tensor:
    window = _pooling_window(call)
    counts = []
    for axis, (at, size) in enumerate(zip(window.coordinates, window.large, strict=True)):
        start, stop = 0, size
        if call.get("count_include_pad"):  # though not what only `ceil_mode` adds
            after = call.get("pads", [0] * 2 * len(window.large))[len(window.large) + axis]
            start, stop = at.min(), at.max() + 1 if call.get("auto_pad", "").startswith("SAME") else size + after
        counts.append(((at >= start) & (at < stop)).sum(axis=0))
    shares = along(constant(1 / fold(np.multiply.outer, counts)), 2, 4)
    y = total(take(_batch_last(call[0]), 1, window.table), [1]) * shares
    return _batch_first(y, window.small, call[0].shape[0])


def _pooling_window(call: OperatorCall) -> _SlidingWindow:
    window = _SlidingWindow.of(call, call[0].shape[2:], call.unchanged().shape[2:], tuple(call.get("kernel_shape")))
    # Under `ceil_mode` engines drop a stop that starts in the padding, though this opset's shape inference counts it.
    stops = [int((at[0] < size).sum()) for at, size in zip(window.coordinates, window.large, strict=True)]
    return replace(window, small=tuple(stops))
