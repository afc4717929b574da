"""How the learning rate changes over a run of `accelc train`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from accelc.runtime.errors import InputError, did_you_mean

_RISE, _FIRST_SHARE, _LAST_SHARE = 0.3, 1 / 25, 1 / 25e4
"""Of one cycle, as PyTorch has them."""


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


def _one_cycle(done: float) -> float:
    if done < _RISE:
        return 1 - (1 - _FIRST_SHARE) * _cosine(done / _RISE)
    return _LAST_SHARE + (1 - _LAST_SHARE) * _cosine((done - _RISE) / (1 - _RISE))


_CURVES: dict[str, Callable[[float], float]] = {
    "constant": lambda _: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": _cosine,
    "step": lambda done: 0.1 ** math.floor(3 * done),
    "one-cycle": _one_cycle,
}


@dataclass(frozen=True)
class Schedule:
    curve: str = "constant"
    warmup: int = 0
    """The steps over which the rate first rises to its full size."""

    def __post_init__(self) -> None:
        if self.curve not in _CURVES:
            raise InputError(f"--schedule cannot be {self.curve!r}.", did_you_mean(self.curve, _CURVES))

    def share(self, taken: int, total: int) -> float:
        """Of the learning rate, after so many of a run's steps."""
        if taken < self.warmup:
            return (taken + 1) / self.warmup
        return _CURVES[self.curve]((taken - self.warmup) / (total - self.warmup))
