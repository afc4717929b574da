"""`accelc run`, `accelc inspect`, `accelc verify` and `accelc pack`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import accelc
from accelc.cli.options import (
    PRECISION_NAMES,
    SAMPLE_FORMS,
    TARGET_NAMES,
    ArtifactPath,
    ImageFlags,
    OnePrecision,
    OneTarget,
    Strict,
    Threads,
)
from accelc.cli.output import OutputFlags
from accelc.runtime.errors import CheckError, InputError, UnavailableError


def run(
    folder: ArtifactPath,
    *,
    inputs: Annotated[Path, Option(metavar="PATH", help=f"Any number of samples: {SAMPLE_FORMS}.")],
    out: Annotated[Path | None, Option("--out", "-o", metavar="FILE", help="An .npz file for the outputs.")] = None,
    target: OneTarget = None,
    precision: OnePrecision = None,
    threads: Threads = None,
    strict: Strict = False,
    images: ImageFlags,
    output: OutputFlags,
) -> None:
    """Run an artifact on inputs from a file.

    Examples:
        accelc run artifacts/resnet --inputs photo.jpg
        accelc run artifacts/distilbert --inputs reviews.txt
        accelc run artifacts/mlp --inputs rows.npz -o outputs.npz -t cpu
    """
    from accelc.artifact.archives import artifact_folder, manifest_of
    from accelc.artifact.inputs import read_for_run
    from accelc.data.scaling import Scaling
    from accelc.runtime.files import write_arrays, write_output
    from accelc.runtime.inputs.predictions import describe_outputs, outputs_report
    from accelc.runtime.session import run_all

    with output.working():
        if out is not None and out.exists() and inputs.exists() and out.samefile(inputs):
            raise InputError(f"The outputs would overwrite the inputs in {inputs}.", "Choose another file with -o.")
        manifest = manifest_of(folder)
        with artifact_folder(folder) as unpacked:
            samples = read_for_run(inputs, unpacked, manifest, Scaling.of(**vars(images)))
        with accelc.load(folder, target, precision, threads=threads, strict=strict) as session:
            outputs = run_all(session, samples.arrays)
        if out is not None:
            with write_output(out) as partial:
                write_arrays(partial, outputs)
    description = describe_outputs(session, outputs, manifest.model, samples, out)
    output.result(description, outputs_report(description, outputs, samples))


def inspect(
    folder: ArtifactPath,
    *,
    profile: Annotated[bool, Option("--profile", help="Time each layer here, against the device's peak.")] = False,
    output: OutputFlags,
) -> None:
    """Show what an artifact holds, and how each variant did.

    Examples:
        accelc inspect artifacts/resnet
        accelc inspect artifacts/resnet --profile
    """
    from accelc.artifact.archives import manifest_of
    from accelc.reports.variants import artifact_report
    from accelc.runtime.records import to_json

    with output.working():
        manifest = manifest_of(folder)
        document, text = to_json(manifest), [artifact_report(folder, manifest)]
        if profile:
            from accelc.bench.profile import profile_artifact
            from accelc.reports.profile import profile_report

            profiles = profile_artifact(folder)
            document["profiles"] = to_json(profiles)
            text += map(profile_report, profiles)
    output.result(document, *text)


def verify(
    folder: ArtifactPath,
    *,
    require_device: Annotated[bool, Option("--require-device", help="Fail unless each variant runs as tuned.")] = False,
    output: OutputFlags,
) -> None:
    """Check that an artifact is whole, and computes correctly here.

    It checks the files' checksums, then replays the artifact's samples on each variant that runs on this machine.

    Examples:
        accelc verify artifacts/resnet
        accelc verify resnet.zip --require-device
    """
    from accelc.artifact.verify import verify
    from accelc.reports.packs import verification_report

    with output.working():
        verification = verify(folder)
    output.result(asdict(verification), verification_report(verification))
    replays = verification.variants
    if any(replay.status in ("wrong", "failed") for replay in replays):
        raise Exit(CheckError.exit_status)
    if require_device and any(replay.status == "unavailable" or replay.untuned_because for replay in replays):
        raise Exit(UnavailableError.exit_status)


def pack(
    folder: ArtifactPath,
    *,
    out: Annotated[Path, Option("--out", "-o", metavar="PATH", help="A .zip or .onnx file, or a folder.")] = Path(
        "dist"
    ),
    kind: Annotated[
        str, Option("--format", metavar="zip|wheel|onnx|c", help="A wheel is for pip; onnx and c need no Python.")
    ] = "zip",
    targets: Annotated[
        list[str] | None, Option("--target", "-t", metavar="NAME", help=f"Keep only this: {TARGET_NAMES}. Repeatable.")
    ] = None,
    precision: Annotated[str | None, Option(metavar="NAME", help=f"Keep only this: {PRECISION_NAMES}.")] = None,
    no_samples: Annotated[bool, Option("--no-samples", help="Put made-up samples in the place of yours.")] = False,
    include: Annotated[list[Path] | None, Option(metavar="FILE", help="Add a file of your own. Repeatable.")] = None,
    name: Annotated[
        str | None, Option(metavar="TEXT", help="Of a wheel or a C library.", show_default="the model")
    ] = None,
    version: Annotated[
        str | None, Option(metavar="TEXT", help="The wheel's version.", show_default="1.0, with a hash")
    ] = None,
    output: OutputFlags,
) -> None:
    """Make a zip, a wheel, an ONNX file or a C library that runs without accelc.

    Examples:
        accelc pack artifacts/resnet
        accelc pack artifacts/resnet --format wheel --name classifier -t cpu
        accelc pack artifacts/resnet --format c --precision int8 --no-samples -o resnet-c
    """
    from accelc.artifact.pack import PackOptions, pack
    from accelc.reports.packs import describe_pack, pack_report

    with output.working():
        options = PackOptions(
            kind.lower(), targets or (), precision and precision.lower(), name, version, not no_samples, include or ()
        )
        packed = pack(folder, out, options)
    document = describe_pack(packed) if output.as_json else None  # it hashes the whole file
    output.result(document, pack_report(packed))
