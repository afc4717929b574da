"""Runs the races of a bench."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from accelc import progress
from accelc.bench.competitors import Competitor, competitors
from accelc.bench.results import Row
from accelc.bench.subjects import Subject, from_artifact, from_model
from accelc.measure import outcomes
from accelc.measure.arena import Arena, Entrant
from accelc.measure.machine import Machine, this_machine
from accelc.measure.timing import Race, Timer
from accelc.runtime.errors import AccelcError
from accelc.runtime.manifest import MANIFEST, Outcome, read_manifest
from accelc.selection import look_for
from accelc.sites import Site
from accelc.sources.base import SourceOptions
from accelc.tuning.builds import Builder
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.trials import Trials

_ROUNDS = 9
_FRAMEWORK = "framework"


def bench(
    name: str, targets: Sequence[str], source_options: SourceOptions, options: TuningOptions, site: Site
) -> Iterator[list[Row]]:
    """Yields the rows for each set of shapes, the source framework's first."""
    manifest = read_manifest(Path(name)) if (Path(name) / MANIFEST).exists() else None
    if manifest and not targets:
        targets = [variant.target for variant in manifest.variants]
    look_for(targets, options, site)  # refuses bad names before the model is loaded
    logs = Logs(options.logs, options.fresh)
    with ExitStack() as stack:
        workspace = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="accelc-")))
        if manifest:
            subjects = from_artifact(Path(name), manifest, source_options, stack)
        else:
            subjects = from_model(name, source_options, stack)
        for subject in subjects:
            builder = Builder(subject.export.graph, workspace, logs, options)
            races = site.on_each_machine(partial(_on_machine, subject, targets, builder, logs, options))
            if all(row.machine != this_machine() for rows in races for row in rows):
                races.insert(0, _race(subject, [], Arena((), 0, 0), this_machine()))
            yield sorted((row for rows in races for row in rows), key=lambda row: row.outcome.label != "source")


def _on_machine(
    subject: Subject, targets: Sequence[str], builder: Builder, logs: Logs, options: TuningOptions,
    site: Site, machine: Machine,
) -> list[Row]:  # fmt: skip
    with Arena(subject.export.samples, subject.tolerance, options.trial_timeout) as arena:
        trials, surveys = Trials(builder, arena), look_for(targets, options, site)
        field = [entry for survey in surveys for entry in competitors(subject, survey, trials, logs, options)]
        return _race(subject, field, arena, machine)


def _race(subject: Subject, field: list[Competitor], arena: Arena, machine: Machine) -> list[Row]:
    """The framework takes part only on the machine where it is loaded."""
    at_home = machine == this_machine()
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
    elif at_home:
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
            model.name, machine, target, device, precision, "infer", subject.batch, shapes,
            model.random_weights, model.generated_inputs, outcome,
        )  # fmt: skip

    rows = [row(entry.target, entry.device, entry.precision, outcome(entry)) for entry in field]
    if at_home:
        result = race.failures.get(_FRAMEWORK) or race.rounds[_FRAMEWORK]
        rows.insert(0, row("cpu", machine.cpu, "fp32", outcomes.of_framework(subject.model.framework, result)))
    return rows
