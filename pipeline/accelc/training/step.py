"""Joins forward pass, loss, backward pass and optimiser into one graph."""

from dataclasses import dataclass

import onnx_ir as ir

from accelc.runtime.errors import InputError
from accelc.runtime.functions import HEADROOM
from accelc.runtime.runner import NEXT
from accelc.runtime.tensors import TensorSpec
from accelc.runtime.training.recipe import LOSS, ROWS, WEIGHT, Criterion, Recipe
from accelc.runtime.training.scaling import LONGEST_GRADIENT, LOSS_SCALE
from accelc.training import optimizers
from accelc.training.autodiff import gradients, trace
from accelc.training.criteria import choose_criterion, loss_of
from accelc.training.network import Network
from accelc.training.rules.base import StepContext
from accelc.training.symbols import FLOAT, Dims, Tensor, emit, reshape


@dataclass(frozen=True)
class Step:
    model: ir.Model
    recipe: Recipe
    batch: int
    criterion: Criterion
    trained: tuple[str, ...]
    updates: dict[str, int]
    """How many times a step updates each running statistic."""
    draws: tuple[Dims, ...]
    fewest_rows: int


def build_step(network: Network, recipe: Recipe, batch: int, patches: bool = False, scaled: bool = False) -> Step:
    """Raises `InputError`, naming the operators, if some have no gradient rule."""
    weights, context = _weights(network), _context(network, recipe, batch)
    context.patches = patches
    outputs = trace(network.model, weights, context)
    inputs = [
        TensorSpec(str(value.name), value.shape.numpy(), FLOAT) for value in network.model.graph.inputs if value.shape
    ]
    criterion = choose_criterion(recipe, inputs, outputs, batch, network.loss)
    loss = loss_of(recipe, criterion, outputs, context, network.loss)
    names = {weights[name]: name for name in network.unfrozen(recipe) if name in weights}
    seed, scale = optimizers.gradient_of_loss(recipe), optimizers.scalar(LOSS_SCALE)
    found, results = gradients(loss, scale if scaled else seed, list(names)), {LOSS: reshape(loss, (1,))}
    if not found:
        raise InputError(
            "There is nothing to train: the loss depends on no float32 weight that is free to change.",
            "Look at --freeze, and at what the model itself freezes.",
        )
    if scaled:
        results[HEADROOM] = reshape(LONGEST_GRADIENT - optimizers.length_of(found.values()), (1,))
        found = {weight: gradient * (seed / scale) for weight, gradient in found.items()}
    state = {name: updates[-1] for name, updates in context.statistics.items()}
    state |= optimizers.updates(recipe, {names[weight]: (weight, gradient) for weight, gradient in found.items()})
    return Step(
        emit(results | {NEXT + name: tensor for name, tensor in state.items()}),
        recipe,
        batch,
        criterion,
        tuple(names[weight] for weight in found),
        {name.removeprefix(WEIGHT): len(updates) for name, updates in context.statistics.items()},
        tuple(context.draws),
        context.fewest_rows,
    )


def build_forward(network: Network, recipe: Recipe, batch: int, criterion: Criterion) -> ir.Model:
    """The model's own operators and the loss, with the weights as inputs."""
    context = _context(network, recipe, batch)
    outputs = trace(network.model, _weights(network), context, for_gradients=False)
    if criterion.output not in outputs:  # a model may give its loss only while it trains
        return emit(outputs)
    return emit({LOSS: reshape(loss_of(recipe, criterion, outputs, context, network.loss), (1,)), **outputs})


def _weights(network: Network) -> dict[str, Tensor]:
    tensors = {
        name: Tensor(array.shape, name=WEIGHT + name)
        for name, array in network.weights.items()
        if array.dtype == FLOAT and name not in network.aliases
    }
    return tensors | {alias: tensors[name] for alias, name in network.aliases.items() if name in tensors}


def _context(network: Network, recipe: Recipe, batch: int) -> StepContext:
    return StepContext(
        Tensor((batch,), name=ROWS),
        momenta={WEIGHT + name: momentum for name, momentum in network.momenta.items()},
        unbiased=not recipe.keras,
        padding_rows={WEIGHT + name: row for name, row in network.padding_rows.items()},
    )
