"""`accelc bench`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from accelc.cli import options
from accelc.cli.output import console, print_beside_progress, print_json, reporting
from accelc.runtime.errors import CheckError


def bench(
    models: Annotated[list[str] | None, Argument(metavar="[MODEL|ARTIFACT]...", show_default="the quick suite")] = None,
    targets: options.Targets = None,
    out: Annotated[
        Path | None,
        Option("--out", "-o", help="The result file, to start or resume.", show_default="in bench_results/"),
    ] = None,
    mode: Annotated[list[str] | None, Option(metavar="infer,train", help="What to time.")] = None,
    batch: options.Batch = None,
    precision: Annotated[list[str] | None, Option(metavar="fp16,int8", help="What competes beside fp32.")] = None,
    suite: Annotated[str | None, Option(help="quick, or classic: the workloads that users quote.")] = None,
    again: Annotated[bool, Option("--again", help="Measure what the result file already has.")] = False,
    engine: options.Engine = None,
    provider: options.Provider = None,
    trial_timeout: options.TrialTimeout = "10m",
    logs: options.Logs = Path("tuning_logs"),
    fresh: options.Fresh = False,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    trust: options.Trust = False,
    shapes: options.Shapes = None,
    inputs: options.Inputs = None,
    calibration: options.Calibration = None,
    tolerance: options.Tolerance = None,
    loss: options.Loss = None,
    optimizer: options.Optimizer = None,
    lr: options.Lr = None,
    momentum: options.Momentum = None,
    weight_decay: options.WeightDecay = None,
    freeze: options.Freeze = None,
    clip: options.Clip = None,
    fleet: options.Fleet = None,
    credentials: options.Credentials = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Time models or artifacts on each target, beside their framework."""
    with reporting(verbose, as_json), ExitStack() as stack:
        from accelc.bench.bench import Bench
        from accelc.bench.cases import Matrix, choices
        from accelc.bench.result_file import default_path, result_file
        from accelc.bench.results import MODES, Results, results_document
        from accelc.bench.suites import suite_for
        from accelc.precision.reduction import PRECISIONS
        from accelc.reports.bench import closing_report, race_report
        from accelc.sources.options import SourceOptions, parse_batch
        from accelc.support.files import short_hash
        from accelc.support.machine import this_machine
        from accelc.training.options import TrainingOptions
        from accelc.tuning.options import tuning_options
        from accelc.tuning.sites import open_site

        tuning = tuning_options(engine, provider, 0, trial_timeout, logs, fresh, tolerance)
        source = SourceOptions(
            weights, random_weights, trust, tuple(shapes or ()), parse_batch(batch) if batch else (),
            inputs=inputs, tolerance=tuning.tolerance, timeout=max(tuning.trial_timeout, SourceOptions.timeout),
        )  # fmt: skip
        training = TrainingOptions(loss, optimizer, lr, momentum, weight_decay, tuple(freeze or ()), clip)
        precisions = choices("--precision", precision or (), (*PRECISIONS, "auto"))
        matrix = Matrix(choices("--mode", mode or (), MODES), precisions, source, training, calibration, tolerance)
        chosen = suite_for(suite, models or (), matrix)
        cases = matrix.cases(models or ())
        request = short_hash(repr((models, suite, targets, matrix, tuning)))[:6]
        file = stack.enter_context(result_file(out or default_path(request), chosen.quotations, again))
        run = Bench(targets or (), tuning, stack.enter_context(open_site(fleet, credentials)))
        rows = []
        for case in cases or chosen.cases(matrix, run.room()):
            rows += (race := run.run(case, file))
            if not as_json:
                print_beside_progress(race_report(race, console().width))
    results = Results(this_machine(), tuple(rows), chosen.quotations)
    if as_json:
        print_json(results_document(results))
    else:
        console().print(closing_report(results, file.path))
    if any(row.status == "wrong" for row in rows):
        raise Exit(CheckError.exit_status)
