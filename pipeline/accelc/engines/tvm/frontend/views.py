"""Tensors as strided views of blocks of memory, like NumPy's.

Transposing, slicing and most reshaping thus cost nothing, and a layout is only a choice of strides.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from accelc.runtime.kernels.recipes import Recipe
from accelc.runtime.tensors import Array

from ..shapes import Dims, Run, coalesce, dense_strides
from ..sizes import Dim, OpenSizeError, is_open, usual


@dataclass(frozen=True, eq=False)
class Block:
    size: Dim
    """In bytes."""
    content: Array | None = None
    """For a constant."""
    recipe: Recipe | None = None
    """How a runner makes the content from the graph's stored weights, if it can."""


@dataclass(frozen=True)
class View:
    block: Block
    dtype: np.dtype[Any]
    shape: Dims
    strides: Dims
    """In elements, like `offset`."""
    offset: Dim = 0

    @classmethod
    def new(cls, shape: Dims, dtype: Any = np.float32, order: Sequence[int] | None = None) -> "View":
        """Of a block of its own, in which the axes lie in `order`, the outermost first."""
        axes = range(len(shape)) if order is None else order
        strides = dict(zip(axes, dense_strides([shape[axis] for axis in axes]), strict=True))
        block = Block(prod(shape) * np.dtype(dtype).itemsize)
        return cls(block, np.dtype(dtype), shape, tuple(strides[axis] for axis in range(len(shape))))

    @classmethod
    def of(cls, array: Array, recipe: Recipe | None = None) -> "View":
        array = np.asarray(array, order="C")
        return cls(Block(array.nbytes, array, recipe), array.dtype, array.shape, dense_strides(array.shape))

    @property
    def size(self) -> Dim:
        return prod(self.shape)

    @property
    def start(self) -> Dim:
        """In bytes, within its block."""
        return self.offset * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return self.block.content is not None

    @property
    def is_known(self) -> bool:
        """Whether it is a constant that does not vary with the sizes, as a slice of one may."""
        return self.is_constant and not is_open(self.offset, *self.shape, *self.strides)

    @property
    def is_dense(self) -> bool:
        return self.size == 1 or coalesce(self.shape, self.strides)[1] == (1,)

    @property
    def order(self) -> Dims:
        """The axes as they lie in memory, the outermost first."""
        walk = zip(self.shape, self.strides, strict=True)
        ranks = [(size not in (0, 1), -usual(stride), not is_open(stride)) for size, stride in walk]
        return tuple(sorted(range(len(self.shape)), key=ranks.__getitem__))

    def array(self) -> Array:
        """The values of a constant."""
        assert self.block.content is not None
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        elements = self.block.content.reshape(-1).view(self.dtype)  # bytes may be seen as words
        return np.lib.stride_tricks.as_strided(elements[self.offset :], self.shape, strides)

    def permuted(self, axes: Sequence[int]) -> "View":
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def broadcast(self, shape: Dims) -> "View":
        if any(
            own != 1 and is_open(own) != is_open(new) for own, new in zip(self.shape[::-1], shape[::-1], strict=False)
        ):
            raise OpenSizeError
        own = tuple(stride if size not in (0, 1) else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(own)) + own)

    def sliced(self, axis: int, indices: range | Run) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = indices.count if isinstance(indices, Run) else len(indices)
        strides[axis] = strides[axis] * indices.step
        offset = self.offset + indices.start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def split(self, axis: int, sizes: Sequence[Dim]) -> list["View"]:
        return [self.sliced(axis, Run(end - size, size)) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def can_reshape(self, shape: Dims) -> bool:
        return self._strides_as(shape) is not None

    def reshaped(self, shape: Dims) -> "View":
        """Splitting an axis, or adding and dropping axes of size 1, is always possible. Merging axes may not be."""
        strides = self._strides_as(shape)
        assert strides is not None
        return replace(self, shape=shape, strides=strides)

    def _strides_as(self, shape: Dims) -> Dims | None:
        runs = list(zip(*coalesce(self.shape, self.strides), strict=True))
        left, stride = runs.pop()
        strides = []
        for size in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return tuple(reversed(strides)) if left == 1 and not runs else None
