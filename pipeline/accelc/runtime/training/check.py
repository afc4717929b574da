"""Judges a training step against what the source framework made of the same batches.

Each sample is one step. Its inputs are the batch and the learning rate. Its outputs are digests of what was observed,
each with the scale that an error in it is measured on.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..compare import Verdict
from ..functions import MAIN, Driver, Stateful, only
from ..tensors import Array, Arrays, Sample
from .recipe import EVALUATION, SQUARES, WEIGHT, Training
from .step import Stepper, filled, first_state, step_feeds

LR = "step/lr"
SCALE = "scale/"
THE_LOSS = "the loss"
GRADIENT = "the gradient of "
CHANGE = "the change in "

WATCHED_STEP = 2
"""After which the weights are compared: the first to use the optimiser's state."""
TIMING_LR = 1e-7
"""Timed steps all see one batch. Were it learnt, its gradients would shrink to subnormal numbers, which are slow."""

_DIGEST_LENGTH = 509  # a prime, so that no row or column of a weight falls on one place
_PROBING_LR = 2.0**16

Steps = Sequence[tuple[Arrays, float]]
"""Batches, each with its learning rate."""
Observations = list[dict[str, Array]]
"""For each step, by what it is in a user's words."""


@dataclass(frozen=True)
class StepDriver(Driver):
    training: Training

    def state(self, start: Arrays) -> Iterator[tuple[str, Array]]:
        return first_state(self.training, start)

    def feeds(self, inputs: Arrays) -> Arrays:
        return step_feeds(self.training, filled(batch_of(inputs), self.training.batch), 1, TIMING_LR)

    def check(self, function: Stateful, start: Arrays, samples: Sequence[Sample], tolerance: float) -> Verdict:
        steps = [(batch_of(sample.inputs), sample.inputs[LR].item()) for sample in samples]
        return judge(follow(Stepper(self.training.as_checked(), function), start, steps), samples, tolerance)


@dataclass(frozen=True)
class EvaluationDriver(Driver):
    training: Training

    def state(self, start: Arrays) -> Iterator[tuple[str, Array]]:
        return iter(only({WEIGHT + name: start[name] for name in start}, self.training.evaluation_inputs).items())

    def feeds(self, inputs: Arrays) -> Arrays:
        return only(filled(inputs, self.training.batch), self.training.evaluation_inputs)


def drivers_of(training: Training) -> dict[str, Driver]:
    return {MAIN: StepDriver(training), EVALUATION: EvaluationDriver(training)}


def judge(seen: Observations, samples: Sequence[Sample], tolerance: float) -> Verdict:
    worst = 0.0
    for number, (observed, sample) in enumerate(zip(seen, samples, strict=True), 1):
        for what, actual in observed.items():
            error = float(np.linalg.norm(actual - sample.outputs[what]) / sample.outputs[SCALE + what])
            if not math.isfinite(error):
                return Verdict(math.inf, f"in step {number}, {what} is not finite")
            if error > tolerance:
                return Verdict(error, f"in step {number}, {what} is off (error {error:.2g}, bound {tolerance:.2g})")
            worst = max(worst, error)
    return Verdict(worst)


def follow(stepper: Stepper, weights: Arrays, steps: Steps) -> Observations:
    training, gradients = stepper.training, probe_gradients(stepper, weights, steps[0][0])
    stepper.start(weights)
    losses, after = [], {}
    for number, (batch, lr) in enumerate(steps, 1):
        losses.append(stepper.step(batch, number, lr))
        if number == WATCHED_STEP:
            after = stepper.read(WEIGHT, (*training.trained, *training.statistics))
    return observe(losses, gradients, weights, after)


def batch_of(inputs: Arrays) -> dict[str, Array]:
    return {name: array for name, array in inputs.items() if name != LR}


def probe_gradients(stepper: Stepper, weights: Arrays, batch: Arrays) -> dict[str, Array]:
    """Reads the gradients off the very graph that ships, from a first step so long that no digit is lost in it."""
    training = stepper.training
    stepper.start(weights)
    groups = tuple(replace(group, lr=training.recipe.lr, weight_decay=0.0) for group in training.recipe.groups)
    bare = replace(training.recipe, weight_decay=0.0, clip=None, clip_norm=None, accumulate=1, groups=groups)
    stepper.step(batch, 1, _PROBING_LR, bare)
    moves = {name: weights[name] - moved for name, moved in stepper.read(WEIGHT, training.trained).items()}
    if training.recipe.optimizer == "sgd":
        parts = training.recipe.parts().values()
        lengths = {name: 1 + part.momentum * part.nesterov for part, weights in parts for name in weights or moves}
        return {name: move / np.float32(_PROBING_LR * lengths[name]) for name, move in moves.items()}
    return {name: np.copysign(np.sqrt(sums), moves[name]) for name, sums in stepper.read(SQUARES, moves).items()}


def observe(losses: Sequence[float], gradients: Arrays, start: Arrays, after: Arrays) -> Observations:
    """`gradients` are those of the first step, and `after` has the weights and statistics after the watched one."""
    seen: Observations = [{THE_LOSS: np.array([loss])} for loss in losses]
    with np.errstate(all="ignore"):
        seen[0] |= {f"{GRADIENT}{name!r}": digest(gradient) for name, gradient in gradients.items()}
        for name, array in after.items():
            if name in gradients:
                # Adam makes a full step of a gradient that is only rounding, so a change counts as its gradient does.
                seen[WATCHED_STEP - 1][f"{CHANGE}{name!r}"] = digest((array - start[name]) * np.abs(gradients[name]))
            else:
                seen[WATCHED_STEP - 1][f"the new {name!r}"] = digest(array)
    return seen


def digest(array: Array) -> Array:
    """A few sums, in which every element has its part."""
    flat = np.ravel(array)
    whole = flat.size - flat.size % _DIGEST_LENGTH
    sums = flat[:whole].reshape(-1, _DIGEST_LENGTH).sum(axis=0, dtype=np.float64)
    sums[: flat.size - whole] += flat[whole:]
    return np.asarray(sums[: flat.size])
