"""Loads candidates in workers, checks each on its own device, and keeps those that are right ready to be timed."""

import math
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Self

import psutil

from accelc.engines.base import Candidate, Route
from accelc.measure.rounds import Key, Rounds, percentile_ms, warm_up
from accelc.precision.accuracy import Bound
from accelc.runtime.errors import AccelcError, CheckError, EngineError, InputError, reason_of
from accelc.runtime.manifest import Difference, Outcome, status_of
from accelc.runtime.memory import physical_memory
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Arrays, Sample
from accelc.sources.export import Export
from accelc.sources.stress import Stress
from accelc.support.files import Files, size_of
from accelc.support.timing import Timer
from accelc.workers.runner import START, RemoteRunner

# An engine holds weights as read and as packed, and needs room for activations.
_MEMORY_FOR_EACH_BYTE_ON_DISK = 3
_MARGIN = 1.5
"""Engines hold more than the tensors that are alive at once."""
_LARGEST_BYTES_IN_COMPANY = 2e9


class WrongResultError(CheckError):
    error: float | None = None
    """The size of the largest error, where it has one."""


@dataclass(eq=False)
class Trial:
    """A candidate that is built, on its route. What its start showed is filled in by `Trials.start`."""

    trials: "Trials"
    route: Route
    candidate: Candidate
    label: str
    plan: Plan
    files: Files
    error: float = 0.0
    load_seconds: float = 0.0
    first_call_seconds: float = 0.0
    cpu_nodes: dict[str, int] = field(default_factory=dict)
    started: float = field(default_factory=monotonic)

    @property
    def runner(self) -> RemoteRunner:
        return self.trials.loaded(self)[0]

    def time(self, calls: int) -> list[float]:
        return self.trials.loaded(self)[1](calls)

    def check(self) -> None:
        """Worth repeating, since some engines go wrong only once they have captured a graph or run for a while."""
        function = self.trials.export.main(self.candidate.precision)
        tolerance = function.tolerance or self.trials.tolerance
        if isinstance(function.driver, Bound):  # its metric may be the user's own function, which only this process has
            verdict = function.driver.check(self.runner, {}, function.samples, tolerance)
        else:
            verdict = self.runner.check(function.driver, function.samples, tolerance)
        if verdict.problem:
            wrong = WrongResultError(f"Wrong result: {verdict.problem}.")
            wrong.error = verdict.error if math.isfinite(verdict.error) else None
            raise wrong
        self.error = max(self.error, verdict.error)

    def differences(self, stress: Stress) -> tuple[Difference, ...]:
        """The kinds of unusual input on which it goes wrong."""

        def run(feeds: Arrays) -> Arrays:
            try:
                return self.runner.run(feeds)
            except EngineError:
                self.close()  # it may be past use, and is loaded anew when it is next needed
                raise

        def problem_with_state(sample: Sample) -> str | None:
            try:
                return self.runner.check(function.driver, (sample,), stress.bound(tolerance)).problem
            except (CheckError, EngineError, InputError) as error:
                self.close()
                return error.message.rstrip(".")

        function = self.trials.export.main(self.candidate.precision)
        tolerance = function.tolerance or self.trials.tolerance
        recheck = function.narrowing.recheck if function.narrowing else None
        problems = {kind: stress.problem(kind, run, tolerance, recheck) for kind in stress.samples}
        problems |= {kind: problem_with_state(sample) for kind, sample in function.unusual.items()}
        return tuple(Difference(kind, problem) for kind, problem in problems.items() if problem)

    def described(self, outcome: Outcome) -> Outcome:
        """With what its start and its checks showed, unless it has failed."""
        if outcome.status != "ok":
            return outcome
        load_ms, first_call_ms = round(1000 * self.load_seconds, 3), round(1000 * self.first_call_seconds, 3)
        return replace(
            outcome, error=self.error, load_ms=load_ms, first_call_ms=first_call_ms, cpu_nodes=self.cpu_nodes
        )

    def close(self) -> None:
        self.trials.unload(self)


class Trials:
    """The trials of one export. Those that do not fit in memory together take turns to be loaded."""

    def __init__(self, export: Export, tolerance: float, timeout: float) -> None:
        self.export = export
        self.tolerance = tolerance
        self._timeout = timeout
        self._loaded: dict[Trial, tuple[RemoteRunner, Timer]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._unload_all()

    @property
    def take_turns(self) -> bool:
        return is_loaded_alone(self.export.graph.files)

    def make_room(self) -> None:
        """For a build, which holds the weights too."""
        if self.take_turns:
            self._unload_all()

    def start(
        self, route: Route, candidate: Candidate, label: str, plan: Plan, files: Files, not_after: float = math.inf
    ) -> Trial:
        """Raises `WrongResultError`, or another `AccelcError` if the plan does not run."""
        trial = Trial(self, route, candidate, label, replace(plan, device_index=route.device.index), files)
        runner, timer = self._load(trial, not_after)
        try:
            trial.first_call_seconds = timer(1)[0]
            trial.check()
            trial.load_seconds, trial.cpu_nodes = runner.load_seconds(), runner.cpu_nodes()
        except BaseException:
            self.unload(trial)
            raise
        return trial

    def loaded(self, trial: Trial) -> tuple[RemoteRunner, Timer]:
        if trial not in self._loaded:
            warm_up(self._load(trial)[1])
        return self._loaded[trial]

    def unload(self, trial: Trial) -> None:
        if trial in self._loaded:
            self._loaded.pop(trial)[0].close()

    def _unload_all(self) -> None:
        for trial in list(self._loaded):
            self.unload(trial)

    def _load(self, trial: Trial, not_after: float = math.inf) -> tuple[RemoteRunner, Timer]:
        export, route = self.export, trial.route
        needed = _MEMORY_FOR_EACH_BYTE_ON_DISK * size_of(trial.files) + export.working_bytes
        room = 0 if self.take_turns else route.device.memory or physical_memory()
        is_here = route.interpreter.is_local and not route.device.memory
        while self._loaded and (needed * (len(self._loaded) + 1) > room or (is_here and not has_room_for(needed))):
            self.unload(next(iter(self._loaded)))
        files = {**trial.files, START: export.state} if export.state else trial.files
        runner = RemoteRunner(trial.plan, files, route.interpreter, self._timeout, not_after)
        try:
            self._loaded[trial] = (
                runner,
                runner.timer(export.driver_in(trial.candidate.precision), export.samples[0].inputs),
            )
        except BaseException:
            runner.close()
            raise
        return self._loaded[trial]


def has_room_for(needed: int) -> bool:
    """Beside all else that runs here, such as the model's own framework."""
    return bool(_MARGIN * needed <= psutil.virtual_memory().available)


def is_loaded_alone(files: Files) -> bool:
    """A large model is held once at a time, so that compiling it takes at most three times its size."""
    return size_of(files) > _LARGEST_BYTES_IN_COMPANY


def outcome_of(
    rounds: Rounds[Key], key: Key, names: tuple[str, str, str], framework: Key | None, default: Key | None
) -> Outcome:
    """How one of those in the rounds did, as manifests and result files keep it. `names` are as for `failure`."""
    if key in rounds.failures:
        return failure(*names, rounds.failures[key])
    median, p90, p99 = (percentile_ms(rounds.times[key], percent) for percent in (50, 90, 99))
    return Outcome(
        names[0], names[1], "ok", names[2], median_ms=median, p90_ms=p90, p99_ms=p99,
        over_framework=rounds.speedup(key, framework), over_default=rounds.speedup(key, default),
    )  # fmt: skip


def failure(engine: str, provider: str, label: str, error: AccelcError) -> Outcome:
    size = error.error if isinstance(error, WrongResultError) else None
    return Outcome(engine, provider, status_of(error), label, reason_of(error), size)
