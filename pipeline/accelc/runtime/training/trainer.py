"""A model that trains."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from ..errors import CheckError, InputError
from ..functions import Stateful, Traffic, only
from ..session import OpenVariant
from ..tensors import Array, Arrays, TensorSpec, format_shape
from .checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from .recipe import LABELS, LOSS, WEIGHT, Training
from .step import Stepper, checked_batch, filled, rows_in

PathLike = str | os.PathLike[str]

DIVERGED = "Lower the learning rate, and look for extreme values in the data."


class Trainer:
    """Trains on one device, where the weights and the optimiser's state stay between steps. For one thread at a time.

    Attributes:
        inputs: What a step takes, each with `name`, `shape` and `dtype`: the model's inputs, and `labels`.
        training: The recipe, the size of a batch, and the names of the weights that are trained.
        steps: How many steps have been taken.
        target, engine, provider, precision, device: What really runs.
        tuned: False if it runs with default settings, having been tuned for something else or not at all.
    """

    def __init__(
        self,
        training: Training,
        opened: OpenVariant,
        weights: Arrays,
        open_evaluation: Callable[[], Stateful],
    ) -> None:
        self.inputs: tuple[TensorSpec, ...] = opened.signature.inputs
        self.training = training
        self.steps = 0
        self.target = opened.variant.target
        self.engine = opened.plan.engine
        self.provider = opened.plan.provider
        self.precision = opened.variant.precision
        self.device = opened.device.label
        self.tuned = opened.untuned_because is None
        self._specs = {name: TensorSpec(name, array.shape, array.dtype) for name, array in weights.items()}
        self._stepper: Stepper | None = Stepper(training.in_precision(self.precision), opened.function)
        self._stepper.start(weights)
        self._on_host = {
            name: array
            for name, array in weights.items()
            if WEIGHT + name not in training.step_inputs and name not in training.aliases
        }
        self._open_evaluation = open_evaluation
        self._evaluation: Stateful | None = None
        self._evaluation_is_stale = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<accelc.Trainer: {self.engine} on {self.target} ({self.device}), after {self.steps} steps>"

    @property
    def traffic(self) -> Traffic:
        """The bytes that steps, and reading or setting their state, have sent to the device and fetched from it."""
        return self._open.device.traffic()

    def step(self, batch: Mapping[str, npt.ArrayLike], lr: float | None = None) -> float:
        """Updates the weights, and gives the loss from before the update. A batch may be shorter than a full one.

        Args:
            batch: Arrays by name; see `inputs`.
            lr: The learning rate of this step alone. By default, the one that the artifact was compiled with.

        Raises:
            InputError: A name, type, shape or label is wrong. Nothing is cast or reshaped to fit.
            CheckError: The loss is not finite, or the gradients do not fit in fp16. The step is then not taken.
        """
        lr = self.training.recipe.lr if lr is None else lr
        if not 0 <= lr < math.inf:
            raise InputError(f"The learning rate cannot be {lr}.")
        arrays = checked_batch(batch, self.inputs, self.training)
        self._require_rows(rows_in(arrays), self.training.smallest_batch, self.training.batch)
        loss = self._open.step(arrays, self.steps + 1, lr)
        if not math.isfinite(loss):
            raise CheckError(
                f"The loss of step {self.steps + 1} is {loss}, which is not finite, so that step was not taken.",
                DIVERGED + " A value may also have passed 65,504, the largest fp16." * (self.precision == "fp16"),
            )
        self.steps += 1
        self._evaluation_is_stale = True
        for name, count in self.training.counters.items():
            self._on_host[name] = np.asarray(self._on_host[name] + count)
        return loss

    def evaluate(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """Runs the model as for inference, with the present weights, on any number of rows.

        Gives the model's outputs by name, and their mean `loss` if the labels are there or the loss needs none.
        Outputs without a row for each sample are averaged over the batches.
        """
        training, labels = self.training, self.training.criterion.labels
        lacks_labels = labels is not None and isinstance(inputs, Mapping) and LABELS not in inputs
        arrays = checked_batch(inputs, [spec for spec in self.inputs if not lacks_labels or spec != labels], training)
        count, size = rows_in(arrays), training.batch
        self._require_rows(count % size or size, training.smallest_evaluation, size)
        blank = {LABELS: np.zeros([*map(int, labels.shape)], labels.dtype)} if labels and lacks_labels else {}
        device, parts, shares = self._evaluating(), [], []
        for start in range(0, count, size):
            part = arrays if count <= size else {name: array[start : start + size] for name, array in arrays.items()}
            parts.append(device.run(only(filled(part, size) | blank, training.evaluation_inputs)))
            shares.append(rows_in(part))
        outputs = {name: _joined([part[name] for part in parts], shares, size) for name in parts[0] if name != LOSS}
        if LOSS in parts[0] and not lacks_labels:
            outputs["loss"] = _joined([part[LOSS].reshape(()) for part in parts], shares, size)
        return outputs

    def predict(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """As `evaluate`, without a loss, and so without the labels that the model's own loss would read."""
        lacking = [spec for spec in self.inputs if spec.name in self.training.own_labels and spec.name not in inputs]
        rows = rows_in({name: np.asarray(array) for name, array in inputs.items()})
        outputs = self.evaluate(
            {**inputs, **{spec.name: np.zeros((rows, *map(int, spec.shape[1:])), spec.dtype) for spec in lacking}}
        )
        losses = ("loss", self.training.criterion.output * (self.training.recipe.loss == "model"))
        return {name: array for name, array in outputs.items() if name not in losses}

    def write_back(self, model: Any) -> None:
        """Copies the whole state into the PyTorch or Keras model that was compiled, or into one that is like it."""
        weights, is_pytorch = self.weights(), hasattr(model, "state_dict")
        own = model.state_dict() if is_pytorch else dict(zip(weights, model.weights, strict=False))
        shapes = {name: tuple(weight.shape) for name, weight in own.items()}
        if len(own) != len(own if is_pytorch else model.weights) or shapes != {
            name: x.shape for name, x in weights.items()
        }:
            raise InputError("This model's weights have other names or shapes than those that were trained.")
        for name, weight in own.items():
            weight.copy_(weight.new_tensor(weights[name])) if is_pytorch else weight.assign(weights[name])

    def weights(self) -> dict[str, Array]:
        """Copies of the source model's whole state, under its own names and in its own layouts."""
        own = [name for name in self._specs if name not in self._on_host and name not in self.training.aliases]
        found = self._open.read(WEIGHT, own) | {name: array.copy() for name, array in self._on_host.items()}
        found |= {alias: found[name].copy() for alias, name in self.training.aliases.items()}
        return {name: found[name] for name in self._specs}

    def set_weights(self, weights: Mapping[str, npt.ArrayLike]) -> None:
        """Replaces some or all of the weights, frozen ones too. The optimiser's state stays."""
        arrays = {}
        for name, given in weights.items():
            if (spec := self._specs.get(name)) is None:
                raise InputError(f"The model has no weight {name!r}.", "`weights()` has their names.")
            array = arrays[self.training.aliases.get(name, name)] = np.array(given, order="C")
            if (array.shape, array.dtype) != (spec.shape, spec.dtype):
                raise InputError(f"Weight {spec} cannot take {array.dtype} {format_shape(array.shape)}.")
        self._set({WEIGHT + name: array for name, array in arrays.items()})

    def save(self, path: PathLike, notes: Mapping[str, Any] = {}) -> None:
        """Writes, atomically, all that it takes to go on exactly from here. `notes` may hold any JSON of yours."""
        state = self._open.device.get(self.training.state_names)
        state |= {WEIGHT + name: array for name, array in self._on_host.items()}
        header = Checkpoint(self.training.recipe.optimizer, self.steps, dict(notes), loss_scale=self._open.scale.value)
        write_checkpoint(Path(path), header, state)

    def restore(self, path: PathLike) -> dict[str, Any]:
        """Goes back to where `save` was called, on this target or any other, and gives the notes."""
        names = [*self.training.state_names, *(WEIGHT + name for name in self._on_host)]
        specs = {name: self._specs[name.partition("/")[2]] for name in names}
        checkpoint, state = read_checkpoint(Path(path), self.training.recipe.optimizer, specs)
        self._set(state)
        self.steps, self._open.scale.value = checkpoint.steps, checkpoint.loss_scale
        return checkpoint.notes

    def close(self) -> None:
        """Frees the device now rather than when the trainer is collected."""
        for device in filter(None, [self._stepper.device if self._stepper else None, self._evaluation]):
            device.close()
        self._stepper = self._evaluation = None

    @property
    def _open(self) -> Stepper:
        if self._stepper is None:
            raise InputError("This trainer is closed.")
        return self._stepper

    def _set(self, state: Arrays) -> None:
        self._open.device.put(only(state, self.training.step_inputs))
        self._on_host |= only({name.removeprefix(WEIGHT): array for name, array in state.items()}, self._on_host)
        self._evaluation_is_stale = True

    def _evaluating(self) -> Stateful:
        """A second graph, which is sent the weights when they have changed."""
        weights = self.weights() if self._evaluation_is_stale or self._evaluation is None else {}
        self._evaluation = self._evaluation or self._open_evaluation()
        state = {WEIGHT + name: array for name, array in weights.items()}
        self._evaluation.put(only(state, self.training.evaluation_inputs))
        self._evaluation_is_stale = False
        return self._evaluation

    @staticmethod
    def _require_rows(rows: int, fewest: int, most: int) -> None:
        if not fewest <= rows <= most:
            taken = f"exactly {most}" if fewest == most else f"{fewest} to {most}"
            raise InputError(
                f"This batch has {rows} rows, and the artifact takes {taken}.", "--batch sets that when compiling."
            )


def _joined(parts: list[Array], rows: list[int], size: int) -> Array:
    if parts[0].ndim and len(parts[0]) % size == 0:
        return np.concatenate(parts)[: sum(rows) * (len(parts[0]) // size)]
    return np.asarray(np.average(parts, axis=0, weights=rows), parts[0].dtype)
