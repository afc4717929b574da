"""The final comparison: each engine's best, checked anew and timed afresh against the default and the framework."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from accelc.measure.rounds import Rounds, speedup
from accelc.measure.trials import Trial, failure, outcome_of
from accelc.precision.accuracy import PRECISIONS
from accelc.runtime.errors import AccelcError, AccelcWarning
from accelc.runtime.manifest import Outcome, Ratio
from accelc.sources.source import Source
from accelc.support import progress
from accelc.tuning.logs import Logs, Result
from accelc.tuning.search import Search

Item = TypeVar("Item", Result, Trial)

_FIRST_ROUNDS = 7
_FURTHER_ROUNDS = 14
_FURTHER_SECONDS = 10.0
_CLOSE = 0.02
"""A lead this small is not worth leaving the default for, or measuring further."""
_NEAR = 0.85
"""The runner-up takes part, though it is not its engine's best, if it had this share of the leader's speed."""
_SHARE_FOR_WAITING = 1.0
"""Of the budget, how long the comparison may wait for other programs to pause."""
_FRAMEWORK = "framework"


class FinalComparison:
    def __init__(self, search: Search, source: Source | None, logs: Logs) -> None:
        self.outcomes: dict[Trial, Outcome] = {}
        self.failures: list[Outcome] = []
        """Of those that did not get as far as the last rounds."""
        self.framework: Outcome | None = None
        self.over_fp32: dict[Trial, Ratio | None] = {}
        self.compared: list[Result] = []
        self.busy = False
        self._search = search
        self._source = source
        self._logs = logs
        self._baseline = search.baseline
        is_default = search.baseline and search.baseline.candidate == search.spaces[0].default
        self._default = search.baseline if is_default else None

    def run(self) -> list[Trial]:
        """A winner for each precision, fp32 first, all from the same rounds. Empty if every candidate fails now."""
        waiting = self._search.ranking()
        while waiting:
            chosen = [result for group in _by_precision(waiting) for result in self._chosen(group)]
            waiting = [result for result in waiting if result not in chosen]
            self.compared += chosen
            if winners := self._compare({trial: result for result in chosen if (trial := self._start(result))}):
                return winners
            self.failures += [outcome for outcome in self.outcomes.values() if outcome.status != "ok"]
            self.outcomes = {}
        return []

    def _chosen(self, ranking: list[Result]) -> list[Result]:
        """The default if it may win, each engine's best unless it has surely lost, and a close runner-up."""
        search, leader = self._search, ranking[0]
        chosen = [result for result in ranking if self._baseline and result.candidate == self._baseline.candidate]
        for space in dict.fromkeys(map(search.space_of, ranking)):
            own = [result for result in ranking if search.space_of(result) is space]
            best = search.best(space) if search.best(space) in own else own[0]
            # On a busy machine a tweak may only have had better luck than the default.
            chosen += [best, *(result for result in own if best.busy and result.candidate == space.default)]
        chosen += [result for result in ranking[:2] if (result.speedup or 0) >= _NEAR * (leader.speedup or 0)]
        wanted = [result for index, result in enumerate(chosen) if result not in chosen[:index]]
        return [result for result in wanted if result is wanted[0] or not self._has_lost(result, leader)]

    def _has_lost(self, result: Result, leader: Result) -> bool:
        """Beyond its interval, in each of two quiet measurements of both, since any one can be wrong."""
        theirs, leaders = self._intervals(result), self._intervals(leader)
        return len(theirs) == len(leaders) == 2 and max(max(theirs, key=max)) < min(min(leaders, key=min))

    def _intervals(self, result: Result) -> list[tuple[float, ...]]:
        history = self._search.history(self._search.space_of(result), result.candidate)
        return [(*each.interval, each.speedup) for each in history if each.speedup and each.interval and not each.busy][
            -2:
        ]

    def _start(self, result: Result) -> Trial | None:
        search, candidate = self._search, result.candidate
        if self._baseline and candidate == self._baseline.candidate:
            return self._baseline
        space = search.space_of(result)
        progress.step(f"{candidate.target}: checking {space.name(candidate)} for the final comparison")
        try:
            return search.builder.start(search.trials, space, candidate)
        except AccelcError as error:
            self.failures.append(failure(candidate.engine, candidate.provider, space.label(candidate), error))
            return None

    def _compare(self, results: dict[Trial, Result]) -> list[Trial]:
        if not results:
            return []
        search, groups = self._search, _by_precision(list(results))
        names = (search.space_of(trial).name(trial.candidate) for trial in results)
        progress.step(f"{search.spaces[0].route.target}: timing {', '.join(names)}")
        trials = list(dict.fromkeys([*filter(None, [self._baseline]), *results]))
        # With nothing to choose between, it is not worth a long wait.
        patience = search.patience(_SHARE_FOR_WAITING if len(results) > 1 else _SHARE_FOR_WAITING / 20)
        rounds: Rounds[Any] = Rounds({trial: trial.time for trial in trials}, patience)
        if self._source:
            rounds.timers[_FRAMEWORK] = self._source.timer(search.trials.export.samples[0].inputs)
        rounds.run(_FIRST_ROUNDS)
        rounds.timers.pop(_FRAMEWORK, None)
        if any(_too_close_to_call(rounds, group) for group in groups):
            until = time.monotonic() + _FURTHER_SECONDS - rounds.waited
            for _ in range(_FURTHER_ROUNDS):
                if time.monotonic() - rounds.waited < until:
                    rounds.run(1)
        winners = [winner for group in groups if (winner := _checked_winner(rounds, group))]
        self._record(rounds, trials, winners)
        for trial, result in results.items():
            if (
                self._baseline in rounds.times
                and trial in rounds.times
                and self._baseline
                and trial is not self._baseline
            ):
                final = replace(result, seconds=0.0, busy=False, final=True)
                self._logs.add_trial(search.timed(final, trial, self._baseline, rounds))
        if self._baseline in rounds.failures:
            self._baseline = None
        for winner in winners:
            self._prove_caches(winner)
        return winners

    def _record(self, rounds: Rounds[Any], trials: list[Trial], winners: list[Trial]) -> None:
        self.busy = rounds.busy
        for trial in trials:
            names = (*trial.route.key, trial.label)
            self.outcomes[trial] = trial.described(outcome_of(rounds, trial, names, _FRAMEWORK, self._default))
        if self._source:
            names = self._source.info.framework, "cpu", "source"
            self.framework = outcome_of(rounds, _FRAMEWORK, names, _FRAMEWORK, self._default)
        in_fp32 = next((winner for winner in winners if winner.candidate.precision == "fp32"), None)
        self.over_fp32 = {winner: None if winner is in_fp32 else rounds.speedup(winner, in_fp32) for winner in winners}

    def _prove_caches(self, winner: Trial) -> None:
        """The caches that it made while running ship with it, once a fresh start has shown that they work."""
        search, space = self._search, self._search.space_of(winner)
        try:
            if search.builder.keep_caches(space, winner):
                winner.close()
                search.builder.start(search.trials, space, winner.candidate).close()
        except AccelcError as error:
            message = f"The caches of {space.name(winner.candidate)} are left out, so it will load more slowly."
            warnings.warn(f"{message} {error.message}", AccelcWarning, stacklevel=2)


def _by_precision(items: Sequence[Item]) -> list[list[Item]]:
    groups = ([item for item in items if item.candidate.precision == name] for name in PRECISIONS)
    return [group for group in groups if group]


def _checked_winner(rounds: Rounds[Any], trials: list[Trial]) -> Trial | None:
    while standing := [trial for trial in trials if trial in rounds.times]:
        leads = _leads(rounds, standing)
        ahead = [trial for trial, lead in leads.items() if lead.low > 1 and lead.value > 1 + _CLOSE]
        winner = max(ahead, key=lambda trial: leads[trial].value, default=standing[0])
        try:
            winner.check()
        except AccelcError as error:
            rounds.disqualify(winner, error)
        else:
            return winner
    return None


def _leads(rounds: Rounds[Any], standing: list[Trial]) -> dict[Trial, Ratio]:
    """Each one's speed-up over the first, which wins unless it is beaten."""
    return {trial: speedup(rounds.times[trial], rounds.times[standing[0]]) for trial in standing[1:]}


def _too_close_to_call(rounds: Rounds[Any], trials: list[Trial]) -> bool:
    standing = [trial for trial in trials if trial in rounds.times]
    if len(standing) < 2:
        return False
    leads = _leads(rounds, standing)
    leader = max(leads, key=lambda trial: leads[trial].value)
    if leads[leader].low <= 1:
        return leads[leader].high > 1 + 2 * _CLOSE
    return any(speedup(rounds.times[leader], rounds.times[rival]).low < 1 - 2 * _CLOSE for rival in leads)
