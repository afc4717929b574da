"""Compares results on unusual inputs, where a difference counts only if it is more than rounding can explain."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from accelc.runtime.compare import Verdict, compare
from accelc.runtime.errors import EngineError, InputError
from accelc.runtime.reduction import SLACK_FOR_FEW, Recheck
from accelc.runtime.tensors import Arrays, Sample
from accelc.sources.export import Function
from accelc.sources.reference import Reference
from accelc.sources.unusual import unusual_inputs

_LEAST_BOUND = 1e-3
"""Faults show as far larger errors than this, and smaller ones are not worth a slower engine."""
_TIMES_THE_NOISE = 32
"""Winograd's convolutions, and long sums, round many times over in one operator."""
_NOISY_RUNS = 4


@dataclass(frozen=True)
class Stress:
    """A function's unusual samples, by their kind."""

    function: Function
    samples: Mapping[str, Sample]
    reference: Reference
    may_spread: bool = False
    """Whether a NaN may reach more results than it should, as Winograd's convolution has it."""

    @classmethod
    def replayed(cls, function: Function, reference: Reference, may_spread: bool) -> "Stress":
        """Of the kinds on which the graph was found to agree with its source, which it can therefore stand in for."""
        agreed = function.findings.agrees_on
        inputs = unusual_inputs(function.samples, function.graph.load()) if agreed else {}
        samples = {kind: Sample(feeds, reference.run(feeds)) for kind, feeds in inputs.items() if kind in agreed}
        reference.close()  # so that a large model is not held beside the trials
        return cls(function, samples, reference, may_spread)

    def problem(
        self, kind: str, run: Callable[[Arrays], Arrays], tolerance: float, recheck: Recheck | None = None
    ) -> str | None:
        """What is wrong with the result, if anything. A reduced precision is also held to its metric."""
        sample, bound = self.samples[kind], self.bound(tolerance)
        try:
            result = run(sample.inputs)
        except (EngineError, InputError) as error:
            return error.message.rstrip(".")
        if self.may_spread and "IsNaN" not in self.function.graph.operators:
            result = _without_spread(result, sample)
        verdict = self._verdict(result, sample.outputs, bound)
        is_finite = all(np.isfinite(array).all() for array in sample.outputs.values() if array.dtype.kind == "f")
        if recheck and recheck.metric and is_finite and (recheck.inexact or verdict.problem is None):
            return recheck.metric.problem([result], [sample], SLACK_FOR_FEW)
        if verdict.problem is None:
            return None
        return verdict.problem if self._is_beyond_rounding(result, sample, bound) else None

    @staticmethod
    def bound(tolerance: float) -> float:
        return max(tolerance, _LEAST_BOUND)

    def _is_beyond_rounding(self, result: Arrays, sample: Sample, bound: float) -> bool:
        noisy = self.reference.rounded_at_random([sample.inputs] * _NOISY_RUNS) or []
        plain = self.reference.run(sample.inputs) if noisy else {}
        for name, wanted in sample.outputs.items():
            noise = max((self._verdict(each, {name: plain[name]}, bound).error for each in noisy), default=0.0)
            if self._verdict(result, {name: wanted}, bound).error > max(bound, _TIMES_THE_NOISE * noise):
                return True
        return False

    def _verdict(self, result: Arrays, expected: Arrays, bound: float) -> Verdict:
        """Beside an ordinary sample, so that an output which all but vanishes is judged on its usual scale."""
        usual = {name: self.function.samples[0].outputs[name] for name in expected}
        verdict = compare([result, usual], [expected, usual], bound, self.function.unordered)
        return Verdict(verdict.error, verdict.problem and verdict.problem.replace(" of sample 1,", ",", 1))


def _without_spread(result: Arrays, sample: Sample) -> Arrays:
    if not any(array.dtype.kind == "f" and np.isnan(array).any() for array in sample.inputs.values()):
        return result
    return {
        name: np.where(np.isnan(array), wanted, array) if array.dtype.kind == "f" and array.shape == wanted.shape
        else array
        for name, wanted in sample.outputs.items() if (array := result.get(name)) is not None
    }  # fmt: skip
