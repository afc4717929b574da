"""What the rest of accelc asks of a model, whatever its kind."""

from dataclasses import dataclass, field
from typing import Protocol

from accelc.graph.store import Graph
from accelc.precision.reduction import Reduction
from accelc.runtime.manifest import ModelInfo
from accelc.runtime.runner import Settings
from accelc.runtime.tensors import Arrays, Sample, Signature
from accelc.support.timing import Timer
from accelc.workers.worker import Worker

UNOPTIMISED: Settings = {"optimisation": "none", "spinning": False}
"""How ONNX Runtime runs a graph that is checked and not timed, so that no fault of an optimisation is blamed on it."""


@dataclass(frozen=True)
class Export:
    """The canonical graph for one set of shapes."""

    graph: Graph
    signature: Signature
    samples: tuple[Sample, ...]
    """The first is the one that is timed. Where an axis is dynamic, they cover several sizes."""
    reductions: dict[str, Reduction] = field(default_factory=dict, kw_only=True)
    """The narrower precisions that compete with it."""


class Source(Protocol):
    """A model that is loaded in its own framework."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def exports(self) -> tuple[Export, ...]:
        """One for each set of shapes that was asked for, each already checked against the framework."""

    @property
    def worker(self) -> Worker | None:
        """The process that holds the model, unless that is this one."""

    def timer(self, feeds: Arrays) -> Timer:
        """Times the framework itself, on the CPU, NumPy in and out."""

    def close(self) -> None: ...
