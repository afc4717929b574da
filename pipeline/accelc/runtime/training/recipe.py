"""How a model is trained, and the numbers that the host gives each step."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..tensors import Array

Loss = Literal["cross-entropy", "mse", "bce", "model"]
Optimizer = Literal["sgd", "adam", "adamw", "rmsprop"]

# The inputs and outputs of a step, beside the model's own inputs.
LABELS = "labels"
LOSS = "step/loss"
ROWS = "step/rows"
SEED = "step/seed"
RATE = "step/rate"
EPSILON = "step/epsilon"
DECAY = "step/decay"
SHRINK = "step/shrink"
CLIP = "step/clip"
# Before a weight's name: the weight, and the optimiser's decaying sums of its gradients and of their squares.
WEIGHT = "weight/"
MOMENTUM = "momentum/"
SQUARES = "squares/"
NEXT = "next/"
"""Before an input's name, the output that is that input in the next step."""

IGNORED_LABEL = -100
SEED_LENGTH = 4
SEED_MODULUS = 2048
_NO_LIMIT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Recipe:
    loss: Loss
    optimizer: Optimizer
    lr: float
    momentum: float
    """For Adam and AdamW, the first beta."""
    weight_decay: float = 0.0
    freeze: tuple[str, ...] = ()
    clip: float | None = None
    keras: bool = False
    """Whether the optimiser follows Keras's formulas and defaults, and not PyTorch's."""

    @property
    def is_adam(self) -> bool:
        return self.optimizer in ("adam", "adamw")

    @property
    def is_plain_descent(self) -> bool:
        return self.optimizer == "sgd" and not self.momentum

    @property
    def decays_apart(self) -> bool:
        """Whether weight decay shrinks the weights, in place of adding to their gradients."""
        return self.keras or self.optimizer == "adamw" or self.is_plain_descent

    @property
    def memory(self) -> float:
        """How much of the sum of squares a step keeps."""
        return 0.999 if self.is_adam else 0.9 if self.keras else 0.99

    def hyperparameters(self, step: int, lr: float) -> dict[str, Array]:
        """For the step of this number, counted from one.

        The device keeps plain decaying sums, and the factors that make them unbiased means are applied here.
        """
        rate, epsilon = lr, 1e-7 if self.keras else 1e-8
        root = math.sqrt(1 - self.memory)
        if self.is_adam:
            unbiased_root = root / math.sqrt(1 - self.memory**step)
            rate *= (1 - self.momentum) / (1 - self.momentum**step) / unbiased_root
            epsilon /= root if self.keras else unbiased_root
        elif self.optimizer == "rmsprop":
            rate /= root
            epsilon /= root**2 if self.keras else root
        numbers = {
            RATE: rate,
            EPSILON: epsilon,
            DECAY: self.weight_decay,
            SHRINK: 1 - lr * self.weight_decay,
            CLIP: self.clip or _NO_LIMIT,
        }
        return {name: np.array([number], np.float32) for name, number in numbers.items()} | {SEED: seed_of(step)}


def seed_of(step: int) -> Array:
    """Follows from the step's number alone, so that a resumed run draws what the whole run would have."""
    seed = np.random.default_rng(step).integers(SEED_MODULUS, size=SEED_LENGTH)
    seed[0] |= 1  # with only even numbers, the keys would lose a bit
    return seed.astype(np.float32)
