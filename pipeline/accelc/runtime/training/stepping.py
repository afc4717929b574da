"""Feeds a step graph."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from ..tensors import Array, Arrays
from .recipe import LOSS, MOMENTUM, ROWS, SQUARES, WEIGHT, Recipe
from .record import Training
from .resident import Stateful


@dataclass(frozen=True)
class Stepper:
    training: Training
    device: Stateful

    @property
    def state_names(self) -> list[str]:
        return [name for name in self.training.step_inputs if name.startswith((WEIGHT, MOMENTUM, SQUARES))]

    def start(self, weights: Arrays) -> None:
        """From these weights, with an optimiser that has seen nothing."""
        for name in self.state_names:
            weight = weights[name.partition("/")[2]]
            self.device.put({name: weight if name.startswith(WEIGHT) else np.zeros_like(weight)})

    def step(self, batch: Arrays, number: int, lr: float, recipe: Recipe | None = None) -> float:
        feeds = self.feeds(batch) | (recipe or self.training.recipe).hyperparameters(number, lr)
        return float(self.device.run(only(feeds, self.training.step_inputs))[LOSS].item())

    def feeds(self, batch: Arrays) -> dict[str, Array]:
        return filled(batch, self.training.batch)

    def read(self, kind: str, names: Iterable[str]) -> dict[str, Array]:
        state = self.device.get([kind + name for name in names])
        return {name.removeprefix(kind): array for name, array in state.items()}


def rows_in(batch: Arrays) -> int:
    return next((len(array) for array in batch.values() if array.ndim), 1)


def filled(batch: Arrays, size: int) -> dict[str, Array]:
    """A short batch repeats its rows, which then count for nothing. Zeros might not be valid inputs."""
    rows, positions = rows_in(batch), np.arange(size)
    whole = batch if rows == size else {name: array[positions % rows] for name, array in batch.items()}
    return {**whole, ROWS: (positions < rows).astype(np.float32)}


def only(arrays: Arrays, names: Collection[str]) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if name in names}
