"""The losses that `--loss` names, each a mean over the batch's real rows, and the labels that they read."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, nodes_of, operand, static_shape
from accelc.runtime.errors import InputError
from accelc.runtime.tensors import TensorSpec, format_shape
from accelc.runtime.training.recipe import IGNORED_LABEL, LABELS, Classes, Criterion, Recipe
from accelc.training.algebra import along, total
from accelc.training.autodiff import trace
from accelc.training.network import LOGITS, OUTPUT, PENALTY, OwnLoss
from accelc.training.rules.activations import log_softmax, softplus
from accelc.training.rules.base import StepContext
from accelc.training.rules.reductions import negative_likelihood, one_hot, real_mean
from accelc.training.symbols import FLOAT, Tensor, constant, first, reshape, transpose

_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def choose_criterion(
    recipe: Recipe, inputs: Sequence[TensorSpec], outputs: Mapping[str, Tensor], batch: int, loss: OwnLoss | None
) -> Criterion:
    """A built-in loss reads the model's first output."""
    if recipe.loss == "model":
        return _models_loss(outputs)
    name, output = next(iter(outputs.items()))
    own = "If the model computes its own loss, give --loss model."
    if any(spec.name == LABELS for spec in inputs):
        raise InputError(f"--loss {recipe.loss} takes its own {LABELS!r}, and the model has an input so named.", own)
    if loss:
        classes = None if loss.class_axis is None else output.shape[loss.class_axis]
        nodes = (node for kind in _LOSSES for node in nodes_of(loss.model, kind))
        usual = IGNORED_LABEL if loss.ignored is None else loss.ignored
        ignored = next((attribute(node, "ignore_index", usual) for node in nodes), usual)
        return Criterion(name, loss.labels, classes, loss.class_axis, ignored=ignored)
    is_classes = recipe.loss == "cross-entropy"
    if output.dtype != FLOAT or output.rank < 1 + is_classes or output.shape[0] % batch:
        wanted = "scores of the classes" if is_classes else "values"
        raise InputError(
            f"--loss {recipe.loss} needs float32 {wanted} for each of {batch} rows, "
            f"and output {name!r} is {output.dtype} {format_shape(output.shape)}.",
            own,
        )
    shape = output.shape if output.shape[0] == batch else (batch, output.shape[0] // batch, *output.shape[1:])
    if not is_classes:
        probabilities = recipe.loss == "bce" and _before_sigmoid(output) is not None
        return Criterion(name, TensorSpec(LABELS, shape, FLOAT), probabilities=probabilities)
    # PyTorch puts classes on axis 1, but a sequence model gives [batch, position, class].
    is_sequence = output.rank == 3 and any(spec.shape[:2] == output.shape[:2] for spec in inputs)
    axis = output.rank - 1 if recipe.keras or is_sequence else 1
    if output.shape[axis] < 2:
        raise InputError(f"Output {name!r} has one class, so its cross-entropy is always zero.", "Give --loss bce.")
    if recipe.class_weights and len(recipe.class_weights) != output.shape[axis]:
        given = len(recipe.class_weights)
        raise InputError(f"--class-weights has {given} numbers, and the model has {output.shape[axis]} classes.")
    place = axis + len(shape) - output.rank
    labels = TensorSpec(LABELS, shape[:place] + shape[place + 1 :], np.dtype(np.int64))
    probabilities = output.operator == "Softmax" and output.attributes.get("axis", -1) % output.rank == axis
    return Criterion(name, labels, output.shape[axis], axis, probabilities)


def loss_of(
    recipe: Recipe, criterion: Criterion, outputs: Mapping[str, Tensor], context: StepContext, own: OwnLoss | None
) -> Tensor:
    output = outputs[criterion.output]
    if own:
        logits = {LOGITS: first(output)} if output.operator in ("Softmax", "Sigmoid") else {}
        loss = reshape(trace(own.model, {OUTPUT: output, **logits}, context)["loss"], ())
    else:
        loss = _measured(recipe, criterion, output, context)
    return loss + outputs[PENALTY] if PENALTY in outputs else loss


def _measured(recipe: Recipe, criterion: Criterion, output: Tensor, context: StepContext) -> Tensor:
    if criterion.labels is None:
        return reshape(output, ())
    labels = Tensor(tuple(map(int, criterion.labels.shape)), criterion.labels.dtype, name=LABELS)
    rows, axes = context.real_rows(output), range(output.rank)
    if (axis := criterion.class_axis) is not None:
        scores = first(output) if criterion.probabilities else output
        chosen = one_hot(labels, scores, axis) * (rows or 1)
        return _cross_entropy(recipe, log_softmax(scores, axis), chosen, axis)
    wanted = reshape(labels, output.shape)
    if recipe.loss == "mse":
        losses = (output - wanted) * (output - wanted)
    else:
        scores = _before_sigmoid(output) or output
        losses = softplus(scores) - scores * wanted
    return reshape(real_mean(losses, axes, rows), ())


def _cross_entropy(recipe: Recipe, log_scores: Tensor, chosen: Tensor, axis: int) -> Tensor:
    """PyTorch weighs each class's term, and divides by the labels' weights. Keras weighs labels, and counts them."""
    axes, smoothing, wanted = range(chosen.rank), recipe.label_smoothing, chosen
    weights = along(constant(recipe.class_weights), axis, chosen.rank) if recipe.class_weights else 1
    if smoothing:
        wanted = chosen * (1 - smoothing) + total(chosen, [axis]) * (smoothing / chosen.shape[axis])
    wanted *= total(chosen * weights, [axis]) if recipe.keras and recipe.class_weights else weights
    count = total(chosen if recipe.keras else chosen * weights, axes)
    return reshape(total(negative_likelihood(log_scores, wanted, axis), axes) / count, ())


def _models_loss(outputs: Mapping[str, Tensor]) -> Criterion:
    scalars = [name for name, output in outputs.items() if output.size == 1 and name != PENALTY]
    if not scalars:
        given = ", ".join(f"{name} {format_shape(output.shape)}" for name, output in outputs.items())
        raise InputError(
            f"--loss model needs an output that is one number, and the model gives {given}.",
            "Return the loss from the model, or choose cross-entropy, mse or bce.",
        )
    return Criterion("loss" if "loss" in scalars else scalars[0])


def _before_sigmoid(output: Tensor) -> Tensor | None:
    if output.operator == "Sigmoid":
        return first(output)
    if output.operator not in ("Reshape", "Transpose") or (scores := _before_sigmoid(first(output))) is None:
        return None
    order = output.attributes.get("perm")
    return transpose(scores, order) if order else reshape(scores, output.shape)


def own_labels(model: ir.Model) -> dict[str, Classes]:
    """The inputs that a model's own loss reads as classes. One with any other use may hold other things too."""
    found = {str(value.name): _uses(value) for value in model.graph.inputs}
    return {name: only for name, uses in found.items() if len(uses) == 1 and (only := next(iter(uses)))}


def _uses(value: ir.Value) -> set[Classes | None]:
    uses: set[Classes | None] = set()
    for node, index in value.uses():
        if node.op_type in _KEEP_VALUES and index == 0:
            uses |= _uses(node.outputs[0])
        elif node.op_type in _LOSSES and index == 1 and (shape := static_shape(operand(node, 0))):
            uses.add(Classes(shape[1], attribute(node, "ignore_index", None)))
        else:
            uses.add(None)
    return uses
