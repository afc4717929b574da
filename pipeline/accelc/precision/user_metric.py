"""A metric that is the user's own function."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accelc.runtime.errors import InputError, message_of
from accelc.runtime.metrics import Figure, Metric
from accelc.runtime.tensors import Array, Arrays, Sample
from accelc.sources.scripts import load_function

UserFunction = Callable[[Any, Any], object]

_CHANGE_ALLOWED = 0.01
_CONTRACT = (
    "It is called as NAME(expected, actual), with fp32's and the reduced precision's outputs as dicts of arrays by "
    "name, and gives a number, or True for good enough."
)


@dataclass(frozen=True)
class UserMetric(Metric):
    """What the function gives for fp32 against itself is the ideal, so larger or smaller may be better."""

    function: UserFunction
    limit: float | None = None

    def figures(self, results: Sequence[Arrays], samples: Sequence[Sample], slack: float = 1.0) -> list[Figure]:
        value = self._call(results, samples)
        if isinstance(value, bool):
            return [Figure(float(value), 1.0, value, f"{self.name} gives {value}")]
        ideal = self._call([sample.outputs for sample in samples], samples)
        if math.isnan(ideal) or (self.limit is None and math.isinf(ideal)) or self.limit == ideal != value:
            hint = "Give it a bound that differs from that, as in FILE.py:NAME=30, or let it give True or False."
            raise InputError(f"The metric {self.name} gives {ideal:g} for fp32 against itself.", hint)
        if self.limit is None:
            room = slack * _CHANGE_ALLOWED * (abs(ideal) or 1)
            bound, is_met = ideal + math.copysign(room, value - ideal or -ideal), abs(value - ideal) <= room
        else:
            bound = self.limit if math.isinf(ideal) else ideal + slack * (self.limit - ideal)
            is_met = value >= bound if ideal > self.limit else value <= bound
        text = f"{self.name} gives {value:.6g}, where fp32 gets {ideal:.6g} (bound {bound:.6g})"
        # JSON has no infinity.
        return [Figure(float(np.nan_to_num(value)), bound, is_met, text)]

    def _call(self, results: Sequence[Arrays], samples: Sequence[Sample]) -> float:
        expected, actual = (_joined(side, samples) for side in ([sample.outputs for sample in samples], results))
        try:
            given: Any = self.function(expected, actual)
        except (Exception, SystemExit) as error:
            problem = f"The metric {self.name} failed: {type(error).__name__}: {message_of(error)}"
            raise InputError(problem, f"{_CONTRACT} The outputs are: {', '.join(expected)}.") from error
        if hasattr(given, "item") and math.prod(given.shape) == 1:
            given = given.item()
        if not isinstance(given, int | float):
            raise InputError(f"The metric {self.name} gives a {type(given).__name__}, and not one number.", _CONTRACT)
        return given


def load_metric(spec: str) -> UserFunction:
    return load_function(spec, "--metric", _CONTRACT)


def _joined(outputs: Sequence[Arrays], samples: Sequence[Sample]) -> dict[str, Array | list[Array]]:
    """Copies, joined along the batch axis. Where one output has none, or varies in size, each is a list by batch."""
    expected = samples[0].outputs
    is_batched = all(
        any(array.shape[:1] == given.shape[:1] != () for given in sample.inputs.values())
        and array.shape[1:] == expected[name].shape[1:]
        for sample in samples for name, array in sample.outputs.items()
    )  # fmt: skip
    arrays = {name: [np.array(each[name]) for each in outputs] for name in expected}
    return {name: np.concatenate(each) if is_batched else each for name, each in arrays.items()}
