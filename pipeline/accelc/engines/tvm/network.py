"""A graph after lowering: kernels in order, and the tensors that they work on."""

from dataclasses import dataclass, field

from accelc.runtime.tensors import Array

from .kernels.base import Kernel
from .views import View


@dataclass(frozen=True, eq=False)
class Step:
    operator: str
    """The ONNX operator that it comes from, for messages."""
    kernel: Kernel
    tensors: tuple[View, ...]
    """In the kernel's order."""
    weights: Array | None = None
    """Not yet packed."""


@dataclass(frozen=True)
class IndexCheck:
    """Where a call leaves an index that was out of range, for the runner to report."""

    stray: View
    operator: str
    size: int


@dataclass
class Network:
    inputs: dict[str, View] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    checks: list[IndexCheck] = field(default_factory=list)
