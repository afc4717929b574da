"""The exporter's cross-entropy forgets label smoothing, and takes neither probabilities nor a single sample."""

from typing import Any

import torch
from onnxscript import opset20

from ..table import translates

op: Any = opset20  # its annotations admit no plain numbers

_REDUCTIONS = ("none", "mean", "sum")


@translates(torch.ops.aten.cross_entropy_loss.default)
def cross_entropy(
    scores: Any, target: Any, weight: Any = None, reduction: int = 1, ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:  # fmt: skip
    axes, how, is_soft = len(scores.shape), _REDUCTIONS[reduction], target.dtype.is_floating_point()
    if is_single := axes == 1:
        scores, target, axes = op.Unsqueeze(scores, [0]), op.Reshape(target, [1, -1] if is_soft else [1]), 2
    if is_soft:
        loss = _against_probabilities(_weighted(op.LogSoftmax(scores, axis=1), weight, axes), target, label_smoothing)
        loss = loss if how == "none" else (op.ReduceMean if how == "mean" else op.ReduceSum)(loss, keepdims=0)
    elif label_smoothing:
        loss = _against_smoothed_labels(scores, target, weight, axes, how, ignore_index, label_smoothing)
    else:
        loss, _ = op.SoftmaxCrossEntropyLoss(scores, target, weight, reduction=how, ignore_index=ignore_index)
    return op.Squeeze(loss) if is_single else loss


def _weighted(logs: Any, weight: Any, axes: int) -> Any:
    return logs if weight is None else op.Mul(logs, op.Reshape(weight, [-1] + [1] * (axes - 2)))


def _mixed(own: Any, logs: Any, smoothing: float) -> Any:
    """With a share of the mean over all classes."""
    shared = op.Mul(op.ReduceMean(logs, [1]), op.CastLike(smoothing, logs))
    return op.Add(op.Mul(own, op.CastLike(1 - smoothing, logs)), shared)


def _against_probabilities(logs: Any, target: Any, smoothing: float) -> Any:
    total = op.ReduceSum(op.Mul(logs, target), [1])
    return op.Neg(op.Squeeze(_mixed(total, logs, smoothing) if smoothing else total, [1]))


def _against_smoothed_labels(
    scores: Any, labels: Any, weight: Any, axes: int, how: str, ignored: int, smoothing: float
) -> Any:
    """Only ONNX's own loss reads the labels, from which training learns their classes."""
    logs = _weighted(op.LogSoftmax(scores, axis=1), weight, axes)
    mixed = _mixed(logs, logs, smoothing)
    if weight is None or how != "mean":
        return op.NegativeLogLikelihoodLoss(mixed, labels, reduction=how, ignore_index=ignored)
    # Made from the scores, so that training leaves the rows that fill up a short batch out of this sum too.
    minus_one = op.Where(op.IsNaN(scores), scores, op.CastLike(-1.0, scores))
    return op.Div(
        op.NegativeLogLikelihoodLoss(mixed, labels, reduction="sum", ignore_index=ignored),
        op.NegativeLogLikelihoodLoss(minus_one, labels, weight, reduction="sum", ignore_index=ignored),
    )
