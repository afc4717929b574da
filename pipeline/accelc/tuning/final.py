"""The final race: the leaders of the search, checked anew and timed afresh against the default and the framework."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from accelc.engines.base import Candidate
from accelc.measure import outcomes
from accelc.measure.statistics import speedup
from accelc.measure.timing import Race
from accelc.precision.reduction import PRECISIONS
from accelc.runtime.errors import AccelcError, AccelcWarning
from accelc.runtime.manifest import Outcome, Ratio
from accelc.support import progress
from accelc.support.timing import Timer
from accelc.tuning.builds import Build
from accelc.tuning.lanes import Lane
from accelc.tuning.search import Result
from accelc.tuning.trials import Trial, Trials

Entry = TypeVar("Entry", Result, Trial)

_MOST_CHALLENGERS = 3
_FIRST_ROUNDS = 7
_FURTHER_ROUNDS = 14
_FURTHER_SECONDS = 10.0
_CLOSE = 0.02
"""A lead this small is not worth leaving the default for, or measuring further."""


@dataclass(frozen=True)
class Framework:
    name: str
    timer: Timer


@dataclass(frozen=True)
class Winner:
    lane: Lane
    build: Build
    outcome: Outcome
    over_fp32: Ratio | None = None


class Final:
    def __init__(self, trials: Trials, anchor: Trial | None, default: Candidate, framework: Framework | None) -> None:
        self.others: list[Outcome] = []
        self.framework: Outcome | None = None
        self.raced: list[Result] = []
        self._trials = trials
        self._anchor = anchor
        self._default = anchor if anchor and anchor.candidate == default else None
        self._framework = framework

    def run(self, ranking: Sequence[Result]) -> list[Winner]:
        """One for each precision, fp32 first, all from one race. Empty if every candidate fails this time."""
        waiting = list(ranking)
        while waiting:
            finalists = [result for group in _by_precision(waiting) for result in self._finalists(group)]
            waiting = [result for result in waiting if result not in finalists]
            self.raced += finalists
            if winners := self._race([trial for result in finalists if (trial := self._start(result))]):
                return winners
        return []

    def _finalists(self, ranking: list[Result]) -> list[Result]:
        """The default if it may win, then each engine's best, then the runner-up: all that were near the lead."""
        default = [result for result in ranking if self._anchor and result.candidate == self._anchor.candidate]
        bar = max(0.85 * ranking[0].speedup, 0.97 if default else 0.0)
        near = [result for result in ranking if result not in default and result.speedup >= bar]
        best_of_each = [result for result in near if result is next(r for r in near if r.lane is result.lane)]
        runner_up = [result for result in near[:2] if result not in best_of_each]
        return default + (best_of_each + runner_up)[:_MOST_CHALLENGERS]

    def _start(self, result: Result) -> Trial | None:
        if self._anchor and result.candidate == self._anchor.candidate:
            return self._anchor
        progress.step(f"{result.lane.key.target}: checking {result.lane.name(result.candidate)} for the final race")
        try:
            return self._trials.start(result.lane, result.candidate)
        except AccelcError as error:
            key = result.lane.key
            self.others.append(outcomes.stopped(key.engine, key.provider, result.lane.label(result.candidate), error))
            return None

    def _race(self, contenders: list[Trial]) -> list[Winner]:
        if not contenders:
            return []
        progress.step(f"{contenders[0].lane.key.target}: timing {', '.join(trial.name for trial in contenders)}")
        field = list(dict.fromkeys([*filter(None, [self._anchor]), *contenders]))
        timers: dict[Trial | Framework, Timer] = {trial: trial.entrant.time for trial in field}
        race = Race(timers)
        if self._framework:
            timers[self._framework] = self._framework.timer
        race.run(_FIRST_ROUNDS)
        if self._framework:
            del timers[self._framework]
        if any(_too_close_to_call(race, group) for group in _by_precision(contenders)):
            until = time.monotonic() + _FURTHER_SECONDS
            for _ in range(_FURTHER_ROUNDS):
                if time.monotonic() < until:
                    race.run(1)
        winners = [winner for group in _by_precision(contenders) if (winner := self._checked_winner(race, group))]
        results = {trial: self._outcome(race, trial) for trial in field}
        self.others += [outcome for trial, outcome in results.items() if trial not in winners]
        if framework := self._framework:
            default = race.rounds.get(self._default) if self._default else None
            result = race.failures.get(framework) or race.rounds[framework]
            self.framework = outcomes.of_framework(framework.name, result, default)
        if self._anchor in race.failures:
            self._anchor = None
        in_fp32 = next((race.rounds[winner] for winner in winners if winner.candidate.precision == "fp32"), None)
        return [
            Winner(
                winner.lane, self._shippable(winner), results[winner],
                speedup(race.rounds[winner], in_fp32) if in_fp32 and winner.candidate.precision != "fp32" else None,
            )
            for winner in winners
        ]  # fmt: skip

    def _checked_winner(self, race: Race[Trial | Framework], contenders: list[Trial]) -> Trial | None:
        while standing := [trial for trial in contenders if trial in race.rounds]:
            leads = _leads(race, standing)
            ahead = [trial for trial, lead in leads.items() if lead.low > 1 and lead.value > 1 + _CLOSE]
            winner = max(ahead, key=lambda trial: leads[trial].value, default=standing[0])
            try:
                self._trials.arena.check_again(winner.entrant)
            except AccelcError as error:
                race.disqualify(winner, error)
            else:
                return winner
        return None

    def _outcome(self, race: Race[Trial | Framework], trial: Trial) -> Outcome:
        label = trial.lane.label(trial.candidate)
        if trial in race.failures:
            return outcomes.stopped(trial.candidate.engine, trial.candidate.provider, label, race.failures[trial])
        framework, default = (race.rounds.get(key) if key else None for key in (self._framework, self._default))
        return outcomes.finished(trial.entrant, label, race.rounds[trial], framework, default)

    def _shippable(self, winner: Trial) -> Build:
        """The winner's build, with the caches that it made while running once a fresh start has proved them."""
        try:
            if self._trials.keep_caches(winner):
                self._trials.arena.dismiss(winner.entrant)
                return self._trials.start(winner.lane, winner.candidate).build
        except AccelcError as error:
            message = f"The caches of {winner.name} are left out, so it will load more slowly. {error.message}"
            warnings.warn(message, AccelcWarning, stacklevel=2)
        return winner.build


def _by_precision(entries: Sequence[Entry]) -> list[list[Entry]]:
    groups = ([entry for entry in entries if entry.candidate.precision == name] for name in PRECISIONS)
    return [group for group in groups if group]


def _leads(race: Race[Trial | Framework], standing: list[Trial]) -> dict[Trial, Ratio]:
    """Each challenger's speed-up over the first, which holds the title until it is beaten."""
    return {trial: speedup(race.rounds[trial], race.rounds[standing[0]]) for trial in standing[1:]}


def _too_close_to_call(race: Race[Trial | Framework], contenders: list[Trial]) -> bool:
    standing = [trial for trial in contenders if trial in race.rounds]
    if len(standing) < 2:
        return False
    leads = _leads(race, standing)
    leader = max(leads, key=lambda trial: leads[trial].value)
    if leads[leader].low <= 1:
        return leads[leader].high > 1 + 2 * _CLOSE
    return any(speedup(race.rounds[leader], race.rounds[rival]).low < 1 - 2 * _CLOSE for rival in leads)
