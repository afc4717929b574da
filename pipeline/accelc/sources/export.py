"""The one form in which the tuner and the artifact see a model: named functions that share weights and state.

Inference has one function and no state. Training has a step and an evaluation, and its state is the weights and the
optimiser's. A generator has an export for each of its networks, and the state of its decoder is the cache.
"""

from dataclasses import dataclass, field, replace

from accelc.graph.store import Graph
from accelc.runtime.functions import MAIN, Driver
from accelc.runtime.manifest import Findings
from accelc.runtime.reduction import Narrowing
from accelc.runtime.tensors import Array, Arrays, Sample, Signature
from accelc.runtime.training.recipe import Training
from accelc.support.files import File


@dataclass(frozen=True)
class Function:
    graph: Graph
    samples: tuple[Sample, ...]
    """The first is the one that is timed. Where an axis is dynamic, they cover several sizes."""
    driver: Driver = field(default_factory=Driver)
    forms: dict[str, Graph] = field(default_factory=dict)
    """Other graphs that compute the same, between which the tuner chooses."""
    tolerance: float | None = None
    """Its own bound: in reduced precision, or where it amplifies rounding."""
    narrowing: Narrowing | None = None
    """In reduced precision, how much of it is reduced."""
    findings: Findings = field(default_factory=Findings)
    unusual: dict[str, Sample] = field(default_factory=dict)
    """By their kind, from the source itself, where there is state and one run of the graph cannot stand in for it."""

    @property
    def unordered(self) -> bool:
        """Whether it may be a detector."""
        return not self.graph.operators.keys().isdisjoint({"NonMaxSuppression", "TopK"})

    def with_findings(self, findings: Findings) -> "Function":
        return replace(self, findings=findings, tolerance=findings.tolerance)


@dataclass(frozen=True)
class Calibration:
    """Batches of real inputs that have no row in common."""

    for_ranges: list[dict[str, Array]]
    for_ranking: list[dict[str, Array]]
    """Shows which layers do the most harm."""
    held_out: list[dict[str, Array]]


@dataclass(frozen=True)
class Export:
    """A model for one set of shapes. Graphs are stored by content, which is how its functions share their weights."""

    functions: dict[str, Function]
    signature: Signature
    state: File | None = None
    """The arrays that the state starts from."""
    working_bytes: int = 0
    """About how much memory a call takes beyond what its files suggest, its state included."""
    reduced: dict[str, Function] = field(default_factory=dict)
    """The main function in each reduced precision that competes."""
    training: Training | None = None
    """What the artifact tells `load_trainer`. The tuner has no use for it."""
    part: str = ""
    """Which of a generator's networks it is."""
    calibration: Calibration | None = None
    """Where only the source can make inputs of the user's data. It is not stored."""
    to_narrow: dict[str, Function] = field(default_factory=dict)
    """The training step from which that of each reduced precision is made. They are not stored."""
    pieces: tuple[str, ...] = ()
    """Rewrites that each cut a part out of the main graph. A variant has each as a function, built as its winner is."""

    @property
    def graph(self) -> Graph:
        return self.functions[MAIN].graph

    @property
    def samples(self) -> tuple[Sample, ...]:
        return self.functions[MAIN].samples

    @property
    def example(self) -> Arrays:
        """Inputs of the sizes that kernels are tuned for."""
        return self.main().driver.example(self.samples[0].inputs)

    @property
    def graphs(self) -> dict[str, Graph]:
        """Every graph, under the name by which a candidate's first rewrite picks it."""
        named = self.functions | self.reduced
        return {name: function.graph for name, function in named.items()} | self.functions[MAIN].forms

    def main(self, precision: str = "fp32") -> Function:
        return self.functions[MAIN] if precision == "fp32" else self.reduced[precision]

    def driver_in(self, precision: str) -> Driver:
        """What feeds it. A reduced function's own driver only judges, but for a step's, which may scale the loss."""
        return self.main(precision if self.training else "fp32").driver

    def with_main(self, function: Function) -> "Export":
        return replace(self, functions=self.functions | {MAIN: function})

    def with_samples(self, samples: tuple[Sample, ...]) -> "Export":
        return self.with_main(replace(self.main(), samples=samples))
