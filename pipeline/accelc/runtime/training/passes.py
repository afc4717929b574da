"""A forward and a backward pass that a framework calls in turn, and how the two together are judged.

The whole, from inputs and the gradients of outputs to outputs and the gradients of inputs, is what is tuned.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..compare import Verdict
from ..functions import Driver, Guarded, Stateful, Traffic, only
from ..runner import Buffer, Plan
from ..tensors import Array, Arrays, Sample
from .check import GRADIENT as THE_GRADIENT
from .check import digest, judge

GRADIENT = "gradient/"
"""Before an output's name it makes an input, and before an input's name an output."""
SAVED = "saved/"
"""Begins the names of what the forward pass leaves on the device for the backward one."""
FORWARD, BACKWARD = "forward", "backward"
_STAND_INS = {"nan": 12345.0, "posinf": 1e9, "neginf": -1e9}
"""A mask may hold infinities, which no sum would survive."""


@dataclass(frozen=True)
class WholePass(Driver):
    """A sample's outputs are digests, with the scales that their errors are measured on."""

    def check(self, function: Stateful, start: Arrays, samples: Sequence[Sample], tolerance: float) -> Verdict:
        self.reset(function, start)
        return judge([observed(self.run(function, sample.inputs)) for sample in samples], samples, tolerance)


def observed(results: Arrays) -> dict[str, Array]:
    def named(name: str) -> str:
        return f"{THE_GRADIENT}{name.removeprefix(GRADIENT)!r}" if name.startswith(GRADIENT) else name

    return {named(name): digest(np.nan_to_num(array, True, **_STAND_INS)) for name, array in results.items()}


@dataclass(frozen=True)
class Half:
    plan: Plan
    inputs: frozenset[str]


class Passes:
    """Any number of forward passes may await their backward ones. For one thread at a time."""

    def __init__(self, root: Path, forward: Half, backward: Half | None = None) -> None:
        self._forward = _Pass(root, forward)
        self._backward = backward and _Pass(root, backward, beside=self._forward)
        self._weights: dict[str, Buffer] = {}
        self._saved: dict[int, dict[str, Buffer]] = {}

    def forward(self, changed: Arrays, feeds: Arrays, call: int, ended: Iterable[int] = ()) -> dict[str, Array]:
        """`changed` has the weights that the device lacks, and `ended` the calls that will get no backward pass now.

        On the CPU, no array that is given or returned is copied.
        """
        for number in ended:
            self._saved.pop(number, None)
        self._weights |= self._forward.borrowed(changed)
        results, saved = self._forward.run_on(self._weights, feeds)
        if self._backward:
            if not self._forward.runner.shares_buffers:
                saved = self._backward.borrowed(self._forward.handed_over(saved))
            self._saved[call] = self._weights | saved
        return results

    def backward(self, call: int, gradients: Arrays, is_last: bool) -> dict[str, Array]:
        assert self._backward
        return self._backward.run_on(self._saved.pop(call) if is_last else self._saved[call], gradients)[0]

    def traffic(self) -> Traffic:
        each = [half.traffic() for half in (self._forward, self._backward) if half]
        return Traffic(sum(own.uploaded for own in each), sum(own.downloaded for own in each))


class _Pass(Guarded):
    """Its state is lent for one call, and moves on whatever the results are."""

    def __init__(self, root: Path, half: Half, beside: "_Pass | None" = None) -> None:
        super().__init__(root, half.plan, beside.runner if beside else None)
        self._inputs = half.inputs

    def run_on(self, state: Mapping[str, Buffer], feeds: Arrays) -> tuple[dict[str, Array], dict[str, Buffer]]:
        self._state = only(state, self._inputs)
        try:
            return self.run(only(feeds, self._inputs)), self._state
        finally:
            self._state = {}

    def borrowed(self, arrays: Arrays) -> dict[str, Buffer]:
        self._uploaded += sum(array.nbytes for array in arrays.values())
        return {name: self.runner.borrow(array) for name, array in arrays.items()}

    def handed_over(self, buffers: Mapping[str, Buffer]) -> dict[str, Array]:
        arrays = {name: self.runner.hand_over(buffer) for name, buffer in buffers.items()}
        self._downloaded += sum(array.nbytes for array in arrays.values())
        return arrays

    _download = handed_over

    @property
    def _has_state(self) -> bool:
        return True

    def _may_advance(self, results: Arrays) -> bool:
        return True
