"""The optimisers' updates, in few passes over the weights. `Recipe.hyperparameters` gives their scalars."""

from accelc.runtime.training.recipe import CLIP, DECAY, EPSILON, MOMENTUM, RATE, SHRINK, SQUARES, WEIGHT, Recipe
from accelc.training.symbols import Tensor, constant, elementwise, reshape


def gradient_of_loss(recipe: Recipe) -> Tensor:
    """Plain descent starts from minus its rate, so that each gradient arrives as the finished change."""
    return -_scalar(RATE) if recipe.is_plain_descent else constant(1.0)


def update(recipe: Recipe, name: str, weight: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    """The next value of a weight and of the optimiser's state for it, by the names of their inputs."""
    state: dict[str, Tensor] = {}

    def accumulated(kind: str, kept: float, added: Tensor) -> Tensor:
        if kept:
            added = state[kind + name] = Tensor(weight.shape, name=kind + name) * kept + added
        return added

    if recipe.weight_decay and recipe.decays_apart:
        weight *= _scalar(SHRINK)
    elif recipe.weight_decay:
        gradient += weight * _scalar(DECAY)
    if recipe.is_plain_descent:
        weight += gradient
    elif recipe.is_adam:
        spread = _spread(recipe, accumulated(SQUARES, recipe.memory, gradient * gradient))
        weight -= accumulated(MOMENTUM, recipe.momentum, gradient) / spread * _scalar(RATE)
    else:
        if recipe.optimizer == "rmsprop":
            gradient /= _spread(recipe, accumulated(SQUARES, recipe.memory, gradient * gradient))
        if recipe.keras:
            weight -= accumulated(MOMENTUM, recipe.momentum, gradient * _scalar(RATE))
        else:
            weight -= accumulated(MOMENTUM, recipe.momentum, gradient) * _scalar(RATE)
    if recipe.clip:  # DirectML's Clip takes only constant bounds
        weight = elementwise("Max", elementwise("Min", weight, _scalar(CLIP)), -_scalar(CLIP))
    return {WEIGHT + name: weight, **state}


def _spread(recipe: Recipe, squares: Tensor) -> Tensor:
    if recipe.keras and not recipe.is_adam:
        return elementwise("Sqrt", squares + _scalar(EPSILON))
    return elementwise("Sqrt", squares) + _scalar(EPSILON)


def _scalar(name: str) -> Tensor:
    return reshape(Tensor((1,), name=name), ())
