"""What a manifest says about a training step."""

from dataclasses import dataclass, field

from ..tensors import TensorSpec
from .recipe import IGNORED_LABEL, LABELS, Recipe

EVALUATION = "evaluation"
"""Among a step's other graphs, the one that runs the model as for inference."""


@dataclass(frozen=True)
class Criterion:
    """How the loss reads the model."""

    output: str
    labels: TensorSpec | None = None
    classes: int | None = None
    class_axis: int | None = None
    probabilities: bool = False
    """Whether the model ends in the softmax or sigmoid that the loss would otherwise apply."""


@dataclass(frozen=True)
class Classes:
    count: int
    ignored: int | None


@dataclass(frozen=True)
class Training:
    recipe: Recipe
    criterion: Criterion
    batch: int
    smallest_batch: int
    """A step takes this many rows or more, up to `batch`."""
    step_inputs: tuple[str, ...]
    evaluation_inputs: tuple[str, ...]
    trained: tuple[str, ...]
    statistics: tuple[str, ...] = ()
    aliases: dict[str, str] = field(default_factory=dict)
    """For each further name of a shared weight, the one that the graphs use."""
    counters: dict[str, int] = field(default_factory=dict)
    """What one step adds to each count of batches that the source model keeps."""
    index_limits: dict[str, int] = field(default_factory=dict)
    """For an input that picks rows of a table, how many that has."""
    own_labels: dict[str, Classes] = field(default_factory=dict)
    """The inputs that a loss inside the model reads as classes."""
    keras_datasets: dict[str, str] = field(default_factory=dict)
    """By where it lies in a `.weights.h5` file of the source model, each weight's name."""

    def classes_of(self, name: str) -> Classes | None:
        if name == LABELS and self.criterion.classes:
            return Classes(self.criterion.classes, IGNORED_LABEL)
        return self.own_labels.get(name)

    @property
    def smallest_evaluation(self) -> int:
        """Batch norm needs two rows only while it trains."""
        return self.batch if self.smallest_batch == self.batch > 2 else 1


@dataclass(frozen=True)
class StoredTraining:
    training: Training
    weights: str
    """The source model's whole state, where training starts."""
    graphs: dict[str, str]
    """The step's other forms, and the graph that evaluates, by name."""
    evaluation_samples: str
    working_bytes: int

    @property
    def files(self) -> tuple[str, ...]:
        return (self.weights, self.evaluation_samples, *self.graphs.values())
