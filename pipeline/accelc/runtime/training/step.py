"""Feeds a training step, and refuses a batch that a device would get wrong without a word."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from ..errors import InputError
from ..functions import HEADROOM, Stateful, only
from ..tensors import Array, Arrays, TensorSpec, format_shape
from .recipe import LABELS, LOSS, ROWS, WEIGHT, Recipe, Training
from .scaling import LONGEST_GRADIENT, LOSS_SCALE, LossScale


@dataclass(frozen=True)
class Stepper:
    training: Training
    device: Stateful
    scale: LossScale = field(default_factory=LossScale)

    def start(self, weights: Arrays) -> None:
        """From these weights, with an optimiser that has seen nothing."""
        for name, array in first_state(self.training, weights):
            self.device.put({name: array})

    def step(self, batch: Arrays, number: int, lr: float, recipe: Recipe | None = None) -> float:
        """A step whose gradients overflow is taken again at a lower scale, so no batch is lost."""
        batch, scale = self.filled(batch), self.scale
        while True:
            results = self.device.run(step_feeds(self.training, batch, number, lr, recipe, scale))
            loss = float(results[LOSS].item())
            if HEADROOM not in results or not math.isfinite(loss):
                return loss
            if 0 < (headroom := results[HEADROOM].item()) < math.inf:
                self.scale.follow(number, scale, LONGEST_GRADIENT - headroom)
                return loss
            scale = scale.lowered()

    def filled(self, batch: Arrays) -> dict[str, Array]:
        return filled(batch, self.training.batch)

    def read(self, kind: str, names: Iterable[str]) -> dict[str, Array]:
        state = self.device.get([kind + name for name in names])
        return {name.removeprefix(kind): array for name, array in state.items()}


def first_state(training: Training, weights: Arrays) -> Iterator[tuple[str, Array]]:
    for name in training.state_names:
        weight = weights[name.partition("/")[2]]
        yield name, weight if name.startswith(WEIGHT) else np.zeros_like(weight)


def step_feeds(
    training: Training,
    batch: Arrays,
    number: int,
    lr: float,
    recipe: Recipe | None = None,
    scale: LossScale | None = None,
) -> Arrays:
    """`batch` has been `filled`."""
    numbers = (recipe or training.recipe).hyperparameters(number, lr)
    numbers[LOSS_SCALE] = np.array([(scale or LossScale()).value], np.float32)
    return only({**batch, **numbers}, training.step_inputs)


def rows_in(batch: Arrays) -> int:
    return next((len(array) for array in batch.values() if array.ndim), 1)


def filled(batch: Arrays, size: int) -> dict[str, Array]:
    """A short batch repeats its rows, which then count for nothing. Zeros might not be valid inputs."""
    rows, positions = rows_in(batch), np.arange(size)
    whole = batch if rows == size else {name: array[positions % rows] for name, array in batch.items()}
    return {**whole, ROWS: (positions < rows).astype(np.float32)}


def checked_batch(
    batch: Mapping[str, npt.ArrayLike], specs: Sequence[TensorSpec], training: Training
) -> dict[str, Array]:
    """Any number of rows is let through where every input leads with the batch."""
    expected = f"A batch has {'; '.join(map(str, specs))}."
    if not isinstance(batch, Mapping):
        raise InputError(f"A batch goes in a dict, by name; given {type(batch).__name__}.", expected)
    names = [spec.name for spec in specs]
    problems = [f"{name!r} is missing" for name in names if name not in batch]
    problems += [f"{name!r} is not an input" for name in batch if name not in names]
    if problems:
        raise InputError(f"Wrong inputs: {', '.join(problems)}.", expected)
    arrays = {name: np.asarray(batch[name], order="C") for name in names}
    rows = arrays[names[0]].shape[:1]
    for spec in specs:
        array = arrays[spec.name]
        shape = (*rows, *spec.shape[1:]) if has_rows(specs, training.batch) and any(rows) else spec.shape
        if (array.shape, array.dtype) != (shape, spec.dtype):
            raise InputError(
                f"Input {spec.name!r} should be {spec.dtype} {format_shape(shape)}, "
                f"and is {array.dtype} {format_shape(array.shape)}."
            )
        if problem := out_of_range(spec.name, array, training):
            raise InputError(f"Input {problem}.")
    return arrays


def has_rows(specs: Sequence[TensorSpec], batch: int) -> bool:
    return all(spec.shape[:1] == (batch,) for spec in specs)


def out_of_range(name: str, array: Array, training: Training, first_row: int = 0) -> str | None:
    """Describes the first value that is no class, no row of its table, or no probability."""
    if classes := training.classes_of(name):
        wrong = (array < 0) | (array >= classes.count)
        wrong = wrong if classes.ignored is None else wrong & (array != classes.ignored)
        allowed = f"the model has {classes.count} classes, 0 to {classes.count - 1}"
    elif name == LABELS and training.recipe.loss == "bce":
        wrong, allowed = (array < 0) | (array > 1), "bce takes labels from 0 to 1"
    elif limit := training.index_limits.get(name):
        wrong, allowed = (array < 0) | (array >= limit), f"the table that it indexes has {limit} rows"
    else:
        return None
    if not wrong.any():
        return None
    row = first_row + int(np.nonzero(np.atleast_1d(wrong))[0][0])
    return f"{name!r} is out of range: it has {array[wrong][0]} in row {row}, and {allowed}"
