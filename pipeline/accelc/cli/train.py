"""`accelc train`."""

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import accelc
from accelc.cli.command import Flags
from accelc.cli.options import ArtifactPath, ImageFlags, OnePrecision, OneTarget
from accelc.cli.output import OutputFlags, say

if TYPE_CHECKING:
    from accelc.training.epochs import Epoch


@dataclass(frozen=True)
class ScheduleFlags(Flags):
    title = "Schedule"

    epochs: Annotated[int, Option(metavar="N", min=1, help="How many in all, those before --resume included.")] = 1
    lr: Annotated[float | None, Option(metavar="X", help="Learning rate.", show_default="as compiled")] = None
    schedule: Annotated[
        str, Option(metavar="NAME", help="How it changes: constant, linear, cosine, step or one-cycle.")
    ] = "constant"
    warmup: Annotated[int, Option(metavar="N", min=0, help="Steps over which it first rises.")] = 0
    augment: Annotated[str | None, Option(metavar="KINDS", help="Vary images at random: flip, crop or flip,crop.")] = (
        None
    )
    batch: Annotated[
        int | None, Option(metavar="N", help="Which of the artifact's batch sizes.", show_default="the largest")
    ] = None
    shuffle: Annotated[bool, Option(help="Take the rows in a new order each epoch.")] = True
    seed: Annotated[int, Option(metavar="N", min=0, help="Settles that order, and --augment.")] = 0
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint beside the weights.")] = False
    checkpoint_every: Annotated[str, Option(metavar="TIME", help="Time between checkpoints within an epoch.")] = "60s"


def train(
    folder: ArtifactPath,
    *,
    data: Annotated[
        Path,
        Option(
            metavar="PATH", help="An .npz or .csv file, a folder of .npy files, or a folder of images for each class."
        ),
    ],
    out: Annotated[
        Path, Option("--out", "-o", metavar="FILE", help="The trained weights: .safetensors, .npz or .weights.h5.")
    ],
    validate: Annotated[Path | None, Option(metavar="PATH", help="Held-out data, evaluated after each epoch.")] = None,
    target: OneTarget = None,
    precision: OnePrecision = None,
    schedule: ScheduleFlags,
    images: ImageFlags,
    output: OutputFlags,
) -> None:
    """Train an artifact that was compiled with --train.

    Examples:
        accelc train artifacts/mlp-train --data rows.npz -o weights.safetensors
        accelc train artifacts/resnet-train --data photos/ -o weights.npz --epochs 5 --resume
    """
    from accelc.artifact.archives import artifact_folder, manifest_of
    from accelc.data.augment import Augmenter
    from accelc.data.datasets import open_data
    from accelc.data.scaling import Scaling
    from accelc.runtime.records import to_json
    from accelc.runtime.training.recipe import LABELS
    from accelc.runtime.training.step import has_rows
    from accelc.training.epochs import Fit, RunIdentity
    from accelc.training.schedules import Schedule
    from accelc.training.weights_files import weights_writer
    from accelc.tuning.options import parse_duration

    checkpoint = out.parent / f"{out.name}.checkpoint"
    with output.working(), ExitStack() as stack:
        every = parse_duration(schedule.checkpoint_every, "--checkpoint-every")
        scaling = Scaling.of(**vars(images))
        rates = Schedule(schedule.schedule.lower().replace("_", "-"), schedule.warmup)
        kinds = tuple(sorted({*(schedule.augment or "").lower().replace(",", " ").split()}))
        if (lr := schedule.lr) is not None and not 0 <= lr < math.inf:
            raise accelc.InputError(f"--lr cannot be {lr}.")
        if any(out.exists() and path.exists() and out.samefile(path) for path in filter(None, [data, validate])):
            raise accelc.InputError(f"The weights would overwrite the data in {out}.", "Choose another file with -o.")
        trainer = stack.enter_context(accelc.load_trainer(folder, target, schedule.batch, precision))
        training, model = trainer.training, manifest_of(folder).model
        if not has_rows(trainer.inputs, training.batch):
            raise accelc.InputError(
                f"Not every input of this model has a row for each sample: {'; '.join(map(str, trainer.inputs))}.",
                "Train it from Python, with `accelc.load_trainer`.",
            )
        write = weights_writer(out, training)
        own = [spec for spec in trainer.inputs if spec.name != LABELS]
        model = replace(model, preprocessing=scaling.applied_to(model.preprocessing, own))
        with artifact_folder(folder) as unpacked:
            rows = open_data(data, trainer.inputs, training, model, unpacked)
            held_out = open_data(validate, trainer.inputs, training, model, unpacked, rows) if validate else None
        course = RunIdentity(
            model.fingerprint,
            replace(training.recipe, lr=0.0),
            rows.fingerprint(),
            training.batch,
            schedule.seed if schedule.shuffle else None,
            rates,
            kinds,
            schedule.seed if kinds else 0,
        )
        augmenter = Augmenter.of(kinds, trainer.inputs, model.preprocessing) if kinds else None
        fit = Fit(trainer, rows, held_out, course, checkpoint, every, augmenter)
        (fit.resume if schedule.resume else fit.start)(lr)
        tell = partial(say, stderr=output.as_json)
        where = f"{trainer.engine} on {trainer.target} ({trainer.device}), in {trainer.precision}".removesuffix(
            ", in fp32"
        )
        tell(f"Training {model.name} with {where}: {rows.rows:,} rows, in batches of {training.batch}.")
        if schedule.resume:
            tell(f"Going on after step {trainer.steps:,}.")
        try:
            with _stopping_between_steps() as must_stop:
                for epoch in fit.run(schedule.epochs, must_stop):
                    tell(_describe(epoch, schedule.epochs))
                fit.finish(write)
        except (KeyboardInterrupt, OSError, accelc.AccelcError):
            say(f"The run is not finished. --resume goes on from {checkpoint}.", stderr=True)
            raise
    facts = {"target": trainer.target, "engine": trainer.engine, "device": trainer.device, "steps": trainer.steps}
    facts["precision"] = trainer.precision
    files = {"weights": str(out), "checkpoint": str(checkpoint)}
    document = {"format_version": 1, **facts, **files, "classes": rows.classes, "epochs": to_json(fit.record.epochs)}
    classes = [f"Classes, from 0: {', '.join(rows.classes)}"] if rows.classes else []
    output.result(document, *classes, f"Weights: {out}")


def _describe(epoch: "Epoch", epochs: int) -> str:
    parts = [f"loss {epoch.loss:.4g}"]
    for name, value in epoch.held_out.items():
        shown = "not finite" if value is None else f"{value:.2%}" if name == "accuracy" else f"{value:.4g}"
        parts.append(f"held-out {name} {shown}")
    return f"Epoch {epoch.number} of {epochs}: {', '.join(parts)} ({epoch.seconds:.1f} s)"


@contextmanager
def _stopping_between_steps() -> Iterator[Callable[[], bool]]:
    """Ctrl-C, or a scheduler's request to end, waits for the step under way. A second one ends the process at once."""
    asked = threading.Event()

    def ask(number: int, _frame: object) -> None:
        asked.set()
        signal.signal(number, signal.SIG_DFL)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, ask))
        yield asked.is_set
