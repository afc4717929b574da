"""A network as it is stored for one GPU architecture: a list of launches, and where each finds its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ..launchers.base import ALIGNMENT
from .cpu_program import StoredGuard
from .formulas import Formulas, Number, Port
from .recipes import Recipe

ARENA, STRAYS, SIZES, FIRST_PORT = range(4)
"""The memories that launches refer to. From `FIRST_PORT` on they are the inputs, the outputs, and the constants."""
MOST_ELEMENTS = 2**31 - 2**16
"""What a kernel's indices can count, with room for the threads that overhang."""


def stored_type(dtype: Any) -> np.dtype[Any]:
    """WGSL has neither bytes nor 64 bits, and all GPUs share their templates."""
    given = np.dtype(dtype)
    return given if given == np.float16 else np.dtype(np.float32 if given.kind == "f" else np.int32)


def stored_bytes(shape: Sequence[int], dtype: Any) -> int:
    return aligned_size(prod(shape) * stored_type(dtype).itemsize)


def aligned_size(size: int) -> int:
    """Up to the next place where a tensor may start."""
    return max(ALIGNMENT, size + -size % ALIGNMENT)


@dataclass(frozen=True)
class Place:
    """Bytes in one of the memories."""

    memory: int
    offset: Number
    size: Number


@dataclass(frozen=True)
class StoredKernel:
    """Its code lies beside the layout, under its name."""

    threads: int
    writable: tuple[bool, ...]


@dataclass(frozen=True)
class StoredLaunch:
    kernel: str
    groups: Number
    effort: Number
    """Roughly how many multiply-adds could be done in its time."""
    tensors: tuple[Place, ...]
    layer: int


@dataclass(frozen=True)
class GpuProgram:
    format_version: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: tuple[Recipe, ...]
    formulas: Formulas
    sizes: tuple[Number, ...]
    """What the memory `SIZES` holds, for kernels that depend on open axes."""
    arena: Number
    guards: tuple[StoredGuard, ...]
    """Their integers have 32 bits, and lie in `STRAYS`."""
    kernels: dict[str, StoredKernel]
    launches: tuple[StoredLaunch, ...]
    layers: tuple[tuple[str, ...], ...]
    """For each, the results of the nodes that it computes."""
    uses_half: bool = False
