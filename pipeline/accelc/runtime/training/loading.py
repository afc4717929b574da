"""Opens the best variant of a training artifact that works on this machine."""

import os
from dataclasses import replace
from pathlib import Path

from ..errors import InputError, advice, file_errors
from ..functions import Stateful
from ..loading import Hosts, Opener, in_this_process, matching, open_best
from ..manifest import read_manifest
from .recipe import EVALUATION
from .trainer import Trainer


def load_trainer(
    path: str | os.PathLike[str],
    target: str | None = None,
    batch: int | None = None,
    precision: str | None = None,
    *,
    device_index: int | None = None,
    hosts: Hosts = in_this_process,
) -> Trainer:
    """Where the artifact has several batch sizes, `batch` picks one, by default the largest that the target has."""
    with file_errors():
        manifest = read_manifest(Path(path))
        if not manifest.trains:
            raise InputError(
                f"{path} was not compiled for training.", advice("Compile the model with --train.", "Use load.")
            )
        opener = Opener(Path(path).absolute(), manifest, hosts, device_index)
        variants = matching(manifest, target, precision and precision.lower())
        steps = {item.name: step.training for item in variants if (step := manifest.export_of(item).training)}
        sizes = {name: training.batch for name, training in steps.items()}
        if batch is not None and batch not in sizes.values():
            held = ", ".join(map(str, sorted(set(sizes.values()))))
            raise InputError(f"{path} has no variant for batches of {batch}; it has {held}.")
        by_size = sorted(variants, key=lambda item: sizes[item.name])
        largest = {(item.target, item.device): sizes[item.name] for item in by_size}
        wanted = [item for item in variants if sizes[item.name] == (batch or largest[item.target, item.device])]
        (opened,) = open_best(opener, wanted, any_target=target is None)

        def open_evaluation() -> Stateful:
            with file_errors():
                return replace(opener, function=EVALUATION).open(opened.variant).function

        return Trainer(steps[opened.variant.name], opened, opener.start(opened.variant), open_evaluation)
