"""The optimisers' updates, in few passes over the weights. `Recipe.hyperparameters` gives their scalars."""

import operator
from collections.abc import Iterable, Mapping
from functools import reduce

from accelc.runtime.training.recipe import (
    ACCUMULATED,
    CLIP,
    CLIP_NORM,
    DECAY,
    EARLIER,
    EPSILON,
    MOMENTUM,
    RATE,
    SHARE,
    SHRINK,
    SQUARES,
    UPDATES,
    WEIGHT,
    Recipe,
)
from accelc.training.algebra import total
from accelc.training.symbols import Tensor, constant, elementwise, reshape

_TINY = 1e-30


def gradient_of_loss(recipe: Recipe) -> Tensor:
    """Plain descent starts from minus its rate, so that each gradient arrives as the finished change."""
    return -scalar(RATE) if recipe.is_plain_descent else constant(1.0)


def updates(recipe: Recipe, trained: Mapping[str, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """From weights and their gradients to the next values of those and of the optimiser's state, by input."""
    gradients, state = {name: gradient for name, (_, gradient) in trained.items()}, {}
    if recipe.accumulate > 1:
        for name, gradient in gradients.items():
            earlier = Tensor(gradient.shape, name=ACCUMULATED + name) * scalar(EARLIER)
            state[ACCUMULATED + name] = gradients[name] = gradient * scalar(SHARE) + earlier
    if recipe.clip_norm:
        norm = length_of(gradients.values()) + 1e-6 * (not recipe.keras)
        factor = elementwise("Min", scalar(CLIP_NORM), norm + _TINY) / (norm + _TINY)
        gradients = {name: gradient * factor for name, gradient in gradients.items()}
    updated: dict[str, Tensor] = {}
    for suffix, (part, weights) in recipe.parts().items():
        for name in (name for name in trained if weights is None or name in weights):
            updated |= _update(part, suffix, name, trained[name][0], gradients[name])
    if recipe.accumulate > 1:
        is_due = elementwise("Greater", scalar(UPDATES), 0)
        updated = {key: elementwise("Where", is_due, new, Tensor(new.shape, name=key)) for key, new in updated.items()}
    return state | updated


def length_of(gradients: Iterable[Tensor]) -> Tensor:
    squares = (reshape(total(each * each, range(each.rank)), ()) for each in gradients)
    return elementwise("Sqrt", reduce(operator.add, squares))


def _update(recipe: Recipe, suffix: str, name: str, weight: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    rate, epsilon, decay, shrink, clip = (scalar(each + suffix) for each in (RATE, EPSILON, DECAY, SHRINK, CLIP))
    state: dict[str, Tensor] = {}

    def accumulated(kind: str, kept: float, added: Tensor) -> Tensor:
        if kept or kind == SQUARES:  # from which a check reads the gradients
            added = state[kind + name] = Tensor(weight.shape, name=kind + name) * kept + added
        return added

    if recipe.weight_decay and recipe.decays_apart:
        weight *= shrink
    elif recipe.weight_decay:
        gradient += weight * decay
    if recipe.is_plain_descent:
        weight += gradient
    elif recipe.is_adam:
        spread = _spread(recipe, accumulated(SQUARES, recipe.memory, gradient * gradient), epsilon)
        weight -= accumulated(MOMENTUM, recipe.momentum, gradient) / spread * rate
    else:
        if recipe.optimizer == "rmsprop":
            gradient /= _spread(recipe, accumulated(SQUARES, recipe.memory, gradient * gradient), epsilon)
        gradient *= rate if recipe.keras else 1
        velocity = accumulated(MOMENTUM, recipe.momentum, gradient)
        weight -= (gradient + velocity * recipe.momentum if recipe.nesterov else velocity) * (
            1 if recipe.keras else rate
        )
    if recipe.clip:  # DirectML's Clip takes only constant bounds
        weight = elementwise("Max", elementwise("Min", weight, clip), -clip)
    return {WEIGHT + name: weight, **state}


def _spread(recipe: Recipe, squares: Tensor, epsilon: Tensor) -> Tensor:
    if recipe.keras and not recipe.is_adam:
        return elementwise("Sqrt", squares + epsilon)
    return elementwise("Sqrt", squares) + epsilon


def scalar(name: str) -> Tensor:
    return reshape(Tensor((1,), name=name), ())
