"""How well a model does on rows that it is not trained on."""

from collections import Counter, defaultdict

import numpy as np

from accelc.runtime.tensors import Array
from accelc.runtime.training.recipe import IGNORED_LABEL, LABELS, Training
from accelc.runtime.training.step import rows_in
from accelc.runtime.training.trainer import Trainer
from accelc.training.data import Data


def held_out_metrics(trainer: Trainer, data: Data, rows: int) -> dict[str, float]:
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
        return np.extract(labels != IGNORED_LABEL, output.argmax(criterion.class_axis).reshape(labels.shape) == labels)
    if training.recipe.loss == "bce":
        return np.asarray((output.reshape(labels.shape) > 0.5 * criterion.probabilities) == (labels > 0.5))
    return None
