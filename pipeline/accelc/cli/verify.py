"""`accelc verify`."""

from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from accelc.cli import options
from accelc.cli.output import console, print_json, reporting
from accelc.runtime.errors import CheckError, UnavailableError


def verify(
    artifact: options.ArtifactFolder,
    require_device: Annotated[bool, Option("--require-device", help="Fail unless each variant runs as tuned.")] = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Check an artifact's checksums, then replay its samples on each variant that runs here."""
    from accelc.artifact import verify as verifying
    from accelc.reports.packs import verification_report

    with reporting(verbose, as_json, resumable=False):
        verification = verifying.verify(artifact)
    if as_json:
        print_json(asdict(verification))
    else:
        console().print(verification_report(verification))
    statuses = {replay.status for replay in verification.variants}
    if statuses & {"wrong", "failed"}:
        raise Exit(CheckError.exit_status)
    if require_device and (
        "unavailable" in statuses or any(replay.untuned_because for replay in verification.variants)
    ):
        raise Exit(UnavailableError.exit_status)
