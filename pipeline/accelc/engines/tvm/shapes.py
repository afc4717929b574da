"""Arithmetic on sizes and strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt, prod
from typing import TypeVar, cast

from .sizes import Dim, is_open

Dims = tuple[Dim, ...]
Whole = TypeVar("Whole", bound=Dim)


def ceil_div(count: Whole, size: Dim) -> Whole:
    given: Dim = count
    return cast(Whole, (given + size - 1) // size if is_open(given, size) and given % size else -(-given // size))


def round_up(count: Whole, size: int) -> Whole:
    return cast(Whole, ceil_div(count, size) * size)


def divisors(count: int) -> list[int]:
    """In rising order."""
    small = [size for size in range(1, isqrt(count) + 1) if count % size == 0]
    return sorted({*small, *(count // size for size in small)})


def dense_strides(shape: Sequence[Dim]) -> Dims:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def coalesce(shape: Dims, *strides: Dims) -> tuple[Dims, ...]:
    """The same walk over as few axes as all of `strides` allow, but at least one: the shape, then each's strides."""
    axes: list[Dims] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size not in (0, 1):
            merges = axes and all(outer == size * step for outer, step in zip(axes[-1][1:], steps, strict=True))
            axes.append((size * axes.pop()[0] if merges else size, *steps))
    return tuple(zip(*(axes or [(1,) * (1 + len(strides))]), strict=True))


@dataclass(frozen=True)
class Run:
    """A `range` whose start and length may be open."""

    start: Dim
    count: Dim
    step: int = 1

    def __bool__(self) -> bool:
        return is_open(self.count) or self.count > 0


@dataclass(frozen=True)
class Axes:
    """Axes that are walked as one."""

    shape: Dims
    strides: Dims

    @classmethod
    def of(cls, shape: Dims, strides: Dims) -> "Axes":
        return cls(*coalesce(shape, strides))

    def __str__(self) -> str:
        return ",".join(f"{size}:{stride}" for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> Dim:
        return prod(self.shape)

    def blocks(self) -> dict[Dim, "Axes"]:
        """By their size, the ways to split the walk into equal blocks, each of which is itself a walk."""
        return {
            part * prod(self.shape[axis + 1 :]): Axes.of((part, *self.shape[axis + 1 :]), self.strides[axis:])
            for axis, size in enumerate(self.shape)
            for part in ([size] if is_open(size) else divisors(size))
        }

    def between(self, block: int) -> "Axes":
        """The walk over the starts of blocks of a size that `blocks` offers."""
        shape, strides = list(self.shape), list(self.strides)
        while block > shape[-1]:
            block //= shape.pop()
            strides.pop()
        return Axes.of((*shape[:-1], shape[-1] // block), (*strides[:-1], strides[-1] * block))
