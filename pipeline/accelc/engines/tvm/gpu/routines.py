"""An operator's kernels once they are compiled, and how they see their tensors. None of this needs TVM."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from accelc.runtime.launchers.base import ALIGNMENT, Kernel
from accelc.runtime.runners.gpu_program import stored_type
from accelc.runtime.tensors import Array

from ..frontend.views import View
from ..shapes import round_up
from . import VECTOR


@dataclass(frozen=True)
class Tensor:
    """All that a kernel's code depends on of one of its tensors, but for the strides, which its operator has."""

    slot: int
    """Its position among the launch's tensors, which the packed weights follow. Scratch memories count from -1 down."""
    dtype: str = "float32"
    """On the host."""
    offset: int = 0
    """In elements, from where it is bound."""
    is_constant: bool = False
    size: int = 0
    """In elements, for a scratch memory."""

    @classmethod
    def of(cls, view: View, slot: int) -> "Tensor":
        skipped = window_of(view).start // stored_type(view.dtype).itemsize
        return cls(slot, view.dtype.name, view.offset - skipped, view.is_constant)

    @classmethod
    def scratch(cls, number: int, size: int, dtype: str = "float32") -> "Tensor":
        """Memory that an operator's kernels share with each other."""
        return cls(-1 - number, dtype, size=size)

    @classmethod
    def unrounded(cls, number: int, size: int, dtype: str) -> "Tensor":
        """Scratch memory for what is computed in a type, such as partial totals. For fp16 that is fp32."""
        return cls.scratch(number, size, dtype.replace("float16", "float32"))

    @property
    def stored(self) -> str:
        return stored_type(self.dtype).name

    def is_aligned(self, *strides: int) -> bool:
        return all(count % VECTOR == 0 for count in (self.offset, *strides))


def tensors_of(views: Sequence[View], weights: View | None) -> tuple[Tensor, ...]:
    packed = [Tensor(len(views), weights.dtype.name, is_constant=True)] if weights else []
    return (*(Tensor.of(view, slot) for slot, view in enumerate(views)), *packed)


def as_stored(array: Array) -> Array:
    """Its bytes on the device, filled up to the next place where a tensor may start."""
    stored = np.ascontiguousarray(array, stored_type(array.dtype))
    content = stored.reshape(-1).view(np.uint8)
    return np.pad(content, (0, -content.size % ALIGNMENT if content.size else ALIGNMENT))


def stored_bytes(view: View) -> int:
    """Of its whole block."""
    return round_up(max(1, view.block.size // view.dtype.itemsize) * stored_type(view.dtype).itemsize, ALIGNMENT)


def window_of(view: View) -> range:
    """The bytes of its block that are bound for it: from as near to its lowest element as drivers allow."""
    lowest = view.offset + sum(
        min(0, (size - 1) * stride) for size, stride in zip(view.shape, view.strides, strict=True)
    )
    return range(lowest * stored_type(view.dtype).itemsize // ALIGNMENT * ALIGNMENT, stored_bytes(view))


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
    groups: int
    tensors: tuple[Tensor, ...]
    """In the order of the kernel's arguments."""
    shared_bytes: int
    effort: float


def scratch_bytes(phases: Sequence[CompiledPhase]) -> dict[int, int]:
    """By slot."""
    scratch = (tensor for phase in phases for tensor in phase.tensors if tensor.slot < 0)
    return {tensor.slot: round_up(tensor.size * stored_type(tensor.dtype).itemsize, ALIGNMENT) for tensor in scratch}
