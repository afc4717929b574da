"""A network as it is stored for one GPU architecture: a list of launches, and where each finds its tensors."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

ARENA, STRAYS, FIRST_PORT = range(3)
"""The memories that launches refer to. From `FIRST_PORT` on they are the inputs, the outputs, and the constants."""


def stored_type(dtype: Any) -> np.dtype[Any]:
    """WGSL has neither bytes nor 64 bits, and all GPUs share their templates."""
    given = np.dtype(dtype)
    return given if given == np.float16 else np.dtype(np.float32 if given.kind == "f" else np.int32)


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """On the host."""

    @property
    def stored_bytes(self) -> int:
        return prod(self.shape) * stored_type(self.dtype).itemsize


@dataclass(frozen=True)
class Place:
    """Bytes in one of the memories."""

    memory: int
    offset: int
    size: int


@dataclass(frozen=True)
class Constant:
    """Bytes in the file of weights."""

    offset: int
    size: int


@dataclass(frozen=True)
class StoredKernel:
    """Its code lies beside the layout, under its name."""

    threads: int
    writable: tuple[bool, ...]


@dataclass(frozen=True)
class StoredLaunch:
    kernel: str
    groups: int
    effort: float
    """Roughly how many multiply-adds could be done in its time."""
    tensors: tuple[Place, ...]
    layer: int


@dataclass(frozen=True)
class StoredGuard:
    """After a run, a 32-bit integer in `STRAYS` holds an index that was out of range, or else zero."""

    offset: int
    operator: str
    size: int


@dataclass(frozen=True)
class GpuProgram:
    format_version: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: tuple[Constant, ...]
    """In the order of the file, which all architectures share."""
    weights: int
    """The bytes in that file."""
    arena: int
    guards: tuple[StoredGuard, ...]
    kernels: dict[str, StoredKernel]
    launches: tuple[StoredLaunch, ...]
    layers: tuple[tuple[str, ...], ...]
    """For each, the results of the nodes that it computes."""
    uses_half: bool = False
