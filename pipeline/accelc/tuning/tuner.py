"""From an export and a target to variants: tuned where the device is here, and prepared where it is not."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from accelc.engines.base import Candidate, Share
from accelc.measure.arena import Arena, Entry
from accelc.precision.reduction import gains_from
from accelc.runtime.devices import Device, cpu_device
from accelc.runtime.errors import AccelcError, AccelcWarning, CheckError, EngineError
from accelc.runtime.manifest import Measurements, Outcome
from accelc.runtime.runner import Plan
from accelc.runtime.training.recipe import EVALUATION
from accelc.sources.export import Export
from accelc.support import progress
from accelc.support.machine import this_machine
from accelc.support.timing import is_busy
from accelc.targets.base import Survey
from accelc.targets.prepare import expected_cpu_nodes
from accelc.training.exports import StepExport
from accelc.tuning.builds import Build, Builder
from accelc.tuning.divergence import where_wrong
from accelc.tuning.final import Final, Framework
from accelc.tuning.lanes import engine_name, in_precision, lanes_of
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.search import Result, Search
from accelc.tuning.shared_search import Claims, SharedSearch
from accelc.tuning.steps import arena_for, other_graphs
from accelc.tuning.trials import Trials
from accelc.tuning.variants import NewVariant, new_variant, with_reduction
from accelc.workers.interpreter import THIS_PYTHON

_LONG_SEARCH_SECONDS = 20


class Tuner:
    """Makes the variants of one export. Their files lie in `workspace` until the artifact is written."""

    def __init__(
        self,
        model: str,
        export: Export,
        framework: Framework | None,
        workspace: Path,
        logs: Logs,
        options: TuningOptions,
    ) -> None:
        self._model = model
        self._export = export
        self._framework = framework
        self._logs = logs
        self._options = options
        self._builder = Builder(export.graph, workspace, logs, options, other_graphs(export))

    def variants_for(self, survey: Survey) -> list[NewVariant]:
        """One for each precision in which something was right."""
        with self._arena() as arena:
            return self._tune(survey, arena) if survey.backends else self._prepare(survey, arena)

    @contextmanager
    def shared_search(self, survey: Survey, claims: Claims, share: Share) -> Iterator[SharedSearch]:
        """One machine's part in a search that several run at once. What it finds reaches `variants_for` by the logs."""
        with self._arena() as arena:
            lanes, trials = lanes_of(survey, self._export), Trials(self._builder, arena)
            yield SharedSearch(self._model, lanes, trials, self._logs, self._options, claims, share)

    def _arena(self) -> Arena:
        return arena_for(self._export, self._options.tolerance, self._options.trial_timeout)

    def _evaluation(self, defaults: list[Candidate]) -> list[Build]:
        if EVALUATION not in other_graphs(self._export):
            return []
        return [Build(default, self._builder.graph((EVALUATION, *default.rewrites))) for default in defaults]

    def _tune(self, survey: Survey, arena: Arena) -> list[NewVariant]:
        lanes, trials = lanes_of(survey, self._export), Trials(self._builder, arena)
        search = Search(self._model, lanes, trials, self._logs, self._options)
        search.run()
        machine = survey.backends[0].interpreter.machine
        is_here = machine == this_machine()
        if is_here and search.seconds > _LONG_SEARCH_SECONDS and is_busy():
            message = "Other programs are using the processor, so the search may have dropped the fastest candidate."
            warnings.warn(f"{message} To search again on a quiet machine, pass --fresh.", AccelcWarning, stacklevel=2)
        final = Final(trials, search.anchor, lanes[0].space.default, self._framework if is_here else None)
        winners = final.run(search.ranking())
        eliminated = self._eliminated(survey, search, final)
        if not winners:
            raise _nothing_works(survey, [*final.others, *eliminated], self._diagnosis(search.results))
        tried = {result.candidate.precision for result in search.results}
        for precision in sorted(tried - {winner.build.candidate.precision for winner in winners}):
            message = f"No {precision} candidate is right on {survey.target.name}, so it has no such variant."
            warnings.warn(message, AccelcWarning, stacklevel=2)
        # Besides the target's own default, one that is known to work here, should only that provider be installed.
        defaults = [survey.target.untuned]
        if search.anchor and not search.anchor.build.compiled and search.anchor.candidate not in defaults:
            defaults.insert(0, search.anchor.candidate)
        now, variants = datetime.now(UTC).isoformat(timespec="seconds"), []
        for winner in winners:
            others = (*(other.outcome for other in winners if other is not winner), *final.others)
            measurements = Measurements(
                now, machine.id, round(search.seconds, 1), winner.outcome, final.framework, others, tuple(eliminated),
                winner.over_fp32,
            )  # fmt: skip
            device, outcome = winner.lane.backend.device, winner.outcome
            variants.append(
                self._variant(
                    survey, winner.build, defaults, outcome.error or 0.0, outcome.cpu_nodes, device, measurements
                )
            )
        return variants

    def _eliminated(self, survey: Survey, search: Search, final: Final) -> list[Outcome]:
        """All that did not reach the final race."""
        raced = [result.candidate for result in final.raced] + ([search.anchor.candidate] if search.anchor else [])
        return [_outcome(result) for result in search.results if result.candidate not in raced] + [
            Outcome(obstacle.route.engine, obstacle.route.provider, "unavailable", reason=obstacle.reason)
            for obstacle in survey.obstacles
            if self._options.admits(obstacle.route.engine, obstacle.route.provider)
        ]

    def _diagnosis(self, results: list[Result]) -> str | None:
        wrong = [result for result in results if result.record and result.record.status == "wrong"]
        if not wrong or wrong[0].candidate.precision != "fp32" or isinstance(self._export, StepExport):
            return None
        return where_wrong(wrong[0], self._export, self._builder.new_folder(), self._logs, self._options)

    def _prepare(self, survey: Survey, arena: Arena) -> list[NewVariant]:
        target, variants = survey.target, []
        narrower = [name for name in self._export.reductions if gains_from(name, target.untuned, None)]
        for precision in ("fp32", *narrower):
            progress.step(f"{target.name}: preparing the {precision} graph, and checking it on the CPU")
            build = self._untuned(target.untuned, precision)
            entry = Entry(Plan("ort", "cpu", build.graph.name), build.graph.files, THIS_PYTHON, cpu_device(), precision)
            try:
                error = arena.admit(entry).error
            except AccelcError as problem:
                if precision == "fp32":
                    raise
                warnings.warn(f"{precision} is left out of {target.name}. {problem.message}", AccelcWarning, 2)
            else:
                cpu_nodes = expected_cpu_nodes(target, build.graph)
                variants.append(self._variant(survey, build, [target.untuned], error, cpu_nodes))
        obstacle = survey.obstacles[0]
        message = f"{target.name} is not available here, so its variant is prepared: checked on the CPU, and not yet"
        message += f" run on {target.name}. {obstacle.reason} {obstacle.hint or ''}"
        warnings.warn(message.strip(), AccelcWarning, stacklevel=2)
        return variants

    def _untuned(self, default: Candidate, precision: str) -> Build:
        candidate = in_precision(default, precision)
        return Build(candidate, self._builder.graph(candidate.rewrites))

    def _variant(
        self, survey: Survey, build: Build, defaults: list[Candidate], error: float, cpu_nodes: dict[str, int],
        device: Device | None = None, measurements: Measurements | None = None,
    ) -> NewVariant:  # fmt: skip
        precision = build.candidate.precision
        untuned = [
            self._untuned(default, precision) for default in defaults if default.precision in ("fp32", precision)
        ]
        reduction = self._export.reductions.get(precision)
        made = new_variant(
            survey.target, self._export.signature, build, untuned,
            reduction.bound.tolerance if reduction else self._options.tolerance,
            error=error, cpu_nodes=cpu_nodes, device=device, measurements=measurements,
            evaluation=self._evaluation(defaults),
        )  # fmt: skip
        return with_reduction(made, reduction, self._builder.new_folder()) if reduction else made


def _outcome(result: Result) -> Outcome:
    """Times from the search belong to other moments than the final race, so only the ratio is kept."""
    key, record = result.lane.key, result.record
    skipped = Outcome(key.engine, key.provider, "skipped", result.lane.label(result.candidate), "The budget ran out.")
    if record is None:
        return skipped
    if record.status == "ok":
        reason = f"Dropped in the search, at {record.speedup:.2f}x the speed of {record.against}."
        return replace(skipped, status="ok", reason=reason, error=record.error)
    return replace(skipped, status="wrong" if record.status == "wrong" else "failed", reason=record.reason)


def _nothing_works(survey: Survey, outcomes: list[Outcome], diagnosis: str | None) -> AccelcError:
    failures = [outcome for outcome in outcomes if outcome.status in ("wrong", "failed")]
    reasons = {engine_name(outcome.engine, outcome.provider): outcome.reason for outcome in reversed(failures)}
    lines = [f"Nothing runs this model correctly on {survey.target.name} ({survey.backends[0].device.label})."]
    lines += [f"  {engine}: {reason}" for engine, reason in reversed(reasons.items())]
    lines += [diagnosis] if diagnosis else []
    if any(outcome.status == "wrong" for outcome in failures):
        return CheckError("\n".join(lines), "If an error of that size is acceptable, raise --tolerance.")
    return EngineError("\n".join(lines))
