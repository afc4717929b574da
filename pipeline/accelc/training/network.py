"""A model as training sees it, whatever its framework."""

from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from accelc.graph.attention import replace_nan_guards
from accelc.graph.canonical import make_canonical
from accelc.graph.edits import nodes_of, set_constant
from accelc.runtime.errors import InputError, did_you_mean, engine_errors
from accelc.runtime.tensors import Array, TensorSpec
from accelc.runtime.training.recipe import Recipe

DETACH = "accelc::Detach"
"""An operator that gives its input, and lets no gradient through."""
PENALTY = "step/penalty"
"""An output that is added to the loss, from the regularisers of Keras layers."""


OUTPUT = "step/output"
"""The input of a loss that stands for the model's first output."""
LOGITS = "step/logits"
"""A further one, for what that was before the softmax or sigmoid that the model ends in."""


@dataclass(frozen=True)
class OwnLoss:
    model: ir.Model
    """From `OUTPUT` and the labels to one number."""
    labels: TensorSpec
    class_axis: int | None
    ignored: int | None = None
    """The label that counts for nothing, unless an operator of its graph names that."""


@dataclass(frozen=True)
class Network:
    """Everything is under the source model's own names."""

    model: ir.Model
    """The canonical graph of the model in training mode, but for batch norm, which `momenta` switches on."""
    weights: dict[str, Array]
    """The whole state: parameters, running statistics, and whatever else the framework saves."""
    parameters: tuple[str, ...]
    """Those that the model itself does not freeze."""
    momenta: dict[str, float] = field(default_factory=dict)
    """By the running mean of each batch norm that trains, the share that one batch has in its statistics."""
    counters: dict[str, str] = field(default_factory=dict)
    """For each count of batches, the running mean whose updates it counts."""
    aliases: dict[str, str] = field(default_factory=dict)
    """For each further name of a shared weight, its first."""
    padding_rows: dict[str, int] = field(default_factory=dict)
    keras_datasets: dict[str, str] = field(default_factory=dict)
    loss: OwnLoss | None = None

    def unfrozen(self, recipe: Recipe) -> list[str]:
        grouped = {name for group in recipe.groups for name in group.weights}
        frozen = set(self.parameters) - grouped if recipe.groups else set()
        for pattern in recipe.freeze:
            matches = [name for name in self.weights if name == pattern or fnmatchcase(name, pattern)]
            if not matches:
                has_children = any(name.startswith((f"{pattern}.", f"{pattern}/")) for name in self.weights)
                hint = f"Did you mean '{pattern}*'?" if has_children else did_you_mean(pattern, list(self.weights)[:40])
                raise InputError(f"--freeze {pattern!r} matches none of the model's weights.", hint)
            frozen |= {self.aliases.get(name, name) for name in matches}
        return [name for name in self.parameters if name not in frozen]


def as_for_training(model: ir.Model, parameters: Collection[str]) -> ir.Model:
    """Makes an exporter's graph canonical. Its dropout is switched on first, or tidying would remove it."""
    for node in nodes_of(model, "Dropout"):
        set_constant(node, 2, np.array(True))
    with engine_errors("The exported graph cannot be tidied"):
        make_canonical(model, parameters)
        if replace_nan_guards(model):
            make_canonical(model, parameters)
    return model
