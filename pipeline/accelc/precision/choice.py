"""Which metric judges a reduced precision: the one that the user names, or the one that fits the model's outputs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from accelc.graph.analysis import index_limits
from accelc.precision.accuracy import ANY_FINITE_ERROR, FLOATS, Bound, bound_for
from accelc.precision.user_metric import UserFunction, UserMetric, load_metric
from accelc.runtime.boxes import detection_outputs
from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.metrics import BOUNDS, Metric
from accelc.runtime.reduction import Recheck
from accelc.runtime.tensors import Array
from accelc.sources.export import Function

_EMBEDDING = re.compile("embed|hidden_state|pooler|pooled|feature", re.IGNORECASE)
_SCORES = re.compile("logit|score|prob|class", re.IGNORECASE)
_IN_4_BITS = {"top1": 0.7, "cosine": 0.9, "kl": 0.4, "detections": 0.7}
"""Whoever asks for so few bits expects to lose more."""
_USUAL_WIDTHS = 64
"""Embeddings are mostly a multiple of this wide, and numbers of classes seldom are."""


@dataclass(frozen=True)
class MetricRequest:
    name: str
    bound: float | None = None
    function: UserFunction | None = None

    @classmethod
    def of(cls, given: str | UserFunction) -> "MetricRequest":
        if not isinstance(given, str):
            if not callable(given):
                raise InputError(f"The metric must be a name or a function, and is {given!r}.")
            return cls(getattr(given, "__name__", type(given).__name__), function=given)
        name, *number = re.split(r"\s*=(?=[^=:/\\]*$)", given.strip())
        is_file = re.search(r"\.py(:[^:]*)?$", name, re.IGNORECASE)
        plain = re.sub(r"[\s_-]", "", name.lower())
        if not is_file and plain not in BOUNDS:
            raise InputError(f"--metric cannot be {given!r}.", did_you_mean(name, (*BOUNDS, "FILE.py:NAME")))
        try:
            bound = float(number[0]) if number else None
        except ValueError:
            bound = np.nan
        least, most = (-np.inf, np.inf) if is_file else (0, np.inf if plain == "kl" else 1)
        if bound is not None and not (np.isfinite(bound) and least < bound <= most):
            raise InputError(f"--metric {given!r} has no possible bound.", "Write it like cosine=0.995 or kl=0.01.")
        return cls(name, bound, load_metric(name)) if is_file else cls(plain, bound)


def chosen_bound(
    precision: str, tolerance: float | None, function: Function, classes: Sequence[str], request: MetricRequest | None
) -> Bound:
    """The bound on the largest error gives way to a metric that was named, and in int8 to one that surely fits."""
    outputs = _Outputs(function, classes)
    metric, is_sure = (outputs.named(request), True) if request else outputs.default()
    if metric and not request and precision in FLOATS:
        is_sure = False
        if metric.name == "top1":  # the few samples that it may have hold near ties, which any rounding can break
            metric = replace(metric, bounds=(0.0, metric.bounds[1]))
    if metric and precision == "w4" and metric.name in _IN_4_BITS and not (request and request.bound):
        metric = _metric(metric.name, metric.outputs, _IN_4_BITS[metric.name])
    recheck = outputs.recheck(metric, is_named=request is not None, may_differ=tolerance is None)
    return replace(
        bound_for(precision, tolerance), metric=metric, recheck=recheck,
        judged_tolerance=ANY_FINITE_ERROR if is_sure and tolerance is None else None, unordered=function.unordered,
    )  # fmt: skip


def named_metric(request: MetricRequest, function: Function, classes: Sequence[str]) -> Metric:
    return _Outputs(function, classes).named(request)


class _Outputs:
    def __init__(self, function: Function, classes: Sequence[str]) -> None:
        self._function, self._classes = function, classes
        self._all = function.samples[0].outputs
        self._labels = [name for name, array in self._all.items() if array.dtype.kind != "f" and array.size]
        self._floats = {name: array for name, array in self._all.items() if array.dtype.kind == "f" and array.size}
        self._wide = {name: array for name, array in self._floats.items() if array.ndim and array.shape[-1] > 1}

    def default(self) -> tuple[Metric | None, bool]:
        """Also whether it surely fits, and is all that matters of its outputs."""
        if names := detection_outputs(self._all):
            return _metric("detections", names), False
        if names := self._vocabularies():
            return _metric("kl", names[:1]), True
        if names := self._class_scores():
            return _metric("top1", names[:1]), False
        if names := self._embeddings():
            return _metric("cosine", names), True
        if names := self._where(lambda _, array: array.ndim in (2, 3) and array.shape[-1] % _USUAL_WIDTHS == 0):
            return _metric("cosine", names), False
        names = self._where(lambda _, array: array.ndim == 2)
        return _metric("top1", names[:1]) if names else None, False

    def named(self, request: MetricRequest) -> Metric:
        if request.function:
            return UserMetric(request.name, tuple(self._all), (), request.function, request.bound)
        scores = (*self._vocabularies(), *self._class_scores(), *self._wide, *self._floats)
        # The values of a TopK are sorted, so only its indices tell which class is first.
        ranks = [name for name in self._labels if scores and self._all[name].shape == self._all[scores[0]].shape]
        names = {
            "top1": (*ranks, *scores, *self._labels)[:1],
            "kl": scores[:1],
            "cosine": self._embeddings() or tuple(self._wide),
            "detections": detection_outputs(self._all),
        }[request.name]
        if not names:
            has = "; ".join(f"{name}: {array.dtype} {list(array.shape)}" for name, array in self._all.items())
            hint = "Give your own function, as FILE.py:NAME."
            raise InputError(f"--metric {request.name} fits none of the model's outputs: {has}.", hint)
        return _metric(request.name, names, request.bound)

    def recheck(self, metric: Metric | None, is_named: bool, may_differ: bool) -> Recheck:
        if metric is None:
            return Recheck()
        is_own, boxes = isinstance(metric, UserMetric), detection_outputs(self._all)
        if boxes and may_differ and self._function.unordered and (is_own or metric.name == "detections"):
            return Recheck(tuple(self._all), _metric("detections", boxes) if is_own else metric)
        if not is_own and metric.name != "top1":
            return Recheck((), metric)
        labels = tuple(self._labels) if is_named else ()
        return Recheck(labels, _metric("top1", labels[:1]) if labels and not self._floats else None)

    def _vocabularies(self) -> tuple[str, ...]:
        """Those with a score for each row of a table that an input picks from."""
        if not any(array.dtype.kind in "iu" and array.ndim == 2 for array in self._function.samples[0].inputs.values()):
            return ()
        limits = index_limits(self._function.graph.load())
        sizes = {size for name, size in limits.items() if not re.search("mask|type|segment|position", name)}
        return self._where(lambda name, array: array.shape[-1] in sizes and not _EMBEDDING.search(name))

    def _class_scores(self) -> tuple[str, ...]:
        def holds_scores(name: str, array: Array) -> bool:
            is_distribution = array.min() >= 0 and np.allclose(array.sum(axis=-1), 1, atol=1e-3)
            is_named = array.shape[-1] == len(self._classes) or _SCORES.search(name)
            return bool(array.ndim in (2, 3) and (is_named or is_distribution) and not _EMBEDDING.search(name))

        return self._where(holds_scores)

    def _embeddings(self) -> tuple[str, ...]:
        def holds_vectors(name: str, array: Array) -> bool:
            is_unit = np.allclose(np.linalg.norm(array, axis=-1), 1, atol=1e-3)
            return bool(_EMBEDDING.search(name) or (array.ndim in (2, 3) and is_unit))

        return self._where(holds_vectors)

    def _where(self, fits: Callable[[str, Array], bool]) -> tuple[str, ...]:
        return tuple(name for name, array in self._wide.items() if fits(name, array))


def _metric(name: str, outputs: Sequence[str], bound: float | None = None) -> Metric:
    """A second figure's bound moves in proportion with the first's."""
    first, *others = BOUNDS[name]
    if bound is not None:
        first, others = bound, [round(1 - (1 - other) * (1 - bound) / (1 - first), 12) for other in others]
    return Metric(name, tuple(outputs), (first, *others))
