"""A training step as the tuner and the artifact see it."""

from dataclasses import dataclass

from accelc.graph.store import Graph
from accelc.runtime.tensors import Sample
from accelc.runtime.training.recipe import EVALUATION, Training
from accelc.sources.export import Export
from accelc.support.files import File

PATCHES = "patches"
"""The form of a step in which convolutions are matrix products."""


@dataclass(frozen=True)
class StepExport(Export):
    """Its `graph` is a whole step, and its `samples` are successive steps, as `check_training` reads them."""

    training: Training
    weights: File
    """The source model's whole state, where training starts."""
    graphs: dict[str, Graph]
    """The step's other forms, and the graph that evaluates. A candidate names one as it would a rewrite."""
    evaluation_samples: tuple[Sample, ...]
    working_bytes: int
    """About how much memory a step takes, its state included."""

    @property
    def forms(self) -> list[str]:
        return [name for name in self.graphs if name != EVALUATION]
