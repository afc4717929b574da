"""What the user can ask of training."""

import math
from dataclasses import dataclass, fields
from typing import cast, get_args

from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.training.recipe import Loss, Optimizer, Recipe


@dataclass(frozen=True)
class TrainingOptions:
    """The command line's options of the same names. What is left out takes its default once the framework is known."""

    loss: str | None = None
    optimizer: str | None = None
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    freeze: tuple[str, ...] = ()
    clip: float | None = None

    def __post_init__(self) -> None:
        recipe = self.recipe()
        for option, name, kind in (("--loss", recipe.loss, Loss), ("--optimizer", recipe.optimizer, Optimizer)):
            if name not in get_args(kind):
                raise InputError(f"{option} cannot be {name!r}.", did_you_mean(name, get_args(kind)))
        for option, number in (("--lr", self.lr), ("--clip", self.clip)):
            if number is not None and not 0 < number < math.inf:
                raise InputError(f"{option} must be above zero, and is {number}.")
        if not 0 <= recipe.weight_decay < math.inf:
            raise InputError(f"--weight-decay must be zero or more, and is {self.weight_decay}.")
        if not 0 <= recipe.momentum < 1:
            raise InputError(f"--momentum must be at least zero and below one, and is {self.momentum}.")

    @classmethod
    def of(cls, recipe: Recipe) -> "TrainingOptions":
        return cls(**{item.name: getattr(recipe, item.name) for item in fields(cls)})

    def require_none(self) -> None:
        for item in fields(self):
            if getattr(self, item.name) != item.default:
                raise InputError(f"--{item.name.replace('_', '-')} is for use with --train.")

    def recipe(self, keras: bool = False, gives_loss: bool = False) -> Recipe:
        optimizer = (self.optimizer or "adam").lower()
        usual_decay = 0.0 if optimizer != "adamw" else 0.004 if keras else 0.01
        loss = self.loss or ("model" if gives_loss else "cross-entropy")
        return Recipe(
            loss=cast(Loss, loss.lower().replace("_", "-")),
            optimizer=cast(Optimizer, optimizer),
            lr=self.lr or (0.01 if optimizer == "sgd" else 0.001),
            momentum=0.9 * optimizer.startswith("adam") if self.momentum is None else self.momentum,
            weight_decay=usual_decay if self.weight_decay is None else self.weight_decay,
            freeze=self.freeze,
            clip=self.clip,
            keras=keras,
        )
