"""How the weights that a kernel reads are made, at load, from those that the artifact stores once for all."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from ..devices import usable_cores
from ..errors import COPY_AGAIN, EngineError
from ..tensors import Array


@dataclass(frozen=True)
class Step:
    """Reads a dense array in its `shape`."""

    kind: Literal["pick", "pad", "scale", "mix", "cast", "round", "reinterpret"]
    shape: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    """To pick, the strides and then the first element. To pad, the new shape."""
    operand: str = ""
    """The name of a type, or float32 numbers in hexadecimal."""

    def apply(self, array: Array) -> Array:
        match self.kind:
            case "pick":
                *strides, first = self.sizes
                dense = np.ascontiguousarray(array)
                in_bytes = [stride * array.itemsize for stride in strides]
                return np.ndarray(self.shape, array.dtype, dense, first * array.itemsize, in_bytes)
            case "pad":
                padded = np.zeros(self.sizes, array.dtype)
                padded[tuple(map(slice, self.shape))] = array.reshape(self.shape)
                return padded
            case "scale":
                return np.asarray(array.reshape(self.shape) * self.floats[:, None])
            case "mix":  # `matmul` would wake a library's own threads, which then spin beside the kernels'
                rows, terms = self.floats.reshape(-1, self.shape[1]), array.reshape(self.shape)
                mixed = np.empty((len(terms), len(rows), self.shape[2]), np.float32)
                for start in range(0, self.shape[2], width := 2**16 // rows.size):
                    np.matmul(rows, terms[..., start : start + width], out=mixed[..., start : start + width])
                return mixed
            case "cast":
                return array.astype(self.operand)
            case "round":
                bits = array.view(np.uint32)
                nearest = ((bits >> 16 & 1) + 0x7FFF + bits >> 16).astype(np.uint16)
                return np.where(np.isnan(array), np.uint16(0x7FC0), nearest)
            case "reinterpret":
                return np.ascontiguousarray(array).reshape(-1).view(self.operand)

    @property
    def floats(self) -> Array:
        return np.frombuffer(bytes.fromhex(self.operand), np.float32)


@dataclass(frozen=True)
class Source:
    file: str
    """Empty for the variant's own file of constants."""
    dtype: np.dtype[Any]
    count: int
    offset: int = 0
    """In bytes."""


@dataclass(frozen=True)
class Recipe:
    """An array that is yet to be made. Its methods are NumPy's, and add steps."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    source: Source | None = None
    steps: tuple[Step, ...] = ()

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def reshape(self, *shape: int) -> Self:
        rest = prod(self.shape) // max(1, -prod(shape))
        return replace(self, shape=tuple(rest if size < 0 else size for size in shape))

    def strided(self, shape: Sequence[int], strides: Sequence[int], first: int = 0) -> Self:
        """Counts in elements."""
        walk = enumerate(zip(shape, strides, strict=True))
        is_dense = all(size == 1 or stride == prod(shape[axis + 1 :]) for axis, (size, stride) in walk)
        if is_dense and prod(shape) == prod(self.shape):
            return self.reshape(*shape)
        return self._then(Step("pick", tuple(shape), (*strides, first)), shape)

    def transpose(self, *axes: int) -> Self:
        return self.strided([self.shape[axis] for axis in axes], [prod(self.shape[axis + 1 :]) for axis in axes])

    def padded(self, axis: int, multiple: int) -> Self:
        """With zeros at the end of an axis."""
        shape = list(self.shape)
        shape[axis] += -shape[axis] % multiple
        return self if tuple(shape) == self.shape else self._then(Step("pad", self.shape, tuple(shape)), shape)

    def scaled(self, factors: Array) -> Self:
        """`factors` has its rank, and varies along neighbouring axes only."""
        last = max((axis for axis, size in enumerate(factors.shape) if size > 1), default=0)
        walk = (-1, factors.size, prod(self.shape[last + 1 :]) if factors.size > 1 else 1)
        return self._then(Step("scale", self.reshape(*walk).shape, operand=_hexadecimal(factors)), self.shape)

    def mixed(self, matrix: Array) -> Self:
        """`matrix @ self`, with three axes."""
        outer, _, inner = self.shape
        return self._then(Step("mix", self.shape, operand=_hexadecimal(matrix)), (outer, len(matrix), inner))

    def astype(self, dtype: Any) -> Self:
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self
        return replace(self._then(Step("cast", operand=dtype.name), self.shape), dtype=dtype)

    def rounded(self) -> Self:
        """From float32 to the bits of the nearest bf16."""
        return replace(self._then(Step("round"), self.shape), dtype=np.dtype(np.uint16))

    def view(self, dtype: Any) -> Self:
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self
        shape = (*self.shape[:-1], self.shape[-1] * self.dtype.itemsize // dtype.itemsize)
        return replace(self._then(Step("reinterpret", operand=dtype.name), shape), dtype=dtype)

    def apply(self, array: Array) -> Array:
        """With this in the place of its source. The result has its elements in order, but may have another shape."""
        for step in self.steps:
            array = step.apply(array)
        return array

    def make(self, root: Path, constants: str) -> Array:
        assert self.source is not None
        path, count = root / (self.source.file or constants), self.source.count
        array = np.fromfile(path, self.source.dtype, count, offset=self.source.offset) if path.is_file() else None
        if array is None or array.size < count:
            raise EngineError(f"{path} is missing, or is cut short.", COPY_AGAIN)
        return self.apply(array)

    def _then(self, step: Step, shape: Sequence[int]) -> Self:
        return replace(self, shape=tuple(shape), steps=(*self.steps, step))


@dataclass(frozen=True)
class Constant:
    offset: int
    """In bytes, in the memory of weights."""
    recipe: Recipe


def write_constants(
    memory: Array, constants: Sequence[Constant], root: Path, own: str, stored: Callable[[Any], Any] = np.dtype
) -> None:
    """`own` is the variant's file of constants, and `stored` gives the type in which another is held."""

    def write(constant: Constant) -> None:
        array = constant.recipe.make(root, own)
        np.ndarray(array.shape, stored(array.dtype), memory, constant.offset)[...] = array

    with ThreadPoolExecutor(min(8, usable_cores())) as threads:
        list(threads.map(write, constants))


def _hexadecimal(floats: Array) -> str:
    return floats.astype(np.float32).tobytes().hex()
