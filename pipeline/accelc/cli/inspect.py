"""`accelc inspect` and `accelc models`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from accelc.cli import options
from accelc.cli.output import console, print_json, reporting


def inspect(
    folder: options.ArtifactFolder,
    profile: Annotated[bool, Option("--profile", help="Time each layer here, against the device's peak.")] = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Show what an artifact holds, and how each variant did."""
    from accelc.artifact.archives import manifest_of
    from accelc.reports.terminal import artifact_report
    from accelc.runtime.records import to_json

    with reporting(verbose, as_json):
        manifest = manifest_of(folder)
        if profile:
            from accelc.bench.profile import profile_artifact
            from accelc.reports.profile import profile_report

            profiles = profile_artifact(folder)
    if as_json:
        print_json(to_json(manifest) | ({"profiles": to_json(profiles)} if profile else {}))
    else:
        console().print(artifact_report(folder, manifest), *(map(profile_report, profiles) if profile else ()))


def models(as_json: options.Json = False, verbose: options.Verbose = False) -> None:
    """List the built-in models."""
    from accelc.reports.terminal import table
    from accelc.sources.builtins import BUILTINS

    if as_json:
        print_json({"models": [asdict(model) for model in BUILTINS]})
        return
    grid = table("Name", "Framework", "Weights", "Extra", "Description")
    for model in BUILTINS:
        names = " = ".join([model.name, *model.aliases])
        grid.add_row(names, model.framework, model.weights, model.extra, model.description)
    console().print(grid)
