"""`accelc run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import accelc
from accelc.cli import options
from accelc.cli.output import console, print_json, reporting


def run(
    folder: options.ArtifactFolder,
    inputs: Annotated[Path, Option(help="Samples along the first axis: .npz, .npy, images or ONNX test data.")],
    out: Annotated[Path | None, Option("--out", "-o", help="An .npz file for the outputs.")] = None,
    target: Annotated[str | None, Option("--target", "-t", help="Exactly this target.")] = None,
    precision: Annotated[str | None, Option(help="Exactly this precision.")] = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Run an artifact on inputs from a file."""
    from accelc.artifact.archives import manifest_of
    from accelc.data.samples import image_files, read_inputs
    from accelc.reports.predictions import describe_outputs, outputs_report
    from accelc.runtime.files import atomic_write, write_arrays
    from accelc.runtime.session import run_all

    with reporting(verbose, as_json, resumable=False):
        if out is not None and out.exists() and inputs.exists() and out.samefile(inputs):
            raise accelc.InputError(
                f"The outputs would overwrite the inputs in {inputs}.", "Choose another file with -o."
            )
        manifest = manifest_of(folder)
        feeds = read_inputs(inputs, manifest.inputs, manifest.model.preprocessing)
        for spec in manifest.inputs:
            if not spec.shape and feeds[spec.name].size == 1:  # read as a list of one sample
                feeds[spec.name] = feeds[spec.name].reshape(())
        with accelc.load(folder, target, precision) as session:
            outputs = run_all(session, feeds)
        if out is not None:
            with atomic_write(out) as partial:
                write_arrays(partial, outputs)
    model = manifest.model
    description = describe_outputs(session, outputs, model.classes, image_files(inputs), out, model.multi_label)
    if as_json:
        print_json(description)
    else:
        console().print(outputs_report(description))
