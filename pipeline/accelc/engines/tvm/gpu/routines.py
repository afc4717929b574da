"""An operator's kernels once they are compiled, and how they see their tensors. None of this needs TVM."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accelc.runtime.kernels.gpu_program import stored_type
from accelc.runtime.launchers.base import ALIGNMENT, Kernel
from accelc.runtime.tensors import Array

from ..frontend.views import View
from ..shapes import Run, round_up
from ..sizes import Dim, Size, is_open, larger, smaller
from . import VECTOR


@dataclass(frozen=True)
class Tensor:
    """All that a kernel's code depends on of one of its tensors, but for the strides, which its operator has."""

    slot: int
    """Its position among the launch's tensors, which the packed weights follow. Scratch memories count from -1 down."""
    dtype: str = "float32"
    """On the host."""
    offset: Dim = 0
    """In elements, from where it is bound."""
    is_constant: bool = False
    size: Dim = 0
    """In elements, for a scratch memory."""

    @classmethod
    def of(cls, view: View, slot: int) -> "Tensor":
        skipped = window_of(view).start // stored_type(view.dtype).itemsize
        return cls(slot, view.dtype.name, view.offset - skipped, view.is_constant)

    @classmethod
    def scratch(cls, number: int, size: Dim, dtype: str = "float32") -> "Tensor":
        """Memory that an operator's kernels share with each other."""
        return cls(-1 - number, dtype, size=size)

    @classmethod
    def unrounded(cls, number: int, size: Dim, dtype: str) -> "Tensor":
        """Scratch memory for what is computed in a type, such as partial totals. For fp16 that is fp32."""
        return cls.scratch(number, size, dtype.replace("float16", "float32"))

    @property
    def stored(self) -> str:
        return stored_type(self.dtype).name

    def is_aligned(self, *strides: Dim) -> bool:
        return all(count % VECTOR == 0 for count in (self.offset, *strides))


TOLD = Tensor(1 << 16, "int32", is_constant=True)
"""The values of a kernel's open sizes."""


def tensors_of(views: Sequence[View], weights: View | None) -> tuple[Tensor, ...]:
    packed = [Tensor(len(views), weights.dtype.name, is_constant=True)] if weights else []
    return (*(Tensor.of(view, slot) for slot, view in enumerate(views)), *packed)


def as_stored(array: Array) -> Array:
    """Its bytes on the device, filled up to the next place where a tensor may start."""
    stored = np.ascontiguousarray(array, stored_type(array.dtype))
    content = stored.reshape(-1).view(np.uint8)
    return np.pad(content, (0, -content.size % ALIGNMENT if content.size else ALIGNMENT))


def whole_bytes(elements: Dim, dtype: Any) -> Dim:
    """On the device, up to the next place where a tensor may start."""
    return round_up(larger(1, elements) * stored_type(dtype).itemsize, ALIGNMENT)


def block_bytes(view: View) -> Dim:
    return whole_bytes(view.block.size // view.dtype.itemsize, view.dtype)


def window_of(view: View) -> Run:
    """The bytes of its block that are bound for it: from as near to its lowest element as drivers allow."""
    steps = ((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    lowest = view.offset + sum(smaller(0, step) for step in steps)
    start = 0 if is_open(lowest) else lowest * stored_type(view.dtype).itemsize // ALIGNMENT * ALIGNMENT
    return Run(start, block_bytes(view) - start)


@dataclass(frozen=True)
class Binary:
    """What a generator made. The figures are zero where only the driver's own compiler will know them."""

    code: bytes
    listing: str = field(default="", repr=False)
    """The source text, or a Radeon's assembly."""
    registers: int = 0
    spilled_bytes: int = 0


@dataclass(frozen=True)
class CompiledPhase:
    kernel: Kernel
    binary: Binary
    groups: Dim
    tensors: tuple[Tensor, ...]
    """In the order of the kernel's arguments."""
    shared_bytes: int
    effort: Dim
    sizes: tuple[Size, ...] = ()


def scratch_bytes(phases: Sequence[CompiledPhase]) -> dict[int, Dim]:
    """By slot."""
    scratch = (tensor for phase in phases for tensor in phase.tensors if tensor.slot < 0)
    return {tensor.slot: whole_bytes(tensor.size, tensor.dtype) for tensor in scratch}
