"""`accelc pack`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from accelc.cli import options
from accelc.cli.output import console, print_json, reporting


def pack(
    artifact: options.ArtifactFolder,
    out: Annotated[Path, Option("--out", "-o", help="A .zip file, or a folder for either format.")] = Path("dist"),
    kind: Annotated[str, Option("--format", metavar="zip|wheel", help="A wheel is for pip to install.")] = "zip",
    targets: Annotated[
        list[str] | None, Option("--target", "-t", help="Keep only this target. Repeat for several.")
    ] = None,
    name: Annotated[str | None, Option(help="The wheel's package.", show_default="the model's name")] = None,
    version: Annotated[str | None, Option(help="The wheel's version.", show_default="1.0, with a hash")] = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Make a zip or a wheel of an artifact, which runs without accelc."""
    from accelc.artifact import pack as packing
    from accelc.reports.packs import describe_pack, pack_report

    with reporting(verbose, as_json, resumable=False):
        packed = packing.pack(artifact, out, kind.lower(), targets or (), name, version)
    if as_json:
        print_json(describe_pack(packed))
    else:
        console().print(pack_report(packed), soft_wrap=True)
