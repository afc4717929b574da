"""What an artifact keeps of a reduced precision, and how that is checked without the calibration data."""

from collections.abc import Sequence
from dataclasses import dataclass

from .compare import Verdict, compare
from .functions import Driver, Stateful, only
from .metrics import Agreement, Figure, Metric
from .tensors import Arrays, Sample
from .training.check import StepDriver

BLOCK_BITS = {"w8": 8, "w4": 4}
"""The precisions that store weights in blocks, and leave activations to the kernel."""
SLACK_FOR_FEW = 2.0
"""A few samples may do this much worse on a metric than many must."""


@dataclass(frozen=True)
class Recheck:
    """How the few samples that an artifact keeps are judged. They can show an error, and not a rate of agreement."""

    inexact: tuple[str, ...] = ()
    """Outputs that cannot be compared element by element, such as detections."""
    metric: Metric | None = None

    def exact(self, samples: Sequence[Sample]) -> list[Arrays]:
        return [only(sample.outputs, sample.outputs.keys() - {*self.inexact}) for sample in samples]

    def judge(self, results: Sequence[Arrays], samples: Sequence[Sample], tolerance: float, unordered: bool) -> Verdict:
        """Where no output is exact, the error is the metric's distance from its ideal."""
        verdict = compare(results, exact := self.exact(samples), tolerance, unordered)
        if verdict.problem or self.metric is None:
            return verdict
        figures = self.metric.figures(results, samples, SLACK_FOR_FEW)
        error = verdict.error if exact[0] else abs(figures[0].value - self.metric.ideal)
        return Verdict(error, next((figure.text for figure in figures if not figure.is_met), None))


@dataclass(frozen=True)
class Reduced(Driver):
    """Checks a function in reduced precision against fp32's outputs."""

    recheck: Recheck = Recheck()
    in_fp32: Driver = Driver()  # noqa: RUF009 (it is frozen)

    def check(self, function: Stateful, start: Arrays, samples: Sequence[Sample], tolerance: float) -> Verdict:
        self.in_fp32.reset(function, start)
        results = [self.in_fp32.run(function, sample.inputs) for sample in samples]
        return self.recheck.judge(results, samples, tolerance, self.unordered)


@dataclass(frozen=True)
class Judgement:
    """What a metric gave on held-out samples, as the CPU computed them."""

    metric: str
    outputs: tuple[str, ...]
    batches: int
    figures: tuple[Figure, ...]


@dataclass(frozen=True)
class Narrowing:
    """How much of a graph is in a reduced precision, and what that costs."""

    narrow_layers: int
    float_layers: tuple[str, ...]
    agreement: Agreement | None = None
    """The counts behind a verdict by top-1."""
    verdict: Judgement | None = None
    recheck: Recheck = Recheck()


@dataclass(frozen=True)
class StoredReduction:
    """The graph in a reduced precision, before any target's rewrites, and the samples that it is checked on."""

    graph: str
    samples: str
    narrowing: Narrowing

    def driver(self, in_fp32: Driver, precision: str) -> Driver:
        if isinstance(in_fp32, StepDriver):
            return StepDriver(in_fp32.training.in_precision(precision))
        return Reduced(self.narrowing.recheck, in_fp32, unordered=in_fp32.unordered)
