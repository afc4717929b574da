"""How near to fp32 a reduced precision must come."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from accelc.runtime.compare import Verdict, compare, relative_errors
from accelc.runtime.functions import Driver, Stateful
from accelc.runtime.reduction import Agreement
from accelc.runtime.tensors import Array, Arrays, Sample

PRECISIONS = ("fp32", "fp16", "int8")
TOLERANCES = {"fp16": 0.03, "int8": 0.25}

_STORED_BYTES = 4 << 20


@dataclass(frozen=True)
class Bound(Driver):
    """Checks a function in reduced precision against fp32's outputs."""

    tolerance: float
    top1: float = 0.0
    confident_top1: float = 0.0

    def with_margin(self) -> "Bound":
        """What the search aims for, so that another engine, and other data, still meet the bound itself."""
        shares = (1 - 0.6 * (1 - share) if share else 0.0 for share in (self.top1, self.confident_top1))
        return Bound(0.8 * self.tolerance, *shares)

    def check(self, function: Stateful, start: Arrays, samples: Sequence[Sample], tolerance: float) -> Verdict:
        return self.judge([function.run(sample.inputs) for sample in samples], samples)

    def judge(self, results: Sequence[Arrays], samples: Sequence[Sample]) -> Verdict:
        # Channels take their scales from the samples, so the few that an artifact keeps must pass by themselves too.
        verdicts = [
            compare(results[: len(some)], [sample.outputs for sample in some], self.tolerance)
            for some in (samples, stored_part(samples))
        ]
        worst = max(verdicts, key=lambda verdict: verdict.error)
        if worst.problem is None and (found := agreement(results, samples)):
            for agreed, count, least, which in (
                (found.agreed, found.rows, self.top1, "samples"),
                (found.confident_agreed, found.confident_rows, self.confident_top1, "confident samples"),
            ):
                if agreed < least * count:
                    return Verdict(worst.error, f"top-1 agrees on {agreed} of {count} {which} (bound {least:.0%})")
        return worst


def bound_for(precision: str, tolerance: float | None) -> Bound:
    tolerance = TOLERANCES[precision] if tolerance is None else tolerance
    return Bound(tolerance, 0.90, 0.97) if precision == "int8" else Bound(tolerance)


def stored_part(samples: Sequence[Sample]) -> Sequence[Sample]:
    each = sum(array.nbytes for array in (*samples[0].inputs.values(), *samples[0].outputs.values()))
    return samples[: min(8, max(2, _STORED_BYTES // max(each, 1)))]


def agreement(results: Sequence[Arrays], samples: Sequence[Sample]) -> Agreement | None:
    """Over the first output that has a row of scores for each sample, if there is one."""
    outputs = samples[0].outputs.items()
    name = next((name for name, a in outputs if a.ndim == 2 and a.shape[1] > 1 and a.dtype.kind == "f"), None)
    if name is None or len({sample.outputs[name].shape[1] for sample in samples}) > 1:
        return None
    expected = np.concatenate([sample.outputs[name] for sample in samples])
    chosen = np.concatenate([result[name] for result in results]).argmax(axis=1)
    _, different = np.unique(expected, axis=0, return_index=True)  # a batch may have been filled up with copies
    expected, chosen = expected[different], chosen[different]
    agreed = expected[np.arange(len(chosen)), chosen] == expected.max(axis=1)
    confident = _probabilities(expected).max(axis=1) > 0.5
    return Agreement(len(agreed), int(agreed.sum()), int(confident.sum()), int(agreed[confident].sum()))


def noise(results: Sequence[Arrays], samples: Sequence[Sample]) -> float:
    """The mean square of the errors, each on its channel's scale. The noises of several layers roughly add up."""
    total = 0.0
    for result, sample in zip(results, samples, strict=True):
        for name, expected in sample.outputs.items():
            if result[name].shape != expected.shape:
                total += 1
            elif expected.size:
                errors = relative_errors(result[name][None], expected[None], tolerance=0.01)
                total += float(np.square(errors.clip(max=1)).mean())
    return total / len(samples)


def _probabilities(scores: Array) -> Array:
    if scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=1e-3):
        return scores
    with np.errstate(all="ignore"):
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))
