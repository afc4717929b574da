"""Sums, means, extremes and losses. One that runs over the batch leaves out the rows that fill up a short batch."""

import math
from collections.abc import Sequence

from accelc.training.algebra import along, as_float, counting, equal, expand, reduce, total
from accelc.training.rules.activations import log_softmax
from accelc.training.rules.base import OperatorCall, Shares, StepContext, definition_of, gradient_of
from accelc.training.symbols import Tensor, apply, detached, elementwise, first, operands, reshape


def real_total(tensor: Tensor, axes: Sequence[int], rows: Tensor | None) -> Tensor:
    if rows is None or 0 not in axes:
        return total(tensor, axes)
    return total(total(tensor, [axis for axis in axes if axis]) * rows, [0])


def real_count(tensor: Tensor, axes: Sequence[int], rows: Tensor | None) -> Tensor | int:
    """How many values each sum of `real_total` has."""
    if rows is None or 0 not in axes:
        return math.prod(tensor.shape[axis] for axis in axes)
    return reshape(total(rows, [0]), ()) * math.prod(tensor.shape[axis] for axis in axes if axis)


def real_mean(tensor: Tensor, axes: Sequence[int], rows: Tensor | None) -> Tensor:
    return real_total(tensor, axes, rows) / real_count(tensor, axes, rows)


@definition_of("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
@definition_of("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp")
def _reduction(call: OperatorCall) -> Tensor:
    x = call[0]
    every_axis = () if call.get("noop_with_empty_axes") else range(x.rank)
    axes = [axis % x.rank for axis in call.known(1) or every_axis]
    if x.dtype.kind != "f":
        return call.unchanged()
    return reshape(_reduced(call.operator, x, axes, call.context), call.unchanged().shape)


def _reduced(operator: str, x: Tensor, axes: Sequence[int], context: StepContext) -> Tensor:
    rows = context.real_rows(x)
    match operator:
        case "ReduceSum":
            return real_total(x, axes, rows)
        case "ReduceMean":
            return real_mean(x, axes, rows)
        case "ReduceL1":
            return real_total(elementwise("Abs", x), axes, rows)
        case "ReduceSumSquare":
            return real_total(x * x, axes, rows)
        case "ReduceL2":
            squares = real_total(x * x, axes, rows)
            is_zero = equal(squares, 0)  # where the root has no slope
            return elementwise("Sqrt", squares + is_zero) - is_zero
        case "ReduceLogSumExp":
            top = detached(reduce("ReduceMax", x, axes))
            return elementwise("Log", real_total(elementwise("Exp", x - top), axes, rows)) + top
        case _:
            return reduce(operator, x, axes)


@definition_of("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: OperatorCall) -> Tensor:
    operator = "ReduceMax" if call.operator == "GlobalMaxPool" else "ReduceMean"
    return _reduced(operator, call[0], range(2, call[0].rank), call.context)


@gradient_of("ReduceSum")
def _(y: Tensor, g: Tensor) -> Shares:
    return [expand(g, first(y).shape)]


@gradient_of("ReduceMax", "ReduceMin")
def _(y: Tensor, g: Tensor) -> Shares:
    """Ties share the gradient, as in `torch.amax`."""
    winners = equal(first(y), y)
    return [winners * (g / total(winners, [axis for axis, size in enumerate(y.shape) if size == 1]))]


@gradient_of("CumSum")
def _(y: Tensor, g: Tensor) -> Shares:
    backwards = y.attributes | {"reverse": 1 - y.attributes.get("reverse", 0)}
    return [apply("CumSum", g, operands(y)[1], **backwards)]


def one_hot(labels: Tensor, scores: Tensor, axis: int, ignored: int = -1) -> Tensor:
    """In the shape of `scores`. A label that names no class is all zeros."""
    classes = reshape(as_float(labels), (*scores.shape[:axis], 1, *scores.shape[axis + 1 :]))
    chosen = equal(classes, counting(scores.shape[axis], axis, scores.rank))
    return chosen * (1 - equal(classes, ignored)) if 0 <= ignored < scores.shape[axis] else chosen


def negative_likelihood(log_scores: Tensor, weights: Tensor, axis: int) -> Tensor:
    """For each label, with its class's weight. A class that is masked with minus infinity does no harm."""
    return -total(elementwise("Where", elementwise("Greater", weights, 0), log_scores, 0) * weights, [axis])


@definition_of("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def _likelihood_loss(call: OperatorCall) -> list[Tensor]:
    """The loss operators that a model may hold itself. Neither DirectML nor WebGPU has them."""
    scores, labels = call[0], call[1]
    log_scores = log_softmax(scores, 1) if call.operator == "SoftmaxCrossEntropyLoss" else scores
    weights = one_hot(labels, scores, 1, call.get("ignore_index", -1))
    if call.optional(2):
        weights *= along(call[2], 1, scores.rank)
    reduction, axes = call.get("reduction", "mean"), range(scores.rank)
    if reduction == "none":
        return [reshape(negative_likelihood(log_scores, weights, 1), labels.shape), log_scores]
    if rows := call.context.real_rows(scores):
        weights *= rows
    loss = total(negative_likelihood(log_scores, weights, 1), axes)
    return [reshape(loss / total(weights, axes) if reduction == "mean" else loss, ()), log_scores]
