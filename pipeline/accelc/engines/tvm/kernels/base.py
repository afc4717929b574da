"""What every kernel offers to the search and the linker."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from math import isqrt
from typing import Any

from accelc.engines.tvm.cpu import Cpu
from accelc.runtime.tensors import Array

Schedule = dict[str, Any]
"""JSON."""


@dataclass(frozen=True)
class Phase:
    """A TIR function of (addresses, task, workspace), whose tasks may run in any order, on any thread.

    The addresses are those of the scratch memory that a kernel's phases share, its packed weights, and its tensors.
    """

    function: Any
    tasks: int
    workspace: int = 0
    """Bytes that the thread has to itself."""
    subroutines: dict[str, Any] = field(default_factory=dict)
    """The TIR functions that it calls, by symbols that are derived from their content."""


@dataclass(frozen=True)
class Routine:
    phases: list[Phase]
    scratch: int = 0
    """Bytes."""


@dataclass(frozen=True)
class Kernel(ABC):
    """A computation with its shapes and strides. Equal kernels are compiled once."""

    @property
    def name(self) -> str:
        """Kernels that differ only in their epilogue have one name, and thus share their schedules."""
        texts = {part.name: str(getattr(self, part.name)) for part in fields(self) if part.name != "epilogue"}
        parts = (f"{name}={text.replace(' ', '')}" for name, text in texts.items() if text)
        return f"{type(self).__name__}({' '.join(parts)})"

    @property
    def effort(self) -> float:
        """Roughly how many multiplications a template does in its time, or 0 if it has nothing to tune."""
        return 0

    @abstractmethod
    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine: ...

    def default(self, cpu: Cpu) -> Schedule:
        """The best guess without measuring."""
        return {}

    def plain(self, cpu: Cpu) -> Schedule:
        """The simplest schedule, whose results the others must reproduce."""
        return {}

    def alternatives(self, best: Schedule, cpu: Cpu) -> Iterator[Schedule]:
        """What is worth measuring next, the most promising first."""
        return iter(())

    def pack(self, weights: Array, schedule: Schedule, cpu: Cpu) -> Array:
        """Lays the weights out in the order in which they are read."""
        return weights


@dataclass(frozen=True)
class Access:
    """How a kernel walks one of its tensors."""

    strides: tuple[int, ...]
    dtype: str = "float32"

    @property
    def is_turned(self) -> bool:
        """Whether it is contiguous down the rows, and not along them."""
        return self.strides[-2:-1] == (1,) and abs(self.strides[-1]) > 1


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def divisors(count: int) -> list[int]:
    """In rising order."""
    small = [size for size in range(1, isqrt(count) + 1) if count % size == 0]
    return sorted({*small, *(count // size for size in small)})


def tasks_for(elements: int, units: int, cpu: Cpu) -> int:
    """Into how many tasks to split light work that comes in `units`: enough to balance, each worth handing out."""
    wanted = min(elements // 4096, 8 * cpu.threads)
    return max(1, min(units, wanted - wanted % cpu.threads if wanted > cpu.threads else wanted))
