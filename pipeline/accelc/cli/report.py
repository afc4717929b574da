"""`accelc report` and `accelc compare`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from accelc.cli import options
from accelc.cli.output import console, print_json, reporting
from accelc.runtime.errors import CheckError, InputError

# Each is a function in the module of the same name.
_WRITERS = {".html": "page", ".htm": "page", ".md": "markdown", ".csv": "spreadsheet"}


def report(
    files: Annotated[list[Path], Argument(metavar="RESULTS.json...", help="Result files, from any machines.")],
    out: Annotated[Path, Option("--out", "-o", help="An .html, .md or .csv file.")] = Path("report.html"),
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Merge result files into a page with charts, a forum post or a spreadsheet."""
    from accelc.bench.results import read_results
    from accelc.reports.report import Report
    from accelc.runtime.files import atomic_write

    with reporting(verbose, as_json, resumable=False):
        if (writer := _WRITERS.get(out.suffix.lower())) is None:
            raise InputError(f"The name {out} does not say which format to write.", "End it in .html, .md or .csv.")
        merged = Report([(path, read_results(path)) for path in _expanded(files)])
        if out.exists() and any(map(out.samefile, _expanded(files))):
            raise InputError(f"The report would overwrite the results in {out}.", "Choose another file with -o.")
        text: str = getattr(import_module(f"accelc.reports.{writer}"), writer)(merged)
        with atomic_write(out) as partial:
            partial.write_bytes(text.encode())
    if as_json:
        print_json({"report": str(out), "runs": [run.name for run in merged.runs], "rows": len(merged.entries)})
    else:
        console().print(f"Wrote {out}, with {len(merged.entries)} rows.")


def compare(
    old: Annotated[Path, Argument(metavar="OLD.json")],
    new: Annotated[Path, Argument(metavar="NEW.json")],
    threshold: Annotated[float, Option(help="The least change in time that counts, in percent.")] = 10,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """List what changed between two result files, and exit 1 on a regression."""
    from accelc.bench import comparison as comparing
    from accelc.bench.results import read_results
    from accelc.reports.bench import comparison_report

    with reporting(verbose, as_json, resumable=False):
        if not 0 <= threshold < float("inf"):
            raise InputError(f"--threshold cannot be {threshold}.", "Give a percentage, such as 10.")
        comparison = comparing.compare(read_results(old), read_results(new), threshold / 100)
        if not comparison.pairs:
            hint = "Bench the same models, batch sizes and targets in both."
            raise InputError(f"{old} and {new} have no row in common.", hint)
    if as_json:
        print_json(comparing.comparison_document(comparison))
    else:
        console().print(comparison_report(comparison))
    if any(move.is_regression for move in comparison.moves):
        raise Exit(CheckError.exit_status)


def _expanded(paths: list[Path]) -> list[Path]:
    """A folder stands for the result files in it."""
    return [file for path in paths for file in (sorted(path.glob("*.json")) if path.is_dir() else []) or [path]]
