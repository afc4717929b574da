"""A graph after lowering: kernels in order, and the tensors that they work on."""

from dataclasses import dataclass, field

import onnx_ir as ir

from accelc.runtime.tensors import Array

from .kernels.base import Kernel
from .views import View


@dataclass(frozen=True, eq=False)
class Step:
    nodes: tuple[ir.Node, ...]
    """The node that it comes from, and those that were fused with it."""
    kernel: Kernel
    tensors: tuple[View, ...]
    """In the kernel's order."""
    weights: Array | None = None
    """Not yet packed."""

    @property
    def operator(self) -> str:
        return self.nodes[0].op_type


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
