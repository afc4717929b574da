"""How near to fp32 a reduced precision must come."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from accelc.runtime.compare import Verdict, compare, relative_errors
from accelc.runtime.detections import in_order_of
from accelc.runtime.functions import Driver, Stateful, only
from accelc.runtime.metrics import Metric, agreement
from accelc.runtime.reduction import SLACK_FOR_FEW, Judgement, Narrowing, Recheck
from accelc.runtime.tensors import Arrays, Sample

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "w8", "w4")
FLOATS = ("fp16", "bf16")
"""The reduced precisions that need no real data, and that a training step can have."""
TOLERANCES = {"fp16": 0.03, "bf16": 0.1, "int8": 0.25, "w8": 0.25, "w4": 0.75}
ANY_FINITE_ERROR = 1e6

_STORED_BYTES = 4 << 20


@dataclass(frozen=True)
class Bound(Driver):
    """Checks a function in reduced precision against fp32's outputs, on all the held-out samples."""

    tolerance: float
    metric: Metric | None = None
    judged_tolerance: float | None = None
    """In place of `tolerance` for the metric's outputs, where the metric alone decides what is good enough."""
    recheck: Recheck = field(default_factory=Recheck)
    slack: float = 1.0

    @property
    def largest_tolerance(self) -> float:
        return max(self.tolerance, self.judged_tolerance or 0)

    def with_margin(self) -> "Bound":
        """What the search aims for, so that another engine, and other data, still meet the bound itself."""
        return replace(self, tolerance=0.8 * self.tolerance, slack=0.6)

    def settled_on(self, results: Sequence[Arrays], samples: Sequence[Sample]) -> "Bound":
        """An engine may err twice as much as these results, which the metric has accepted."""
        if (metric := self.recheck.metric) and not self.recheck.exact(samples)[0]:
            return replace(self, judged_tolerance=round(SLACK_FOR_FEW * abs(metric.bounds[0] - metric.ideal), 12))
        if self.judged_tolerance is None:
            return self
        error = replace(self, judged_tolerance=self.tolerance)._errors(results, samples).error
        return replace(self, judged_tolerance=max(self.tolerance, float(f"{2 * error:.2g}")))

    def check(self, function: Stateful, start: Arrays, samples: Sequence[Sample], tolerance: float) -> Verdict:
        return self.judge([function.run(sample.inputs) for sample in samples], samples)

    def judge(self, results: Sequence[Arrays], samples: Sequence[Sample]) -> Verdict:
        verdict = self._errors(results, samples)
        if verdict.problem or self.metric is None:
            return verdict
        kept = stored_part(samples)
        again = self.recheck.judge(results[: len(kept)], kept, self.largest_tolerance, self.unordered)
        problem = self.metric.problem(results, samples, self.slack) or again.problem
        return Verdict(verdict.error if self.recheck.exact(samples)[0] else again.error, problem)

    def recorded_in(self, narrowing: Narrowing, results: Sequence[Arrays], samples: Sequence[Sample]) -> Narrowing:
        if (metric := self.metric) is None:
            return narrowing
        verdict = Judgement(metric.name, metric.outputs, len(samples), tuple(metric.figures(results, samples)))
        counts = agreement(metric.outputs[0], results, samples) if metric.name == "top1" else None
        return replace(narrowing, agreement=counts, verdict=verdict, recheck=self.recheck)

    def noise(self, results: Sequence[Arrays], samples: Sequence[Sample]) -> float:
        """The mean square of the errors, each on its channel's scale. The noises of several layers roughly add up.

        So do their divergences and their cosines' shortfalls, which stand in where only those matter.
        """
        total, metric = 0.0, self.metric if self.judged_tolerance else None
        judged = metric.outputs if metric and metric.name in ("cosine", "kl") else ()
        for result, sample in zip(results, samples, strict=True):
            result = in_order_of(result, sample.outputs) if self.unordered else result
            for name, expected in only(sample.outputs, sample.outputs.keys() - {*judged}).items():
                if result[name].shape != expected.shape:
                    total += 1
                elif expected.size:
                    errors = relative_errors(result[name][None], expected[None], tolerance=0.01)
                    total += float(np.square(errors.clip(max=1)).mean())
        shortfall = abs(metric.figures(results, samples)[0].value - metric.ideal) if metric and judged else 0
        return total / len(samples) + min(shortfall, ANY_FINITE_ERROR)

    def _errors(self, results: Sequence[Arrays], samples: Sequence[Sample]) -> Verdict:
        expected = self.recheck.exact(samples)
        judged = set(self.metric.outputs) if self.metric and self.judged_tolerance else set()
        groups = ((expected[0].keys() - judged, self.tolerance), (judged, self.largest_tolerance))
        # Channels take their scales from the samples, so the few that an artifact keeps must pass by themselves too.
        verdicts = (
            compare(results[:count], [only(each, names) for each in expected[:count]], tolerance, self.unordered)
            for count in {len(samples), len(stored_part(samples))}
            for names, tolerance in groups
        )
        return max(verdicts, key=lambda verdict: (verdict.problem is not None, verdict.error))


def bound_for(precision: str, tolerance: float | None) -> Bound:
    """By the largest error alone. `precision.choice` adds a metric."""
    return Bound(TOLERANCES[precision] if tolerance is None else tolerance)


def stored_part(samples: Sequence[Sample]) -> Sequence[Sample]:
    return samples[: min(8, max(2, _STORED_BYTES // bytes_of(samples[0])))]


def bytes_of(sample: Sample) -> int:
    return max(1, sum(array.nbytes for array in (*sample.inputs.values(), *sample.outputs.values())))
