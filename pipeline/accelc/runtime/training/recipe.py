"""How a model is trained, as a manifest records it, and the numbers that the host gives each step."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from ..tensors import Array, TensorSpec
from .scaling import LOSS_SCALE

Loss = Literal["cross-entropy", "mse", "bce", "model"]
AnyLoss = Literal[Loss, "own"]
"""The last is a function of the user's own."""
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
CLIP_NORM = "step/clip-norm"
EARLIER = "step/earlier"
SHARE = "step/share"
UPDATES = "step/updates"
# Before a weight's name: the weight, and the optimiser's decaying sums of its gradients and of their squares.
WEIGHT = "weight/"
MOMENTUM = "momentum/"
SQUARES = "squares/"
ACCUMULATED = "accumulated/"
"""The gradients of the steps since the last update."""

IGNORED_LABEL = -100
SEED_LENGTH = 4
SEED_MODULUS = 2048
_NO_LIMIT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Group:
    """Weights whose settings take the places of the recipe's own."""

    weights: tuple[str, ...]
    optimizer: Optimizer
    lr: float
    momentum: float
    weight_decay: float
    beta: float
    epsilon: float
    nesterov: bool


@dataclass(frozen=True)
class Recipe:
    loss: AnyLoss
    optimizer: Optimizer
    lr: float
    momentum: float
    """For Adam and AdamW, the first beta."""
    weight_decay: float = 0.0
    freeze: tuple[str, ...] = ()
    clip: float | None = None
    keras: bool = False
    """Whether the optimiser follows Keras's formulas and defaults, and not PyTorch's."""
    beta: float | None = None
    """How much of the sum of squares a step keeps. Like `epsilon`, it is the framework's by default."""
    epsilon: float | None = None
    nesterov: bool = False
    groups: tuple[Group, ...] = ()
    """If there are any, only their weights are trained. A step's learning rate scales theirs in proportion."""
    class_weights: tuple[float, ...] = ()
    label_smoothing: float = 0.0
    clip_norm: float | None = None
    accumulate: int = 1

    def parts(self) -> dict[str, tuple["Recipe", tuple[str, ...] | None]]:
        """By what follows the names of its numbers, each group as a recipe, with its weights or None for all."""
        parts = {}
        for number, group in enumerate(self.groups):
            settings = {name: value for name, value in vars(group).items() if name != "weights"}
            parts[f"/{number}"] = replace(self, **settings), group.weights
        return dict(parts) or {"": (self, None)}

    @property
    def is_adam(self) -> bool:
        return self.optimizer in ("adam", "adamw")

    @property
    def is_plain_descent(self) -> bool:
        """Whether all gradients need only be multiplied by one rate."""
        is_alone = not (self.groups or self.clip_norm) and self.accumulate == 1
        return self.optimizer == "sgd" and not self.momentum and is_alone

    @property
    def decays_apart(self) -> bool:
        """Whether weight decay shrinks the weights, in place of adding to their gradients."""
        return self.keras or self.optimizer == "adamw" or self.is_plain_descent

    @property
    def memory(self) -> float:
        if self.beta is not None:
            return self.beta
        return 0.999 if self.is_adam else 0.9 if self.keras else 0.99

    def hyperparameters(self, step: int, lr: float) -> dict[str, Array]:
        """For the step of this number, counted from one."""
        updates, place = divmod(step - 1, self.accumulate)
        numbers = {
            CLIP_NORM: self.clip_norm or _NO_LIMIT,
            EARLIER: place > 0,
            SHARE: 1 / self.accumulate,
            UPDATES: place == self.accumulate - 1,
        }
        for suffix, (part, _) in self.parts().items():
            own = part._numbers(updates + 1, lr * (part.lr / self.lr))
            numbers |= {name + suffix: number for name, number in own.items()}
        return {name: np.array([number], np.float32) for name, number in numbers.items()} | {SEED: seed_of(step)}

    def _numbers(self, step: int, lr: float) -> dict[str, float]:
        """The device keeps plain decaying sums, and the factors that make them unbiased means are applied here."""
        rate, epsilon = lr, (1e-7 if self.keras else 1e-8) if self.epsilon is None else self.epsilon
        root = math.sqrt(1 - self.memory)
        if self.is_adam:
            unbiased_root = root / math.sqrt(1 - self.memory**step)
            rate *= (1 - self.momentum) / (1 - self.momentum**step) / unbiased_root
            epsilon /= root if self.keras else unbiased_root
        elif self.optimizer == "rmsprop":
            rate /= root
            epsilon /= root**2 if self.keras else root
        return {
            RATE: rate,
            EPSILON: epsilon,
            DECAY: self.weight_decay,
            SHRINK: 1 - lr * self.weight_decay,
            CLIP: self.clip or _NO_LIMIT,
        }


def seed_of(step: int) -> Array:
    """Follows from the step's number alone, so that a resumed run draws what the whole run would have."""
    seed = np.random.default_rng(step).integers(SEED_MODULUS, size=SEED_LENGTH)
    seed[0] |= 1  # with only even numbers, the keys would lose a bit
    return seed.astype(np.float32)


EVALUATION = "evaluation"
"""The function that runs a training model as for inference."""


@dataclass(frozen=True)
class Criterion:
    """How the loss reads the model."""

    output: str
    labels: TensorSpec | None = None
    classes: int | None = None
    class_axis: int | None = None
    probabilities: bool = False
    """Whether the model ends in the softmax or sigmoid that the loss would otherwise apply."""
    ignored: int = IGNORED_LABEL
    """The label that counts for nothing."""


@dataclass(frozen=True)
class Classes:
    count: int
    ignored: int | None


@dataclass(frozen=True)
class Training:
    recipe: Recipe
    criterion: Criterion
    batch: int
    smallest_batch: int
    """A step takes this many rows or more, up to `batch`."""
    step_inputs: tuple[str, ...]
    evaluation_inputs: tuple[str, ...]
    trained: tuple[str, ...]
    statistics: tuple[str, ...] = ()
    aliases: dict[str, str] = field(default_factory=dict)
    """For each further name of a shared weight, the one that the graphs use."""
    counters: dict[str, int] = field(default_factory=dict)
    """What one step adds to each count of batches that the source model keeps."""
    index_limits: dict[str, int] = field(default_factory=dict)
    """For an input that picks rows of a table, how many that has."""
    own_labels: dict[str, Classes] = field(default_factory=dict)
    """The inputs that a loss inside the model reads as classes."""
    keras_datasets: dict[str, str] = field(default_factory=dict)
    """By where it lies in a `.weights.h5` file of the source model, each weight's name."""

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.step_inputs if name.startswith((WEIGHT, MOMENTUM, SQUARES, ACCUMULATED)))

    def as_checked(self) -> "Training":
        """A check has few steps, and must see an update. How often one comes is no part of the graph."""
        return replace(self, recipe=replace(self.recipe, accumulate=min(2, self.recipe.accumulate)))

    def in_precision(self, precision: str) -> "Training":
        """The step in fp16 scales its loss. bf16 has fp32's range, and needs no such thing."""
        return replace(self, step_inputs=(*self.step_inputs, LOSS_SCALE)) if precision == "fp16" else self

    def classes_of(self, name: str) -> Classes | None:
        if name == LABELS and self.criterion.classes:
            return Classes(self.criterion.classes, self.criterion.ignored)
        return self.own_labels.get(name)

    @property
    def smallest_evaluation(self) -> int:
        """Batch norm needs two rows only while it trains."""
        return self.batch if self.smallest_batch == self.batch > 2 else 1


@dataclass(frozen=True)
class StoredTraining:
    """Beside `training`, it repeats its export's functions and state under the keys that the first release reads."""

    training: Training
    weights: str
    """The source model's whole state, where training starts."""
    graphs: dict[str, str]
    """The step's other forms, and the graph that evaluates, by name."""
    evaluation_samples: str
    working_bytes: int

    @property
    def files(self) -> tuple[str, ...]:
        return (self.weights, self.evaluation_samples, *self.graphs.values())
