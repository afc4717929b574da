"""`accelc compile`, `accelc tune` and `accelc models`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import accelc
from accelc.cli.command import keywords
from accelc.cli.options import (
    ArtifactPath,
    ExportFlags,
    FleetFlags,
    GenerationFlags,
    ImageFlags,
    MetricName,
    PrecisionFlags,
    RecipeFlags,
    SearchFlags,
    Yes,
)
from accelc.cli.output import OutputFlags
from accelc.cli.setup import offer_environments

_MODEL = (
    "A name from `accelc models`, file.py:name, hf:ORG/NAME, sentence-transformers:ORG/NAME, timm:NAME, "
    "torchvision:NAME, a SavedModel, or a model file such as .onnx, .pt2, .keras, .pb or .tflite."
)


def compile(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL)],
    *,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="DIR", help="The artifact's folder.", show_default="artifacts/MODEL")
    ] = None,
    yes: Yes = False,
    search: SearchFlags,
    export: ExportFlags,
    images: ImageFlags,
    precision: PrecisionFlags,
    train: Annotated[
        bool, Option("--train", help="Compile a training step, for `accelc train`.", rich_help_panel=RecipeFlags.title)
    ] = False,
    recipe: RecipeFlags,
    generation: GenerationFlags,
    fleet: FleetFlags,
    output: OutputFlags,
) -> None:
    """Export, tune and check a model, and write an artifact.

    Without --target, it compiles for every target that has real hardware on this machine.

    Examples:
        accelc compile resnet
        accelc compile net.py:Net --weights net.pt --shape 1x3x224x224
        accelc compile model.onnx -t cpu -t dml --batch 1,8 --budget 5m
        accelc compile resnet --precision int8 --calibration photos/
        accelc compile resnet -t rocm --arch gfx1100 --arch gfx1201
        accelc compile mlp --train --optimizer sgd --batch 256
        accelc compile hf:HuggingFaceTB/SmolLM2-135M-Instruct --generate --precision w8
    """
    with output.working(resumable=True):
        if _may_need_environments(search, fleet):
            offer_environments(search.target, yes)
        artifact = accelc.compile(
            model, out=out, train=train, **keywords(search, export, images, precision, recipe, generation, fleet)
        )
    _print(artifact, output)


def tune(
    folder: ArtifactPath,
    *,
    yes: Yes = False,
    metric: MetricName = None,
    search: SearchFlags,
    fleet: FleetFlags,
    output: OutputFlags,
) -> None:
    """Tune an artifact on this machine, without its source model.

    Without --target, it tunes each of the artifact's targets whose device is here.

    Examples:
        accelc tune artifacts/resnet
        accelc tune resnet.zip -t dml --budget 10m
    """
    from accelc.artifact.archives import manifest_of

    with output.working(resumable=True):
        if _may_need_environments(search, fleet):
            offer_environments(search.target or [variant.target for variant in manifest_of(folder).variants], yes)
        artifact = accelc.tune(folder, metric=metric, **keywords(search, fleet))
    _print(artifact, output)


def models(output: OutputFlags) -> None:
    """List the built-in models.

    Examples:
        accelc models
    """
    from accelc.reports.text import TextTable
    from accelc.sources.builtins import BUILTINS

    rows = [
        [" = ".join([item.name, *item.aliases]), item.framework, item.weights, item.extra or "", item.description]
        for item in BUILTINS
    ]
    table = TextTable(["Name", "Framework", "Weights", "Extra", "Description"], rows)
    output.result({"models": [asdict(model) for model in BUILTINS]}, table)


def _may_need_environments(search: SearchFlags, fleet: FleetFlags) -> bool:
    return fleet.fleet is None and (search.engine or "ort").lower() == "ort"


def _print(artifact: "accelc.Artifact", output: OutputFlags) -> None:
    from accelc.reports.variants import compile_report
    from accelc.runtime.records import to_json

    output.result(to_json(artifact.manifest), compile_report(artifact.path, artifact.manifest, artifact.new_variants))
