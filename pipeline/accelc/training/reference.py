"""The source framework's own steps, which candidates are checked on, and how far their results may lie from them.

Training amplifies rounding: a sum that falls on the other side of zero switches a ReLU's gradient, and Adam makes a
full step of any gradient. No one bound suits every model. So the framework also takes the steps from weights that are
nudged either way by a little more than rounding, and each result gets room for what that changed in it.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from accelc.runtime.compare import DEFAULT_TOLERANCE
from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, Arrays, Sample
from accelc.runtime.training.check import CHANGE, GRADIENT, LR, SCALE, THE_LOSS, Observations, Steps
from accelc.runtime.training.recipe import LABELS, Criterion, Recipe, Training, seed_of
from accelc.training.noise import uniform

_NUDGE = 4e-6
_ROOM = 3
"""How many times the effect of a nudge an error may be."""
_FLOOR = 0.02
"""A gradient that is truly zero, such as a bias's before a batch norm, is judged on this share of the largest."""
_GROWTH_A_STEP = 4


@dataclass(frozen=True)
class StepPlan:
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


def labelled(inputs: Arrays, recipe: Recipe, criterion: Criterion, seed: int) -> dict[str, Array]:
    if (spec := criterion.labels) is None:
        return dict(inputs)
    random, shape = np.random.default_rng(seed), tuple(map(int, spec.shape))
    labels = random.normal(size=shape) if recipe.loss == "mse" else random.integers(criterion.classes or 2, size=shape)
    if recipe.keras and recipe.loss == "own" and spec.dtype.kind == "f" and shape[1:] and shape[-1] > 1:
        # TensorFlow's gradient of a cross-entropy is right only for rows that add up to one.
        labels = random.integers(shape[-1], size=(*shape[:-1], 1)) == np.arange(shape[-1])
    return {**inputs, LABELS: np.asarray(labels, spec.dtype)}


def step_samples(reference: Reference, weights: Arrays, trained: Collection[str], steps: Steps) -> tuple[Sample, ...]:
    expected = reference.follow(weights, steps)
    _require_finite(expected)
    others = [reference.follow(nudged(weights, trained, sign), steps) for sign in (1, -1)]
    samples = []
    for index, ((batch, lr), seen) in enumerate(zip(steps, expected, strict=True)):
        scales = scales_for(seen, [other[index] for other in others], weights, _GROWTH_A_STEP**index)
        samples.append(Sample({**batch, LR: np.array(lr)}, seen | scales))
    return tuple(samples)


def without_room(samples: Sequence[Sample], weights: Arrays) -> Iterator[Sample]:
    """For a bound far above fp32's, with which the room would grow until any gradient passed."""
    for index, sample in enumerate(samples):
        seen = {what: digest for what, digest in sample.outputs.items() if not what.startswith(SCALE)}
        yield Sample(sample.inputs, seen | scales_for(seen, [seen], weights, _GROWTH_A_STEP**index))


def scales_for(seen: Arrays, when_nudged: Sequence[Arrays], weights: Arrays, growth: float = 1) -> dict[str, Array]:
    floors, scales = _floors(seen, weights), {}
    for what, digest in seen.items():
        drift = max(_size(other[what] - digest) for other in when_nudged)
        size = max(_size(digest), floors.get(what, 0.0)) * growth
        scales[SCALE + what] = np.array(size + _ROOM * drift / DEFAULT_TOLERANCE + np.finfo(np.float32).tiny)
    return scales


def nudged(weights: Arrays, trained: Collection[str], sign: int) -> dict[str, Array]:
    random = np.random.default_rng(0)
    factors = ((name, 1 + sign * _NUDGE * random.standard_normal(weights[name].shape, np.float32)) for name in trained)
    return {**weights, **{name: np.asarray(weights[name] * factor) for name, factor in factors}}


def _floors(seen: Arrays, weights: Arrays) -> dict[str, float]:
    floors = {THE_LOSS: _FLOOR}
    for kind in (GRADIENT, CHANGE):
        roots = {what: math.sqrt(array.size) for name, array in weights.items() if (what := f"{kind}{name!r}") in seen}
        largest = max((_size(seen[what]) / root for what, root in roots.items()), default=0.0)
        floors |= {what: _FLOOR * largest * root for what, root in roots.items()}
    return floors


def _size(digest: Array) -> float:
    return float(np.linalg.norm(digest))


def _require_finite(observations: Observations) -> None:
    for number, seen in enumerate(observations, 1):
        if what := next((what for what, digest in seen.items() if not np.isfinite(digest).all()), None):
            raise InputError(
                f"In step {number} of the model's own training, {what} is not finite, so nothing can be checked.",
                "Lower --lr, or give real samples with --inputs.",
            )
