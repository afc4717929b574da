"""Trains for epochs, in an order and with checkpoints that let a run go on exactly where it stopped."""

import math
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np

from accelc.data.augment import Augmenter
from accelc.data.datasets import Dataset
from accelc.runtime.errors import AccelcWarning, CheckError, InputError
from accelc.runtime.records import from_json, to_json
from accelc.runtime.tensors import Array, Arrays
from accelc.runtime.training.checkpoints import read_notes
from accelc.runtime.training.recipe import LABELS, Recipe, Training
from accelc.runtime.training.step import rows_in
from accelc.runtime.training.trainer import DIVERGED, Trainer
from accelc.support import progress
from accelc.training.schedules import Schedule

_SECONDS_BETWEEN_REPORTS = 2.0
_DIFFERENCES = {
    "model": "another model",
    "recipe": "another recipe",
    "data": "other data",
    "batch": "another batch size",
    "seed": "another --seed or --shuffle",
    "schedule": "another --schedule or --warmup",
    "augment": "another --augment",
    "augment_seed": "another --seed",
}


@dataclass(frozen=True)
class Epoch:
    number: int
    loss: float
    """The mean over its rows, each as it was before its step."""
    seconds: float
    held_out: dict[str, float | None]
    """None for one that is not finite."""


@dataclass(frozen=True)
class RunIdentity:
    """What a resumed run must have in common with its start."""

    model: str
    recipe: Recipe
    """Without its learning rate, which may change."""
    data: str
    batch: int
    seed: int | None
    """None keeps the rows in their order."""
    schedule: Schedule = field(default_factory=Schedule)
    augment: tuple[str, ...] = ()
    augment_seed: int = 0


@dataclass
class RunState:
    """A checkpoint's notes."""

    course: RunIdentity
    """Checkpoints store it under this name."""
    lr: float | None = None
    """The last that was given, which a resumed run keeps unless it is given another."""
    epochs: list[Epoch] = field(default_factory=list)
    loss_sum: float = 0.0
    seconds: float = 0.0
    is_finished: bool = False
    """Whether its weights have been written."""


class Fit:
    def __init__(
        self,
        trainer: Trainer,
        data: Dataset,
        held_out: Dataset | None,
        identity: RunIdentity,
        checkpoint: Path,
        every: float,
        augmenter: Augmenter | None = None,
    ) -> None:
        """A checkpoint is written after each epoch, and within one `every` so many seconds."""
        training = trainer.training
        self.record = RunState(identity)
        self._trainer, self._data, self._held_out = trainer, data, held_out
        self._checkpoint, self._every, self._augmenter = checkpoint, every, augmenter
        self._rows = _usable_rows(data, training.batch, training.smallest_batch)
        self._held_out_rows = _usable_rows(held_out, training.batch, training.smallest_evaluation) if held_out else 0
        self._steps = math.ceil(self._rows / training.batch)
        self._saved_at = self._reported_at = time.monotonic()

    def start(self, lr: float | None) -> None:
        self.record.lr = lr
        if self._checkpoint.exists() and _holds_work(self._checkpoint):
            places = (Path(f"{self._checkpoint}.{number}") for number in count(1))
            kept = self._checkpoint.replace(next(place for place in places if not place.exists()))
            message = f"Starting anew, without --resume. The checkpoint of an unfinished run is kept as {kept}"
            warnings.warn(f"{message}: to go on with that, rename it back.", AccelcWarning, 2)
        self._save()

    def resume(self, lr: float | None) -> None:
        if not self._checkpoint.exists():
            raise InputError(
                f"There is no checkpoint {self._checkpoint} to resume.", "Give the same -o, or drop --resume."
            )
        wanted, self.record = self.record.course, _record_in(self._checkpoint)
        for name, what in _DIFFERENCES.items():
            if getattr(self.record.course, name) != getattr(wanted, name):
                raise InputError(f"{self._checkpoint} is from a run with {what}.", "Give the same, or drop --resume.")
        self._trainer.restore(self._checkpoint)
        self.record.lr = self.record.lr if lr is None else lr

    def run(self, epochs: int, must_stop: Callable[[], bool]) -> Iterator[Epoch]:
        """Until there have been `epochs` in all. Raises `KeyboardInterrupt` between steps, once it `must_stop`."""
        if self._trainer.steps > epochs * self._steps:
            raise InputError(
                f"{self._checkpoint} is already past epoch {epochs}.", "--epochs counts from the first run."
            )
        try:
            while len(self.record.epochs) < epochs:
                self.record.is_finished = False
                self._train(epochs, must_stop)
                epoch = self._end_epoch()
                self._save()
                yield epoch
        except (InputError, KeyboardInterrupt):  # any other may have left bad weights, or no device
            self._save()
            raise

    def finish(self, write: Callable[[Arrays], None]) -> None:
        write(self._trainer.weights())
        self.record.is_finished = True
        self._save()

    def _train(self, epochs: int, must_stop: Callable[[], bool]) -> None:
        trainer, record, size = self._trainer, self.record, self._trainer.training.batch
        done, seed = len(record.epochs), record.course.seed
        order = np.arange(self._data.rows)
        if seed is not None:
            np.random.default_rng([seed, done]).shuffle(order)
        first, clock = trainer.steps - done * self._steps, time.monotonic()
        parts = (order[step * size : (step + 1) * size] for step in range(first, self._steps))
        for number, batch in enumerate(self._data.batches(parts), first + 1):
            if must_stop():
                raise KeyboardInterrupt
            lr = trainer.training.recipe.lr if record.lr is None else record.lr
            lr *= record.course.schedule.share(trainer.steps, epochs * self._steps)
            if self._augmenter:
                batch = self._augmenter.varied(batch, np.random.default_rng([record.course.augment_seed, done, number]))
            try:
                record.loss_sum += trainer.step(batch, lr) * rows_in(batch)
            except CheckError as error:
                raise CheckError(
                    error.message, self._bad_row(batch, order[(number - 1) * size :]) or error.hint
                ) from None
            before, clock = clock, time.monotonic()
            record.seconds += clock - before
            if clock - self._saved_at > self._every:
                self._save()
            if clock - self._reported_at > _SECONDS_BETWEEN_REPORTS:
                self._reported_at, rows = clock, min(number * size, self._rows)
                left = (epochs * self._steps - trainer.steps) * record.seconds / number
                progress.step(
                    f"Epoch {done + 1} of {epochs}, step {number} of {self._steps}: loss {record.loss_sum / rows:.4g}, "
                    f"{rows / record.seconds:,.0f} rows/s, {left:,.0f} s left"
                )

    def _bad_row(self, batch: Arrays, rows: Array) -> str | None:
        for name, array in batch.items():
            if (bad := np.nonzero(~np.isfinite(array))[0]).size:
                return f"In {self._data.path}, {name!r} is not finite in row {rows[bad[0]]}."
        return None

    def _end_epoch(self) -> Epoch:
        record, metrics = self.record, {}
        if self._held_out:
            metrics = _held_out_metrics(self._trainer, self._held_out, self._held_out_rows)
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        record.epochs.append(Epoch(len(record.epochs) + 1, record.loss_sum / self._rows, record.seconds, finite))
        record.loss_sum = record.seconds = 0.0
        return record.epochs[-1]

    def _save(self) -> None:
        """A step can spoil the weights although its own loss is finite. They must not replace good ones."""
        weights, training = self._trainer.weights(), self._trainer.training
        for name in (*training.trained, *training.statistics):
            if not np.isfinite(weights[name]).all():
                raise CheckError(f"After step {self._trainer.steps}, {name!r} is not finite.", DIVERGED)
        self._trainer.save(self._checkpoint, to_json(self.record))
        self._saved_at = time.monotonic()


def _usable_rows(data: Dataset, batch: int, smallest: int) -> int:
    if data.rows < smallest:
        raise InputError(f"{data.path} has {data.rows} rows, and this model needs batches of {smallest} or more.")
    if not 0 < (rest := data.rows % batch) < smallest:
        return data.rows
    message = f"The last batch of {data.path} is left out: it has {rest} of the {smallest} rows that this model needs."
    warnings.warn(message, AccelcWarning, 2)
    return data.rows - rest


def _record_in(checkpoint: Path) -> RunState:
    try:
        return from_json(RunState, read_notes(checkpoint))
    except ValueError as error:
        raise InputError(f"{checkpoint} was not written by `accelc train`: {error}.") from error


def _holds_work(checkpoint: Path) -> bool:
    try:
        record = _record_in(checkpoint)
    except InputError:
        return True
    return not record.is_finished and bool(record.epochs or record.seconds)


def _held_out_metrics(trainer: Trainer, data: Dataset, rows: int) -> dict[str, float]:
    """The `loss` on the first `rows`, and the `accuracy` where the labels are classes."""
    training, size = trainer.training, trainer.training.batch
    sums: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for batch in data.batches(np.split(np.arange(rows), range(size, rows, size))):
        outputs = trainer.evaluate(batch)
        hits = _hits(training, outputs[training.criterion.output], batch[LABELS]) if training.criterion.labels else None
        weight = rows_in(batch) if hits is None else hits.size
        if "loss" in outputs and weight:
            sums["loss"] += float(outputs["loss"]) * weight
            counts["loss"] += weight
        if hits is not None and weight:
            sums["accuracy"] += int(hits.sum())
            counts["accuracy"] += weight
    return {name: sums[name] / count for name, count in counts.items()}


def _hits(training: Training, output: Array, labels: Array) -> Array | None:
    criterion = training.criterion
    if criterion.class_axis is not None:
        chosen = output.argmax(criterion.class_axis).reshape(labels.shape)
        return np.extract(labels != criterion.ignored, chosen == labels)
    if training.recipe.loss == "bce":
        return np.asarray((output.reshape(labels.shape) > 0.5 * criterion.probabilities) == (labels > 0.5))
    return None
