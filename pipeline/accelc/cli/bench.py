"""`accelc bench`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from accelc.cli import options
from accelc.cli.output import print_beside_progress, print_json, reporting
from accelc.runtime.errors import CheckError, InputError

_DEFAULT_MODELS = ("resnet18", "mlp")


def bench(
    models: Annotated[
        list[str] | None, Argument(metavar="[MODEL|ARTIFACT]...", show_default=" ".join(_DEFAULT_MODELS))
    ] = None,
    targets: options.Targets = None,
    out: Annotated[Path | None, Option("--out", "-o", help="A JSON file for the results.")] = None,
    mode: Annotated[str, Option(help="Only infer so far.")] = "infer",
    engine: options.Engine = None,
    provider: options.Provider = None,
    trial_timeout: options.TrialTimeout = "10m",
    logs: options.Logs = Path("tuning_logs"),
    fresh: options.Fresh = False,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    trust: options.Trust = False,
    shapes: options.Shapes = None,
    batch: options.Batch = None,
    inputs: options.Inputs = None,
    tolerance: options.Tolerance = None,
    fleet: options.Fleet = None,
    credentials: options.Credentials = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Time models or artifacts on each target, beside their framework."""
    with reporting(verbose, as_json), ExitStack() as stack:
        from accelc.bench.results import Row, results_document
        from accelc.bench.running import bench as run_bench
        from accelc.files import atomic_write
        from accelc.reports.terminal import bench_report
        from accelc.sites import open_site
        from accelc.sources.base import SourceOptions
        from accelc.sources.shapes import parse_batch
        from accelc.tuning.options import tuning_options

        if mode.lower() != "infer":
            raise InputError(f"The mode {mode!r} is not supported.", "This release times inference only.")
        if out is not None and out.is_dir():
            raise InputError(f"{out} is a folder.", "Name a file for the results, such as results.json.")
        tuning = tuning_options(engine, provider, 0, trial_timeout, logs, fresh, tolerance)
        source = SourceOptions(
            weights, random_weights, trust, tuple(shapes or ()), parse_batch(batch) if batch else (),
            inputs=inputs, tolerance=tuning.tolerance,
        )  # fmt: skip
        site = stack.enter_context(open_site(fleet, credentials))
        rows: list[Row] = []
        for model in models or _DEFAULT_MODELS:
            for race in run_bench(model, targets or (), source, tuning, site):
                rows += race
                if not as_json:
                    print_beside_progress(bench_report(race))
                if out is not None:
                    with atomic_write(out) as partial:
                        partial.write_text(json.dumps(results_document(rows), indent=2) + "\n", encoding="utf-8")
    if as_json:
        print_json(results_document(rows))
    if any(row.outcome.status == "wrong" for row in rows):
        raise Exit(CheckError.exit_status)
