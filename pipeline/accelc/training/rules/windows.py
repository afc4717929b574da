"""The geometry that convolution and pooling share, and images cut into patches."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accelc.runtime.tensors import Array
from accelc.training.algebra import NOWHERE
from accelc.training.rules.base import Call
from accelc.training.symbols import Dims, Tensor, reshape, transpose


@dataclass(frozen=True)
class Window:
    """A kernel that slides over an image of size `large`, and stops at the positions of one of size `small`."""

    large: Dims
    small: Dims
    kernel: Dims
    strides: Dims
    dilations: Dims
    before: Dims
    """The padding ahead of each axis."""

    @classmethod
    def of(cls, call: Call, large: Dims, small: Dims, kernel: Dims) -> "Window":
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


def batch_last(images: Tensor) -> Tensor:
    """As [channels, positions, batch], where patches are copied in long runs and lie as the weights expect them."""
    batch, channels = images.shape[:2]
    return reshape(transpose(images, [*range(1, images.rank), 0]), (channels, -1, batch))


def batch_first(tensor: Tensor, size: Dims, batch: int) -> Tensor:
    """Undoes `batch_last`, though only in name if the next operator wants the batch last again."""
    return transpose(reshape(tensor, (-1, *size, batch)), [len(size) + 1, *range(len(size) + 1)])
