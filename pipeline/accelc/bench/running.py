"""Runs the races of a bench."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from accelc import progress
from accelc.bench.competitors import Competitor, competitors
from accelc.bench.results import Row
from accelc.bench.subjects import Subject, from_artifact, from_model
from accelc.measure import outcomes
from accelc.measure.arena import Arena, Entrant
from accelc.measure.timing import Race, Timer
from accelc.runtime.devices import cpu_name
from accelc.runtime.errors import AccelcError
from accelc.runtime.manifest import MANIFEST, Outcome, read_manifest
from accelc.selection import look_for
from accelc.sources.base import SourceOptions
from accelc.tuning.builds import Builder
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.trials import Trials

_ROUNDS = 9
_FRAMEWORK = "framework"


def bench(
    name: str, targets: Sequence[str], source_options: SourceOptions, options: TuningOptions
) -> Iterator[list[Row]]:
    """Yields the rows of each race, one race for each set of shapes."""
    with ExitStack() as stack:
        if (Path(name) / MANIFEST).exists():
            manifest = read_manifest(Path(name))
            surveys = look_for(targets or [variant.target for variant in manifest.variants], options)
            subjects = from_artifact(Path(name), manifest, source_options, stack)
        else:
            surveys = look_for(targets, options)
            subjects = from_model(name, source_options, stack)
        logs = Logs(options.logs, options.fresh)
        for subject in subjects:
            with (
                tempfile.TemporaryDirectory(prefix="accelc-") as workspace,
                Arena(subject.export.samples, subject.tolerance, options.trial_timeout) as arena,
            ):
                trials = Trials(Builder(subject.export.graph, Path(workspace), logs, options), arena)
                field = [entry for survey in surveys for entry in competitors(subject, survey, trials, logs, options)]
                rows = _race(subject, field, arena)
            yield rows


def _race(subject: Subject, field: list[Competitor], arena: Arena) -> list[Row]:
    entrants: dict[Competitor, Entrant] = {}
    timers: dict[Competitor | str, Timer] = {}
    race = Race(timers)
    for competitor in field:
        progress.step(f"{subject.model.name}: checking {competitor.engine} ({competitor.label}) on {competitor.target}")
        try:
            entrants[competitor] = competitor.start()
            timers[competitor] = entrants[competitor].time
        except AccelcError as error:
            race.disqualify(competitor, error)
    if isinstance(subject.framework, AccelcError):
        race.disqualify(_FRAMEWORK, subject.framework)
    else:
        timers[_FRAMEWORK] = subject.framework
    progress.step(f"{subject.model.name}: timing {_ROUNDS} alternating rounds")
    race.run(_ROUNDS)
    for competitor, entrant in entrants.items():
        try:
            if competitor in race.rounds:
                arena.check_again(entrant)
        except AccelcError as error:
            race.disqualify(competitor, error)

    def outcome(competitor: Competitor) -> Outcome:
        if competitor in race.failures:
            return outcomes.stopped(competitor.engine, competitor.provider, competitor.label, race.failures[competitor])
        default = race.rounds.get(competitor.default) if competitor.default else None
        rounds, framework = race.rounds[competitor], race.rounds.get(_FRAMEWORK)
        return outcomes.finished(entrants[competitor], competitor.label, rounds, framework, default)

    def row(target: str, device: str | None, precision: str, outcome: Outcome) -> Row:
        model, shapes = subject.model, subject.export.signature.shapes
        return Row(
            model.name, target, device, precision, "infer", subject.batch, shapes,
            model.random_weights, model.generated_inputs, outcome,
        )  # fmt: skip

    source = outcomes.of_framework(subject.model.framework, race.failures.get(_FRAMEWORK) or race.rounds[_FRAMEWORK])
    rows = [row(entry.target, entry.device, entry.precision, outcome(entry)) for entry in field]
    return [row("cpu", cpu_name(), "fp32", source), *rows]
