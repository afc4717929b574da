"""Opens the best variant of a training artifact that works on this machine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from ..compare import Verdict
from ..errors import InputError, file_errors
from ..files import read_samples
from ..functions import Stateful
from ..loading import Host, Hosts, Opener, in_this_process, matching, open_best
from ..manifest import Variant, read_manifest, verify_files
from ..runner import Plan
from ..session import Running
from ..tensors import Array, Sample
from .check import check_evaluation, check_training
from .checkpoints import read_weights
from .recipe import StoredTraining
from .step import Stepper
from .trainer import Trainer


def load_trainer(
    path: str | os.PathLike[str],
    target: str | None = None,
    batch: int | None = None,
    *,
    device_index: int | None = None,
    hosts: Hosts = in_this_process,
) -> Trainer:
    """Where the artifact has several batch sizes, `batch` picks one, by default the largest that the target has."""
    with file_errors():
        manifest = read_manifest(Path(path))
        if not manifest.trains:
            raise InputError(f"{path} was not compiled for training.", "Compile the model with --train.")
        opener = StepOpener(Path(path).absolute(), manifest, hosts, device_index)
        variants = matching(manifest, target, None)
        sizes = {variant.name: opener.stored(variant).training.batch for variant in variants}
        if batch is not None and batch not in sizes.values():
            held = ", ".join(map(str, sorted(set(sizes.values()))))
            raise InputError(f"{path} has no variant for batches of {batch}; it has {held}.")
        largest = {(item.target, item.device): item for item in sorted(variants, key=lambda item: sizes[item.name])}
        wanted = [item for item in variants if (sizes[item.name] == batch if batch else item in largest.values())]
        (opened,) = open_best(opener, wanted, any_target=target is None)
        variant = opened.variant
        evaluator = _EvaluationOpener(opener.folder, manifest, hosts, device_index)
        return Trainer(
            opener.stored(variant).training,
            opened,
            cast(Stateful, opened.runner),
            opener.weights(variant),
            partial(evaluator.open_evaluation, variant),
        )


@dataclass(frozen=True)
class StepOpener(Opener):
    def stored(self, variant: Variant) -> StoredTraining:
        return cast(StoredTraining, self.manifest.export_of(variant).training)

    def weights(self, variant: Variant) -> dict[str, Array]:
        return read_weights(self._verified(self.stored(variant).weights))

    def start(self, host: Host, plan: Plan) -> Stateful:
        return host.open_resident(self.folder, self.manifest, plan)

    def verdict(self, runner: Running, variant: Variant) -> Verdict:
        stepper = Stepper(self.stored(variant).training, cast(Stateful, runner))
        samples = self._samples(self.manifest.export_of(variant).samples)
        return check_training(stepper, self.weights(variant), samples, variant.tolerance)

    def _samples(self, name: str) -> Sequence[Sample]:
        return read_samples(self._verified(name))

    def _verified(self, name: str) -> Path:
        verify_files(self.folder, self.manifest, [name])
        return self.folder / name


@dataclass(frozen=True)
class _EvaluationOpener(StepOpener):
    def open_evaluation(self, variant: Variant) -> Stateful:
        """With default settings, so it is checked on this device before it is used."""
        with file_errors():
            return cast(Stateful, self.open(replace(variant, tuned_on=None, untuned=variant.evaluation)).runner)

    def verdict(self, runner: Running, variant: Variant) -> Verdict:
        stored = self.stored(variant)
        samples = self._samples(stored.evaluation_samples)
        weights = self.weights(variant)
        return check_evaluation(stored.training, cast(Stateful, runner), weights, samples, variant.tolerance)
