"""The training loops that `training_speed.py` and `training_agreement.py` compare, each in a process of its own.

The frameworks' are written as their users would write them, and share only the model with accelc.
"""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

import accelc
from accelc.support.timing import time_calls


@dataclass(frozen=True)
class Workload:
    model: str
    shapes: tuple[str, ...]
    optimizer: str
    lr: float
    extras: dict = field(default_factory=dict)

    def compile(self, out: Path, **options):
        recipe = {"optimizer": self.optimizer, "lr": self.lr, **self.extras}
        return accelc.compile(self.model, train=True, shape=self.shapes, out=out, **recipe, **options)


def batches_for(manifest, count: int = 10) -> list[dict]:
    training, random = manifest.exports[0].training.training, np.random.default_rng(0)
    limits = {"labels": training.criterion.classes, **training.index_limits}

    def draw(spec):
        if spec.dtype.kind == "f":
            return random.standard_normal(spec.shape, spec.dtype)
        return random.integers(limits[spec.name], size=spec.shape, dtype=spec.dtype)

    return [{spec.name: draw(spec) for spec in manifest.inputs} for _ in range(count)]


class Loop:
    def __init__(self, make, arguments, batches):
        self._step, self._batches = make(*arguments), itertools.cycle(batches)

    def losses(self, steps):
        return [self._step(next(self._batches)) for _ in range(steps)]

    def time(self, calls):
        return time_calls(lambda: self._step(next(self._batches)), calls)

    def memory(self):
        """The bytes that this process has now, and the most that it has had."""
        now, status = psutil.Process().memory_info(), Path("/proc/self/status")
        if not status.exists():
            return now.rss, getattr(now, "peak_wset", now.rss)
        return now.rss, 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])


def artifact(folder: Path, target: str):
    return accelc.load_trainer(folder, target).step


def framework(workload: Workload):
    from accelc.sources.options import SourceOptions
    from accelc.sources.origins import locate

    loaded = locate(workload.model, SourceOptions()).load(None, SourceOptions())
    return _keras(loaded.model, workload) if loaded.framework == "Keras" else _pytorch(loaded.module, workload)


def _pytorch(model, workload: Workload):
    import torch

    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}[workload.optimizer]
    optimizer, clip = kind(weights, workload.lr), workload.extras.get("clip")

    def step(batch):
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        labels = tensors.pop("labels", None)
        output = model(**tensors)
        loss = output["loss"] if labels is None else torch.nn.functional.cross_entropy(output.movedim(-1, 1), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for weight in weights if clip else ():
            weight.data.clamp_(-clip, clip)
        return loss.item()

    return step


def _keras(model, workload: Workload):
    import keras

    optimizer = keras.optimizers.get({"class_name": workload.optimizer, "config": {"learning_rate": workload.lr}})
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def step(batch):
        model.reset_metrics()
        return float(model.train_on_batch(batch["x"], batch["labels"]))

    return step


def transformer():
    """Without dropout, whose random numbers would differ."""
    import torch
    from torch import nn

    class Transformer(nn.Module):
        def __init__(self, words=100, length=16, width=32):
            super().__init__()
            self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.randn(length, width))
            layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True)
            self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, words)

        def forward(self, tokens):
            return self.head(self.encoder(self.words(tokens) + self.places))

    torch.manual_seed(0)
    return Transformer(), (torch.randint(100, (8, 16)),)
