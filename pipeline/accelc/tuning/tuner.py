"""From an export and a target to variants: tuned where the device is here, and prepared where it is not."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from accelc.engines.base import Candidate, Route, Space, engine_name
from accelc.engines.registry import engines
from accelc.measure.trials import Trials
from accelc.runtime.devices import usable_cores
from accelc.runtime.errors import AccelcError, AccelcWarning, CheckError, EngineError
from accelc.runtime.manifest import Difference, Outcome
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Arrays
from accelc.sources.export import Export
from accelc.sources.reference import Reference
from accelc.sources.source import Source
from accelc.sources.stress import Stress
from accelc.support import progress
from accelc.support.machine import this_machine
from accelc.targets.registry import CPU
from accelc.targets.survey import Survey
from accelc.tuning.builds import Builder
from accelc.tuning.divergence import where_wrong
from accelc.tuning.final import FinalComparison
from accelc.tuning.logs import Logs, Result
from accelc.tuning.options import TuningOptions
from accelc.tuning.search import Search
from accelc.tuning.spaces import (
    allows_winograd,
    in_precision,
    route_to_prepare,
    route_to_prepare_in,
    space_for,
    spaces_of,
    travels,
)
from accelc.tuning.variants import Fallbacks, NewVariant, new_variant
from accelc.workers.worker import DEFAULT_TIMEOUT

AnySearch = TypeVar("AnySearch", bound=Search)


class Tuner:
    """Makes the variants of one export. Their files lie in `workspace` until the artifact is written."""

    def __init__(
        self, model: str, export: Export, source: Source | None, workspace: Path, logs: Logs, options: TuningOptions
    ) -> None:
        self._model = model
        self._export = export
        self._source = source
        self._logs = logs
        self._options = options
        self._builder = Builder(export, workspace, logs, options)
        self._tolerance = export.main().tolerance or options.tolerance

    def variants_for(self, survey: Survey) -> list[NewVariant]:
        """One for each precision in which something was right."""
        if route := route_to_prepare(survey, self._options):
            return self._prepare(survey, route)
        main = self._export.main()
        may_spread = "Conv" in main.graph.operators and allows_winograd(self._export, self._options)
        with Reference(main.graph, max(self._options.trial_timeout, DEFAULT_TIMEOUT)) as reference:
            stress = Stress.replayed(main, reference, may_spread)
            with self.search(survey, Search) as search:
                search.run()
                return self._winners(survey, search, stress)

    @contextmanager
    def search(self, survey: Survey, kind: Callable[..., AnySearch]) -> Iterator[AnySearch]:
        spaces = spaces_of(survey, self._export, self._options)
        with self._trials() as trials:
            yield kind(self._model, spaces, self._builder, trials, self._logs, self._options)

    def _trials(self) -> Trials:
        return Trials(self._export, self._options.tolerance, self._options.trial_timeout)

    def _winners(self, survey: Survey, search: Search, stress: Stress) -> list[NewVariant]:
        # The framework takes all of this machine's cores, whatever the candidates have.
        is_here = survey.working[0].interpreter.machine == this_machine() and self._options.threads in (
            None,
            usable_cores(),
        )
        final = FinalComparison(search, self._source if is_here else None, self._logs, stress)
        decision = final.run()
        eliminated = self._eliminated(survey, search, decision.compared)
        if not decision.winners:
            raise _nothing_works(survey, [*final.failures, *eliminated], self._diagnosis(search))
        tried = {result.candidate.precision for result in search.results}
        for precision in sorted(tried - {winner.precision for winner in decision.winners}):
            _warn(f"No {precision} candidate is right on {survey.target.name}, so it has no such variant.")
        if decision.measurements[0].busy and len(decision.compared) > 1:
            _warn(
                "Other programs kept using the processor, so the times are slower and less sure than they could be. "
                "The same command on a quiet machine measures them again."
            )
        # Besides the target's own default, one that is known to work here, should only that provider be installed.
        fallbacks = survey.target.fallbacks
        baseline = search.baseline.candidate if search.baseline else fallbacks[0]
        if baseline not in fallbacks and not search.space_of(baseline).compiler:
            fallbacks.insert(0, baseline)
        search.trials.make_room()
        variants = []
        for winner, timed in zip(decision.winners, decision.measurements, strict=True):
            measurements = replace(timed, search_seconds=round(search.seconds, 1), eliminated=tuple(eliminated))
            space, compiled = search.space_of(winner), self._carried(survey)
            if travels(space.route):
                space = compiled = replace(self._with_code(space.route), default=winner)
            others = self._for_processors(survey, space, winner)
            built = self._export, self._builder, space, winner, Fallbacks(fallbacks, compiled, others)
            new = new_variant(*built, self._options, timed.winner, measurements)
            differences = tuple(self._reported(search, winner, each, stress) for each in final.differences(winner))
            variants.append(replace(new, variant=replace(new.variant, differences=differences)))
        return variants

    def _reported(self, search: Search, winner: Candidate, difference: Difference, stress: Stress) -> Difference:
        """A reduced precision is expected to differ beyond the range of its samples, and no one node is to blame."""
        if winner.precision == "fp32":
            if sample := stress.samples.get(difference.inputs):  # a graph with state cannot be cut short
                options = replace(self._options, tolerance=stress.bound(self._tolerance))
                difference = replace(difference, where=self._where_wrong(search, winner, sample.inputs, options))
            own = f"{search.name_of(winner)} differs {difference}"
            _warn(f"No candidate on {winner.target} is right on every kind of input. {own}")
        return difference

    def _carried(self, survey: Survey) -> Space | None:
        """Architectures that are asked for get their code whichever engine wins."""
        routes = [route for route in survey.routes if travels(route) and self._options.admits(*route.key)]
        return self._with_code(routes[0]) if routes and survey.target.name in self._options.architectures else None

    def _for_processors(self, survey: Survey, won: Space, winner: Candidate) -> list[Space]:
        """Code for other processors: beside the winner's own, and whichever engine wins if it was asked for."""
        if winner.precision == "bf16":  # they would compute in fp32, which has a variant of its own
            return []
        asked = self._options.architectures.get(survey.target.name, ())
        for route in (route for route in survey.working if self._options.admits(*route.key)):
            space = space_for(replace(route, architectures=asked), self._export, self._options)
            if not space.compiler or travels(route):
                continue
            if route.key == won.route.key:
                return [replace(each, default=winner) for each in space.carried]
            if asked:
                named = [
                    each for each in (space, *space.carried) if each is not space or {*asked} & {*each.architectures}
                ]
                return [replace(each, default=each.default.in_precision(winner.precision)) for each in named]
        return []

    def _with_code(self, route: Route) -> Space:
        """For every architecture that is asked for. No trial will check its default, so that is the more exact one."""
        route = replace(route, architectures=self._options.architectures.get(route.target, ()))
        space = space_for(route, self._export, self._options)
        return replace(space, default=space.remedy.applied_to(space.default)) if space.remedy else space

    def _eliminated(self, survey: Survey, search: Search, compared: Sequence[Candidate]) -> list[Outcome]:
        """All that did not reach the final comparison."""
        baseline = search.baseline and search.baseline.candidate
        dropped = [result for result in search.results if result.candidate not in (*compared, baseline)]
        return [_outcome(search.space_of(result.candidate), result) for result in dropped] + [
            Outcome(*route.key, "unavailable", reason=route.reason)
            for route in survey.failing
            if self._options.admits(*route.key)
        ]

    def _diagnosis(self, search: Search) -> str | None:
        """A graph can be cut short only where it has no state, and compared closely only in fp32."""
        wrong = next((result for result in search.results if result.status == "wrong"), None)
        if wrong is None or wrong.candidate.precision != "fp32" or self._export.state:
            return None
        options = replace(self._options, tolerance=self._tolerance)
        return self._where_wrong(search, wrong.candidate, self._export.samples[0].inputs, options)

    def _where_wrong(self, search: Search, candidate: Candidate, feeds: Arrays, options: TuningOptions) -> str:
        folder = self._builder.new_folder()
        return where_wrong(search.space_of(candidate), candidate, self._export, feeds, folder, self._logs, options)

    def _prepare(self, survey: Survey, first: Route) -> list[NewVariant]:
        variants = []
        for precision in ("fp32", *self._export.reduced):
            if (route := route_to_prepare_in(precision, first, survey, self._options)) is None:
                continue
            compiled = self._with_code(route) if travels(route) else None
            space = compiled or Space(route, route.default)
            if precision == "int8":
                space = replace(space, for_int8=space_for(route, self._export, self._options).for_int8)
            progress.step(f"{route.target}: preparing the {precision} graph, and checking it on the CPU")
            candidate = in_precision(space, precision).default
            graph, on_cpu = self._builder.graph(candidate.rewrites), CPU.routes[0]
            try:
                with self._trials() as trials:
                    error = trials.start(on_cpu, candidate, "", Plan(*on_cpu.key, graph.name), graph.files).error
            except AccelcError as problem:
                if precision == "fp32":
                    raise
                _warn(f"{precision} is left out of {route.target}. {problem.message}")
            else:
                cpu_nodes = engines()[route.engine].expected_cpu_nodes(route, graph)
                outcome = Outcome(*route.key, "ok", error=error, cpu_nodes=cpu_nodes)
                if compiled:
                    progress.step(f"{route.target}: compiling {precision} kernels for {', '.join(space.architectures)}")
                built = self._export, self._builder, space, candidate, Fallbacks(survey.target.fallbacks, compiled)
                variants.append(new_variant(*built, self._options, outcome))
        message = f"{first.target} is not available here, so its variant is prepared: checked on the CPU, and not yet"
        _warn(f"{message} run on {first.target}. {first.reason} {first.hint or ''}".strip())
        return variants


def _outcome(space: Space, result: Result) -> Outcome:
    """Times from the search belong to other moments than the final comparison, so only the ratio is kept."""
    outcome = Outcome(*space.route.key, "failed", result.label or space.label(result.candidate), result.reason)
    if result.status == "unfinished":
        return replace(outcome, status="skipped", reason="The budget ran out.")
    if result.status == "ok":
        reason = f"Dropped in the search, at {result.speedup:.2f}x the speed of {result.against}."
        return replace(outcome, status="ok", reason=reason, error=result.error)
    return replace(outcome, status="wrong") if result.status == "wrong" else outcome


def _nothing_works(survey: Survey, outcomes: list[Outcome], diagnosis: str | None) -> AccelcError:
    failures = [outcome for outcome in outcomes if outcome.status in ("wrong", "failed")]
    reasons = {engine_name(outcome.engine, outcome.provider): outcome.reason for outcome in reversed(failures)}
    lines = [f"Nothing runs this model correctly on {survey.target.name} ({survey.working[0].device.label})."]
    lines += [f"  {engine}: {reason}" for engine, reason in reversed(reasons.items())]
    lines += [diagnosis] if diagnosis else []
    if any(outcome.status == "wrong" for outcome in failures):
        return CheckError("\n".join(lines), "If an error of that size is acceptable, raise --tolerance.")
    return EngineError("\n".join(lines))


def _warn(message: str) -> None:
    warnings.warn(message, AccelcWarning, stacklevel=3)
