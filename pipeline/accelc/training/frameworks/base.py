"""What training asks of a framework. All of it lives in the process that holds the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, Arrays
from accelc.runtime.training.check import Observations, Steps
from accelc.runtime.training.recipe import Training, seed_of
from accelc.training.noise import uniform


@dataclass(frozen=True)
class Lesson:
    """What a framework needs in order to take the same steps as a step graph."""

    training: Training
    draws: tuple[tuple[int, ...], ...] = ()
    unreached: tuple[str, ...] = ()
    """Weights that are free to change, and to which the graph brings no gradient."""

    def noise(self, step: int) -> list[Array]:
        """The random numbers that the graph draws in this step."""
        return [uniform(number, shape, seed_of(step)) for number, shape in enumerate(self.draws)]

    def require_unreached(self, gradients: Arrays) -> None:
        if name := next((name for name in self.unreached if gradients[name].any()), None):
            raise InputError(
                f"accelc cannot train {name!r}: the exported graph has no gradient for it.", "--freeze it."
            )


class Reference(Protocol):
    def follow(self, weights: Arrays, steps: Steps) -> Observations:
        """Takes the steps with a new optimiser, and with the graph's random numbers."""

    def stepping(self, weights: Arrays, batch: Arrays) -> Callable[[], object]:
        """Something to time: a whole step as the framework's users would write it."""


def fitted(noise: Array, shape: tuple[int, ...]) -> Array:
    """The part of the graph's random numbers that falls on a short batch."""
    if noise.ndim == len(shape) and all(has >= needs for has, needs in zip(noise.shape, shape, strict=True)):
        return noise[tuple(map(slice, shape))]
    return noise.ravel().take(range(math.prod(shape)), mode="wrap").reshape(shape)
