"""Reads a detector's outputs, and says how many of its detections another run finds again."""

from dataclasses import dataclass

import numpy as np

from .tensors import Array, Arrays

_CORNERS, _WITH_SCORE_AND_CLASS = 4, 6
_LEAST_OVERLAP = 0.5
_MOST_CHANGE_OF_SCORE = 0.2


@dataclass(frozen=True)
class Detections:
    """Those of one image."""

    boxes: Array
    scores: Array
    labels: Array

    def found_in(self, other: "Detections", least_score: float, best_score: float) -> Array:
        """For each with at least this score, whether `other` has one of its class, in its place and as sure."""
        own = np.flatnonzero(self.scores >= least_score)
        own = own[np.argsort(-self.scores[own])]
        is_cornered = all((each.boxes[:, 2:] >= each.boxes[:, :2]).all() for each in (self, other))
        overlaps = _overlaps(*(box if is_cornered else _corners(box) for box in (self.boxes[own], other.boxes)))
        overlaps[self.labels[own, None] != other.labels] = 0
        overlaps[~(np.abs(self.scores[own, None] - other.scores) <= _MOST_CHANGE_OF_SCORE * best_score)] = 0
        found = np.zeros(len(own), bool)
        for index, row in enumerate(overlaps):
            if row.size and row.max() >= _LEAST_OVERLAP:
                found[index], overlaps[:, row.argmax()] = True, 0
        return found


def detection_outputs(outputs: Arrays) -> tuple[str, ...]:
    """The names of the boxes, the scores and any labels, or of one array that has them all. Empty for other models."""
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f"}
    tables = {name: array.shape for name, array in floats.items() if array.ndim in (2, 3)}
    for boxes, (*rows, width) in tables.items():
        beside = [name for name, array in outputs.items() if name != boxes and list(array.shape[: len(rows)]) == rows]
        flat = [name for name in beside if outputs[name].ndim == len(rows)]
        labels = [name for name in flat if name not in floats or "label" in name or "class" in name]
        scores = [name for name in flat if name not in labels] or [name for name in beside if name in tables]
        if width == _CORNERS and scores and (len(rows) == 2 or scores[0] in flat or "box" in boxes):
            return (boxes, scores[0], *labels[:1])
        if width == _WITH_SCORE_AND_CLASS and _has_scores_and_classes(outputs[boxes]):
            return (boxes,)
    return ()


def detections_in(outputs: Arrays, names: tuple[str, ...]) -> list[Detections]:
    """For each image of the batch. Scores may be logits for each class, of which DETR's last means nothing."""
    boxes, *others = (outputs[name] if outputs[names[0]].ndim == 3 else outputs[name][None] for name in names)
    if not others:
        return [Detections(table[:, :4], table[:, 4], table[:, 5]) for table in boxes]
    scores, labels = others[0], others[1] if len(others) > 1 else np.zeros(boxes.shape[:2], np.int64)
    if scores.ndim == 3:
        if "logit" in names[1] or (scores < 0).any():
            powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
            scores = powers / powers.sum(axis=-1, keepdims=True)
            is_last_nothing = scores.shape[-1] > 1 and (scores.argmax(axis=-1) == scores.shape[-1] - 1).mean() > 0.5
            scores = scores[..., :-1] if is_last_nothing else (1 + np.tanh(others[0] / 2)) / 2
        scores, labels = scores.max(axis=-1), scores.argmax(axis=-1)
    return [*map(Detections, boxes, scores, labels)]


def _has_scores_and_classes(table: Array) -> bool:
    scores, classes = table[..., 4], table[..., 5]
    return bool(((scores >= 0) & (scores <= 1)).all() and (classes == classes.round()).all())


def _corners(centred: Array) -> Array:
    return np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])


def _overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, of each pair. Two equal boxes overlap wholly even if they have no area."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(min=0).prod(axis=-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=-1) for boxes in (first, second)]
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(shared / (areas[0][:, None] + areas[1] - shared))
    return np.where(np.isclose(first[:, None], second, rtol=0.01).all(axis=-1), 1.0, ratios)
