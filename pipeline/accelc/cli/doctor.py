"""`accelc doctor`."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated

from typer import Exit, Option

from accelc.cli.output import OutputFlags
from accelc.runtime.errors import CheckError, InputError, UnavailableError
from accelc.support import progress


def doctor(
    *,
    full: Annotated[
        bool, Option("--full", help="Run the conformance suite and a short benchmark, in under 10 minutes.")
    ] = False,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Save --full's report: JSON for .json, else Markdown.")
    ] = None,
    target: Annotated[
        list[str] | None,
        Option("--target", "-t", metavar="NAME", help="For --full, such as dml:1. Repeatable.", show_default="all"),
    ] = None,
    output: OutputFlags,
) -> None:
    """Test each device, and say how to mend those that do not work.

    The report of --full is fit for a bug tracker: it holds no user name, host name or path.

    Examples:
        accelc doctor
        accelc doctor --verbose  # also why each absent target cannot run
        accelc doctor --full -o report.md
    """
    if full:
        _in_full(out, target or [], output)
        return
    with output.working():
        if out or target:
            raise InputError("--out and --target are for use with --full.")
        from accelc.reports.doctor import checkup_json, doctor_report
        from accelc.targets.doctor import examine

        progress.step("Computing on each device")
        checkup = examine()
    output.result(checkup_json(checkup), doctor_report(checkup, output.verbose))


def _in_full(out: Path | None, targets: list[str], output: OutputFlags) -> None:
    with output.working():
        from accelc.conformance.report import as_json, as_markdown, summary
        from accelc.conformance.suite import run_suite
        from accelc.runtime.files import write_output
        from accelc.runtime.records import to_json

        if out is not None:
            _require_writable(out)
        report = run_suite(targets)
        if out is not None:
            with write_output(out) as partial:
                partial.write_bytes((as_json if out.suffix.lower() == ".json" else as_markdown)(report).encode())
    text = f"{summary(report)}\nSaved in {out}." if out else as_markdown(report)
    if output.as_json:
        output.result(to_json(report))
    else:
        print(text)  # never wrapped, so that it can be pasted
    if report.count("failed"):
        raise Exit(CheckError.exit_status)
    tried = {route.target for route in report.routes}
    if targets and any(absence.target not in tried for absence in report.absent):
        raise Exit(UnavailableError.exit_status)


def _require_writable(path: Path) -> None:
    """Now, and not when the minutes have been spent."""
    if path.is_dir():
        raise InputError(f"{path} is a folder.", "Name a file for the report, such as report.md.")
    if path.is_file() or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
