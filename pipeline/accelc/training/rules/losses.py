"""The loss operators that a model may hold itself. Neither DirectML nor WebGPU has them."""

from accelc.training.algebra import along, as_float, counting, equal, total
from accelc.training.rules.activations import log_softmax
from accelc.training.rules.base import Call, definition_of
from accelc.training.symbols import Tensor, elementwise, reshape


def one_hot(labels: Tensor, scores: Tensor, axis: int, ignored: int = -1) -> Tensor:
    """In the shape of `scores`. A label that names no class is all zeros."""
    classes = reshape(as_float(labels), (*scores.shape[:axis], 1, *scores.shape[axis + 1 :]))
    chosen = equal(classes, counting(scores.shape[axis], axis, scores.rank))
    return chosen * (1 - equal(classes, ignored)) if 0 <= ignored < scores.shape[axis] else chosen


def negative_likelihood(log_scores: Tensor, weights: Tensor, axis: int) -> Tensor:
    """For each label, with its class's weight. A class that is masked with minus infinity does no harm."""
    return -total(elementwise("Where", elementwise("Greater", weights, 0), log_scores, 0) * weights, [axis])


@definition_of("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def _likelihood_loss(call: Call) -> list[Tensor]:
    scores, labels = call[0], call[1]
    log_scores = log_softmax(scores, 1) if call.operator == "SoftmaxCrossEntropyLoss" else scores
    weights = one_hot(labels, scores, 1, call.get("ignore_index", -1))
    if call.optional(2):
        weights *= along(call[2], 1, scores.rank)
    reduction, axes = call.get("reduction", "mean"), range(scores.rank)
    if reduction == "none":
        return [reshape(negative_likelihood(log_scores, weights, 1), labels.shape), log_scores]
    if rows := call.scene.real_rows(scores):
        weights *= rows
    loss = total(negative_likelihood(log_scores, weights, 1), axes)
    return [reshape(loss / total(weights, axes) if reduction == "mean" else loss, ()), log_scores]
