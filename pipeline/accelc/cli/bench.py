"""`accelc bench`, `accelc report` and `accelc compare`."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from accelc.cli.command import Flags, keywords
from accelc.cli.options import (
    PRECISION_NAMES,
    CalibrationPath,
    FleetFlags,
    ImageFlags,
    ModelFlags,
    RecipeFlags,
    TrialFlags,
)
from accelc.cli.output import OutputFlags, console, say
from accelc.runtime.errors import CheckError, InputError


@dataclass(frozen=True)
class BenchFlags(Flags):
    title = "What to time"

    suite: Annotated[
        str | None, Option(metavar="quick|classic", help="A ready-made set. classic has workloads that users quote.")
    ] = None
    mode: Annotated[
        list[str] | None,
        Option(metavar="infer,train,generate", help="Inference, a training step, generation or several."),
    ] = None
    precision: Annotated[
        list[str] | None, Option(metavar="NAME,...", help=f"{PRECISION_NAMES} or auto. fp32 is always timed too.")
    ] = None
    calibration: CalibrationPath = None


def bench(
    models: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL|ARTIFACT]...", help="What `compile` takes or makes.", show_default="the quick suite"),
    ] = None,
    *,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Results to start or resume.", show_default="in bench_results/"),
    ] = None,
    again: Annotated[bool, Option("--again", help="Measure what the result file already has.")] = False,
    what: BenchFlags,
    trial: TrialFlags,
    model: ModelFlags,
    images: ImageFlags,
    recipe: RecipeFlags,
    fleet: FleetFlags,
    output: OutputFlags,
) -> None:
    """Time models or artifacts on each target, beside their framework.

    Examples:
        accelc bench
        accelc bench resnet mobilenet --batch 1,8,32 -o results.json
        accelc bench artifacts/resnet -t cpu
        accelc bench mlp --mode train --optimizer sgd
        accelc bench hf:distilbert/distilgpt2 --mode generate --precision w8
    """
    with output.working(resumable=True), ExitStack() as stack:
        from accelc.api.compile import open_site
        from accelc.bench.bench import Bench
        from accelc.bench.cases import Matrix, choices
        from accelc.bench.result_file import default_path, result_file
        from accelc.bench.results import MODES, Results, results_document
        from accelc.bench.suites import suite_for
        from accelc.data.scaling import Scaling
        from accelc.precision.accuracy import PRECISIONS
        from accelc.reports.bench import case_report, closing_report
        from accelc.sources.options import SourceOptions, parse_batch
        from accelc.support.files import short_hash
        from accelc.support.machine import this_machine
        from accelc.training.options import TrainingOptions
        from accelc.tuning.options import tuning_options

        tuning = tuning_options(
            trial.engine, trial.provider, 0, trial.trial_timeout, trial.logs, trial.fresh, trial.tolerance
        )
        source = SourceOptions(
            model.weights, model.random_weights, model.trust, tuple(model.shape or ()),
            parse_batch(model.batch) if model.batch else (), inputs=model.inputs, tolerance=tuning.tolerance,
            timeout=max(tuning.trial_timeout, SourceOptions.timeout), scaling=Scaling.of(**vars(images)),
            tokenizer=model.tokenizer,
        )  # fmt: skip
        training = TrainingOptions(**keywords(recipe))
        precisions = choices("--precision", what.precision or (), (*PRECISIONS, "auto"))
        modes = choices("--mode", what.mode or (), MODES)
        matrix = Matrix(modes, precisions, source, training, what.calibration, trial.tolerance)
        suite = suite_for(what.suite, models or (), matrix)
        cases = matrix.cases(models or ())
        request = short_hash(repr((models, what.suite, trial.target, matrix, tuning)))[:6]
        file = stack.enter_context(result_file(out or default_path(request), suite.quotations, again))
        run = Bench(trial.target or (), tuning, stack.enter_context(open_site(fleet.fleet, fleet.credentials)))
        rows = []
        for case in cases or suite.cases(matrix, run.room()):
            rows += (timed := run.run(case, file))
            if not output.as_json:
                say(case_report(timed, console().width))
    results = Results(this_machine(), tuple(rows), suite.quotations)
    output.result(results_document(results), closing_report(results, file.path))
    if any(row.status == "wrong" for row in rows):
        raise Exit(CheckError.exit_status)


def report(
    paths: Annotated[
        list[Path], Argument(metavar="RESULTS.json...", help="Result files from any machines, or folders of them.")
    ],
    *,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help=".html, .md or .csv.")] = Path("report.html"),
    output: OutputFlags,
) -> None:
    """Turn result files into a web page, a forum post or a spreadsheet.

    Examples:
        accelc report bench_results/
        accelc report desktop.json laptop.json -o post.md
    """
    from accelc.bench.results import read_results
    from accelc.reports.documents import WRITERS
    from accelc.reports.report import Report
    from accelc.runtime.files import write_output

    with output.working():
        if (write := WRITERS.get(out.suffix.lower())) is None:
            raise InputError(f"The name {out} does not say which format to write.", "End it in .html, .md or .csv.")
        files = [file for path in paths for file in (sorted(path.glob("*.json")) if path.is_dir() else []) or [path]]
        merged = Report([(file, read_results(file)) for file in files])
        if out.exists() and any(map(out.samefile, files)):
            raise InputError(f"The report would overwrite the results in {out}.", "Choose another file with -o.")
        with write_output(out) as partial:
            partial.write_bytes(write(merged).encode())
    document = {"report": str(out), "runs": [run.name for run in merged.runs], "rows": len(merged.rows)}
    output.result(document, f"Wrote {out}, with {len(merged.rows)} rows.")


def compare(
    old: Annotated[Path, Argument(metavar="OLD.json", help="Results of `accelc bench`, from before a change.")],
    new: Annotated[Path, Argument(metavar="NEW.json", help="The same, from after it.")],
    *,
    threshold: Annotated[float, Option(metavar="PERCENT", help="The least change in time that counts.")] = 10,
    output: OutputFlags,
) -> None:
    """List what changed between two result files; exit 1 on a regression.

    Examples:
        accelc compare before.json after.json --threshold 5
    """
    from accelc.bench.differences import differences_between, differences_document
    from accelc.bench.results import read_results
    from accelc.reports.bench import differences_report

    with output.working():
        if not 0 <= threshold < float("inf"):
            raise InputError(f"--threshold cannot be {threshold}.", "Give a percentage, such as 10.")
        differences = differences_between(read_results(old), read_results(new), threshold / 100)
        if not differences.pairs:
            hint = "Bench the same models, batch sizes and targets in both."
            raise InputError(f"{old} and {new} have no row in common.", hint)
    output.result(differences_document(differences), differences_report(differences))
    if differences.regressions:
        raise Exit(CheckError.exit_status)
