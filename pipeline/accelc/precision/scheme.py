"""What the search for an accurate graph asks of a precision."""

from collections.abc import Collection, Iterable
from typing import Protocol

import onnx_ir as ir

from accelc.runtime.tensors import Array, Arrays


class Scheme(Protocol):
    """Knows one graph, and has seen what flows through it."""

    layers: list[str]
    """The parts that can be narrowed, each by itself."""
    unfit: list[str]
    """The nodes that stay in float whatever happens, since their values do not fit."""

    def narrowed(self, layers: Collection[str]) -> ir.Model:
        """A new model, with fp32 inputs and outputs, in which only these layers are narrow."""

    def run(self, layers: Collection[str], batches: Iterable[Arrays]) -> list[dict[str, Array]]:
        """That model's results, as near as the CPU can give them."""
