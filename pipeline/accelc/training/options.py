"""What the user can ask of training."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, cast, get_args

from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.training.recipe import AnyLoss, Group, Loss, Optimizer, Recipe


@dataclass(frozen=True)
class TrainingOptions:
    """The command line's options of the same names. What is left out takes its default once the framework is known."""

    loss: str | Callable[..., Any] | None = None
    optimizer: object = None
    """A name, or the framework's own object."""
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    freeze: tuple[str, ...] = ()
    clip: float | None = None
    class_weights: str | Sequence[float] | None = None
    label_smoothing: float | None = None
    clip_norm: float | None = None
    accumulate: int | None = None
    groups: tuple[Group, ...] = ()
    """What the framework has read from its optimiser."""

    def __post_init__(self) -> None:
        recipe = self.recipe()
        if isinstance(self.optimizer, type):
            raise InputError(f"The optimiser is the class {self.optimizer.__name__}.", "Give one that you have made.")
        if self.has_own_optimizer and (self.lr, self.momentum, self.weight_decay) != (None, None, None):
            raise InputError("The optimiser has its own lr, momentum and weight_decay, so none can be given beside it.")
        losses = get_args(Loss)
        if recipe.loss not in losses and not self._has_own_loss:
            raise InputError(f"--loss cannot be {recipe.loss!r}.", did_you_mean(recipe.loss, [*losses, "FILE.py:NAME"]))
        if recipe.optimizer not in (known := get_args(Optimizer)):
            raise InputError(f"--optimizer cannot be {recipe.optimizer!r}.", did_you_mean(recipe.optimizer, known))
        if not 0 <= recipe.label_smoothing < 1:
            raise InputError(f"--label-smoothing must be at least zero and below one, and is {self.label_smoothing}.")
        if self.accumulate is not None and not (isinstance(self.accumulate, int) and self.accumulate >= 1):
            raise InputError(f"--accumulate must be a whole number from 1 up, and is {self.accumulate}.")
        for option, number in (("--lr", self.lr), ("--clip", self.clip), ("--clip-norm", self.clip_norm)):
            if number is not None and not 0 < number < math.inf:
                raise InputError(f"{option} must be above zero, and is {number}.")
        if not 0 <= recipe.weight_decay < math.inf:
            raise InputError(f"--weight-decay must be zero or more, and is {self.weight_decay}.")
        if not 0 <= recipe.momentum < 1:
            raise InputError(f"--momentum must be at least zero and below one, and is {self.momentum}.")

    @classmethod
    def of(cls, recipe: Recipe) -> "TrainingOptions":
        if recipe.loss == "own":
            raise InputError("Its loss is a function of your own, which the artifact holds only in compiled form.")
        return cls(**{item.name: getattr(recipe, item.name) for item in fields(cls)})

    @property
    def has_own_optimizer(self) -> bool:
        """An object, or "model" for the one that a Keras model was compiled with."""
        return self.optimizer.lower() == "model" if isinstance(self.optimizer, str) else self.optimizer is not None

    def with_loss_loaded(self) -> "TrainingOptions":
        from accelc.sources.scripts import load_function

        found = self.loss
        if isinstance(found, str) and self._has_own_loss:
            found = load_function(found, "--loss", "It is called as NAME(output, labels), and gives one number.")
        return replace(self, loss=found() if isinstance(found, type) else found)

    def require_none(self) -> None:
        for item in fields(self):
            if getattr(self, item.name) != item.default:
                raise InputError(f"--{item.name.replace('_', '-')} is for use with --train.")

    def recipe(self, keras: bool = False, gives_loss: bool = False) -> Recipe:
        optimizer = "adam" if self.has_own_optimizer else str(self.optimizer or "adam").lower()
        usual_decay = 0.0 if optimizer != "adamw" else 0.004 if keras else 0.01
        loss = "own" if self._has_own_loss else str(self.loss or ("model" if gives_loss else "cross-entropy"))
        recipe = Recipe(
            loss=cast(AnyLoss, loss.lower().replace("_", "-")),
            optimizer=cast(Optimizer, optimizer),
            lr=self.lr or (0.01 if optimizer == "sgd" else 0.001),
            momentum=0.9 * optimizer.startswith("adam") if self.momentum is None else self.momentum,
            weight_decay=usual_decay if self.weight_decay is None else self.weight_decay,
            freeze=self.freeze,
            clip=self.clip,
            keras=keras,
            groups=self.groups,
            class_weights=_class_weights(self.class_weights),
            label_smoothing=self.label_smoothing or 0.0,
            clip_norm=self.clip_norm,
            accumulate=self.accumulate or 1,
        )
        if (recipe.class_weights or recipe.label_smoothing) and recipe.loss != "cross-entropy":
            raise InputError("--class-weights and --label-smoothing are for --loss cross-entropy.")
        if not self.groups:
            return recipe
        if (main := next((group for group in self.groups if group.lr > 0), None)) is None:
            raise InputError("The optimiser's learning rate must be above zero.")
        return replace(
            recipe, optimizer=main.optimizer, lr=main.lr, momentum=main.momentum, weight_decay=main.weight_decay
        )

    @property
    def _has_own_loss(self) -> bool:
        return callable(self.loss) or ".py" in str(self.loss).lower()


def _class_weights(given: str | Sequence[float] | None) -> tuple[float, ...]:
    if given is None:
        return ()
    try:
        weights = tuple(map(float, re.split(r"[,;\s]+", given.strip()) if isinstance(given, str) else given))
    except (TypeError, ValueError):
        weights = (math.nan,)
    if not all(0 <= weight < math.inf for weight in weights) or (weights and not any(weights)):
        raise InputError(f"--class-weights must be numbers from zero up, such as 1,2.5,1, and is {given!r}.")
    return weights
