"""Measures, in a user's terms, how near a reduced precision's results are to fp32's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .boxes import detections_in
from .tensors import Array, Arrays, Sample

BOUNDS = {"top1": (0.90, 0.97), "cosine": (0.99, 0.95), "kl": (0.02,), "detections": (0.90,)}
"""For each of a metric's figures."""

_CONFIDENT = 0.5


@dataclass(frozen=True)
class Figure:
    value: float
    bound: float
    is_met: bool
    text: str
    """The value and its bound, in words."""


@dataclass(frozen=True)
class Agreement:
    """How often the top class is fp32's: in all, and where fp32 gives it a probability over a half."""

    rows: int
    agreed: int
    confident_rows: int
    confident_agreed: int


@dataclass(frozen=True)
class Metric:
    name: str
    outputs: tuple[str, ...]
    """Those that it judges."""
    bounds: tuple[float, ...]

    @property
    def ideal(self) -> float:
        """What fp32 itself would get."""
        return 0.0 if self.name == "kl" else 1.0

    def figures(self, results: Sequence[Arrays], samples: Sequence[Sample], slack: float = 1.0) -> list[Figure]:
        """`slack` multiplies the distance from the ideal to each bound."""
        with np.errstate(all="ignore"):
            measured = list(_MEASURES[self.name](self.outputs, results, samples))
        figures = []
        for (value, text), bound in zip(measured, self.bounds, strict=True):
            bound = round(self.ideal + slack * (bound - self.ideal), 12)
            is_met = value >= bound if self.ideal else value <= bound
            shown = f"{100 * bound:g}%" if self.name in ("top1", "detections") else f"{bound:g}"
            figures.append(Figure(value, bound, is_met, f"{text} (bound {shown})" if bound > 0 else text))
        return figures

    def problem(self, results: Sequence[Arrays], samples: Sequence[Sample], slack: float = 1.0) -> str | None:
        return next((figure.text for figure in self.figures(results, samples, slack) if not figure.is_met), None)


def agreement(name: str, results: Sequence[Arrays], samples: Sequence[Sample]) -> Agreement:
    """Of an output that holds scores for each class, or labels."""
    agreed, confident, seen = [], [], set()
    for actual, expected in _rows(name, results, samples, _by_class):
        if expected.dtype.kind != "f":
            agreed.append((actual == expected).all(axis=1))
            continue
        keys = [hash(row.tobytes()) for row in expected]
        new = [place for key, place in dict(zip(keys, range(len(keys)), strict=True)).items() if key not in seen]
        seen.update(keys)  # a batch may have been filled up with copies
        are_probabilities = _are_probabilities(expected)
        actual, expected = (_with_opposite(side[new], are_probabilities) for side in (actual, expected))
        chosen = expected[np.arange(len(new)), actual.argmax(axis=1)]
        agreed.append((chosen == expected.max(axis=1)) & ~np.isnan(actual).any(axis=1))
        confident.append(np.exp(_logarithms(expected, are_probabilities).max(axis=1)) > _CONFIDENT)
    every = np.concatenate(agreed)
    sure = every[np.concatenate(confident)] if confident else every[:0]
    return Agreement(len(every), int(every.sum()), len(sure), int(sure.sum()))


def _top1(names: Sequence[str], results: Sequence[Arrays], samples: Sequence[Sample]) -> Iterator[tuple[float, str]]:
    found = agreement(names[0], results, samples)
    for agreed, count, which in (
        (found.agreed, found.rows, "rows"),
        (found.confident_agreed, found.confident_rows, "confident rows"),
    ):
        yield agreed / count if count else 1.0, f"top-1 agrees with fp32 on {agreed} of {count} {which}"


def _cosine(names: Sequence[str], results: Sequence[Arrays], samples: Sequence[Sample]) -> Iterator[tuple[float, str]]:
    """Of the output that does worst."""

    def cosines(actual: Array, expected: Array) -> Array:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        lengths = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
        return np.where((actual == expected).all(axis=1), 1, _or(-1, (actual * expected).sum(axis=1) / lengths))

    each = [np.concatenate([cosines(*pair) for pair in _rows(name, results, samples, _by_vector)]) for name in names]
    worst = min(each, key=np.mean)
    mean, least = float(worst.mean()), float(min(map(np.min, each)))
    yield mean, f"the mean cosine to fp32 of {len(worst):,} vectors is {mean:.5f}"
    yield least, f"the least cosine to fp32 is {least:.5f}"


def _kl(names: Sequence[str], results: Sequence[Arrays], samples: Sequence[Sample]) -> Iterator[tuple[float, str]]:
    def divergences(actual: Array, expected: Array) -> Array:
        kind = _are_probabilities(expected)
        given, wanted = (_logarithms(_with_opposite(side, kind), kind) for side in (actual, expected))
        terms = np.where(np.isneginf(wanted), 0, np.exp(wanted) * (wanted - given))
        return _or(np.inf, terms.sum(axis=1)).clip(min=0)

    each = np.concatenate([divergences(*pair) for pair in _rows(names[0], results, samples, _by_class)])
    yield float(each.mean()), f"the mean KL divergence from fp32 of {len(each):,} rows is {each.mean():.2g} nats"


def _detections(
    names: Sequence[str], results: Sequence[Arrays], samples: Sequence[Sample]
) -> Iterator[tuple[float, str]]:
    """Each side's confident detections are looked for in the other, so that a false one counts as a missed one does."""
    sides = ([sample.outputs for sample in samples], results)
    expected, actual = ([image for batch in side for image in detections_in(batch, tuple(names))] for side in sides)
    best = max(float(image.scores.max(initial=0)) for image in expected)
    found = np.concatenate([
        one.found_in(other, _CONFIDENT * best, best)
        for pair in zip(expected, actual, strict=True) for one, other in (pair, pair[::-1])
    ])  # fmt: skip
    if found.size:
        yield float(found.mean()), f"{found.sum()} of the {found.size} confident detections of both have a match"
    else:
        yield 1.0, "neither it nor fp32 detects anything, which proves little"


_MEASURES = {"top1": _top1, "cosine": _cosine, "kl": _kl, "detections": _detections}


def _rows(
    name: str, results: Sequence[Arrays], samples: Sequence[Sample], as_rows: Callable[[Array], Array]
) -> Iterator[tuple[Array, Array]]:
    """Each sample's actual and expected rows, without those of the padding in a text."""
    for result, sample in zip(results, samples, strict=True):
        actual, expected = result[name], sample.outputs[name]
        masks = (mask != 0 for key, mask in sample.inputs.items() if "attention_mask" in key or key == "mask")
        real = next((mask for mask in masks if expected.ndim == 3 and mask.shape == expected.shape[:2]), None)
        if real is not None and real.any():
            actual, expected = actual[real], expected[real]
        yield as_rows(actual), as_rows(expected)


def _by_vector(array: Array) -> Array:
    return array.reshape(len(array), -1) if array.ndim > 3 else array.reshape(-1, np.atleast_1d(array).shape[-1])


def _by_class(array: Array) -> Array:
    """The classes are last, except in a map of pixels that has its channels first."""
    if array.dtype.kind != "f":
        return array.reshape(-1, 1)
    if array.ndim > 3 and (array.shape[-2] == array.shape[-1] or array.shape[1] < array.shape[-1]):
        array = np.moveaxis(array, 1, -1)
    return array.reshape(-1, np.atleast_1d(array).shape[-1])


def _are_probabilities(scores: Array) -> bool:
    sums = scores.sum(axis=1, dtype=np.float64)
    return bool(scores.min() >= 0 and ((sums <= 1).all() if scores.shape[1] == 1 else np.allclose(sums, 1, atol=1e-3)))


def _with_opposite(scores: Array, are_probabilities: bool) -> Array:
    """A single score is for one of two classes."""
    return np.hstack([1 - scores if are_probabilities else 0 * scores, scores]) if scores.shape[1] == 1 else scores


def _logarithms(scores: Array, are_probabilities: bool) -> Array:
    """Of each class's probability. One that was rounded to zero is taken for a small one."""
    logits = np.log(scores.clip(min=1e-7), dtype=np.float64) if are_probabilities else scores.astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))


def _or(worst: float, values: Array) -> Array:
    return np.where(np.isnan(values), worst, values)
