"""The final comparison: each engine's best, checked anew and timed afresh against the default and the framework."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, TypeVar

from accelc import __version__
from accelc.engines.base import Candidate
from accelc.measure.rounds import Rounds, speedup
from accelc.measure.trials import Trial, WrongResultError, failure, outcome_of
from accelc.precision.accuracy import PRECISIONS
from accelc.runtime.errors import AccelcError, AccelcWarning
from accelc.runtime.manifest import Difference, Measurements, Outcome, Ratio
from accelc.sources.source import Source
from accelc.sources.stress import Stress
from accelc.support import progress
from accelc.support.cache import Cache
from accelc.support.files import short_hash
from accelc.tuning.logs import Logs, Result
from accelc.tuning.search import Search

Item = TypeVar("Item", Result, Trial)

_FIRST_ROUNDS, _ROUNDS_IN_ONE_GO = 7, 3
_FURTHER_ROUNDS = 14
_FURTHER_SECONDS = 10.0
_CLOSE = 0.02
"""A lead this small is not worth leaving the default for, or measuring further."""
_NEAR = 0.85
"""The runner-up takes part, though it is not its engine's best, if it had this share of the leader's speed."""
_SHARE_FOR_WAITING = 1.0
"""Of the budget, how long the comparison may wait for other programs to pause."""
_FRAMEWORK = "framework"


@dataclass(frozen=True)
class Decision:
    winners: tuple[Candidate, ...] = ()
    """One for each precision, fp32 first, all from the same rounds. Empty if every candidate has failed."""
    measurements: tuple[Measurements, ...] = ()
    """For each winner, as yet without what the search adds."""
    compared: tuple[Candidate, ...] = ()


class FinalComparison:
    def __init__(self, search: Search, source: Source | None, logs: Logs, stress: Stress) -> None:
        self.failures: list[Outcome] = []
        """Of those that did not get as far as the deciding rounds."""
        self._search = search
        self._source = source
        self._logs = logs
        self._stress = stress
        self._trials: dict[str, Trial | None] = {}
        self._differences: dict[str, tuple[Difference, ...]] = {}
        self._baseline = search.baseline
        self._machine = search.spaces[0].route.interpreter.machine.id

    def run(self) -> Decision:
        if kept := self._kept():
            return kept
        tried: list[Candidate] = []
        while waiting := [result for result in self._soundest() if result.candidate not in tried]:
            chosen = [result for group in _by_precision(waiting) for result in self._chosen(group)]
            known = len(self._search.results)
            results = {trial: result for result in chosen if (trial := self._start(result.candidate))}
            if sum(map(self._shows_a_flaw, results)) or len(self._search.results) > known:
                continue
            tried += [result.candidate for result in chosen]
            if results and (decision := self._compare(results, tuple(tried))):
                return decision
        return Decision(compared=tuple(tried))

    def differences(self, candidate: Candidate) -> tuple[Difference, ...]:
        """On unusual inputs, as far as it has been tried on them."""
        return self._differences.get(repr(candidate), ())

    def _soundest(self) -> list[Result]:
        """In fp32, a difference on unusual inputs costs a candidate its place, unless no other does better."""
        ranking = self._search.ranking()
        standing = (each for each in self._search.ranking("fp32") if self._trials.get(repr(each.candidate), True))
        fewest = min((len(self.differences(result.candidate)) for result in standing), default=0)
        return [
            result for result in ranking
            if result.candidate.precision != "fp32" or len(self.differences(result.candidate)) <= fewest
        ]  # fmt: skip

    def _unsound(self) -> list[Candidate]:
        soundest = self._soundest()
        return [result.candidate for result in self._search.ranking() if result not in soundest]

    def _shows_a_flaw(self, trial: Trial) -> bool:
        """Whether it is now found to differ in fp32. Its engine's remedy then joins the candidates."""
        search, candidate = self._search, trial.candidate
        if repr(candidate) in self._differences:
            return False
        progress.step(f"{candidate.target}: trying {search.name_of(candidate)} on unusual inputs")
        found = self._differences[repr(candidate)] = trial.differences(self._stress)
        if not found or candidate.precision != "fp32":
            return False
        self._try_remedy(candidate)
        return True

    def _try_remedy(self, candidate: Candidate) -> None:
        space = self._search.space_of(candidate)
        mended = space.remedy.applied_to(candidate) if space.remedy else candidate
        if all(mended != result.candidate for result in self._search.results):
            self._search.attempt(space, mended, always=True)

    def _chosen(self, ranking: list[Result]) -> list[Result]:
        """The default if it may win, each engine's best unless it has surely lost, and a close runner-up."""
        search, leader = self._search, ranking[0]
        chosen = [result for result in ranking if self._baseline and result.candidate == self._baseline.candidate]
        for space in dict.fromkeys(search.space_of(result.candidate) for result in ranking):
            own = [result for result in ranking if search.space_of(result.candidate) is space]
            best = search.best(space) if search.best(space) in own else own[0]
            # On a busy machine a tweak may only have had better luck than the default.
            chosen += [best, *(result for result in own if best.busy and result.candidate == space.default)]
        chosen += [result for result in ranking[:2] if (result.speedup or 0) >= _NEAR * (leader.speedup or 0)]
        wanted = [result for index, result in enumerate(chosen) if result not in chosen[:index]]
        return [result for result in wanted if result is wanted[0] or not self._has_lost(result, leader)]

    def _has_lost(self, result: Result, leader: Result) -> bool:
        """Beyond its interval, in the quiet final comparisons of two earlier runs, since any one can be wrong."""
        theirs, leaders = (
            [each for each in self._search.history(side.candidate) if each.final and not each.busy][-2:]
            for side in (result, leader)
        )
        return len(theirs) == len(leaders) == 2 and all(one.is_ahead_of(other) for one in leaders for other in theirs)

    def _start(self, candidate: Candidate) -> Trial | None:
        if self._baseline and candidate == self._baseline.candidate:
            return self._baseline
        search, space, key = self._search, self._search.space_of(candidate), repr(candidate)
        if key not in self._trials:
            progress.step(f"{candidate.target}: loading and checking {search.name_of(candidate)} again")
            try:
                self._trials[key] = search.builder.start(search.trials, space, candidate)
            except AccelcError as error:
                self._trials[key] = None
                self.failures.append(failure(candidate.engine, candidate.provider, space.label(candidate), error))
                if isinstance(error, WrongResultError):  # the logs may come from other samples
                    self._try_remedy(candidate)
        return self._trials[key]

    def _passed_over(self, candidate: Candidate) -> Outcome:
        label, (first, *_) = self._search.space_of(candidate).label(candidate), self.differences(candidate)
        return Outcome(candidate.engine, candidate.provider, "wrong", label, f"It differs {first}")

    def _compare(self, results: dict[Trial, Result], compared: tuple[Candidate, ...]) -> Decision | None:
        search, groups, baseline = self._search, _by_precision(list(results)), self._baseline
        trials = list(dict.fromkeys([*filter(None, [baseline]), *results]))
        rounds = self._rounds(trials, groups)
        checked = (_checked_winner(rounds, {trial: results[trial] for trial in group}) for group in groups)
        winners = [winner for winner in checked if winner]
        default = baseline if baseline and baseline.candidate == search.spaces[0].default else None
        outcomes = {
            trial: trial.described(outcome_of(rounds, trial, (*trial.route.key, trial.label), _FRAMEWORK, default))
            for trial in trials
        }
        if baseline in rounds.failures:
            self._baseline = baseline = None
        if not winners:
            self.failures += [outcome for outcome in outcomes.values() if outcome.status != "ok"]
            return None
        for trial, result in results.items():
            if baseline and trial is not baseline and trial in rounds.times:
                final = replace(result, seconds=0.0, busy=False, final=True)
                self._logs.add_trial(search.timed(final, trial, baseline, rounds))
        framework = None
        if self._source:
            names = self._source.info.framework, "cpu", "source"
            framework = outcome_of(rounds, _FRAMEWORK, names, _FRAMEWORK, default)
        in_fp32 = next((winner for winner in winners if winner.candidate.precision == "fp32"), None)
        unsound = self._unsound()
        self.failures += map(self._passed_over, unsound)
        measurements = tuple(
            Measurements(
                datetime.now(UTC).isoformat(timespec="seconds"), self._machine, 0.0, outcomes[winner], framework,
                (*(outcomes[other] for other in trials if other is not winner), *self.failures),
                over_fp32=None if winner is in_fp32 else rounds.speedup(winner, in_fp32), busy=rounds.busy,
            )
            for winner in winners
        )  # fmt: skip
        for winner in winners:
            self._prove_caches(winner)
        decision = Decision(tuple(winner.candidate for winner in winners), measurements, (*compared, *unsound))
        confirmed = all(_was_expected(results[winner], list(results.values())) for winner in winners)
        if confirmed and len(trials) > 1 and not (rounds.busy or rounds.failures or self.failures):
            Cache("comparisons", self._key()).add("decision", decision, {})
        return decision

    def _rounds(self, trials: list[Trial], groups: list[list[Trial]]) -> Rounds[Any]:
        search = self._search
        names = ", ".join(search.name_of(trial.candidate) for trial in trials)
        progress.step(f"{search.spaces[0].route.target}: timing {names}")
        # With nothing to choose between, it is not worth a long wait.
        patience = search.patience(_SHARE_FOR_WAITING if sum(map(len, groups)) > 1 else _SHARE_FOR_WAITING / 20)
        alternates = not any(trial.trials.take_turns for trial in trials)
        rounds: Rounds[Any] = Rounds({trial: trial.time for trial in trials}, patience, alternates)
        if self._source:
            rounds.timers[_FRAMEWORK] = self._source.timer(search.trials.export.samples[0].inputs)
        rounds.run(_FIRST_ROUNDS if alternates else _ROUNDS_IN_ONE_GO)
        rounds.timers.pop(_FRAMEWORK, None)
        if alternates and any(_too_close_to_call(rounds, group) for group in groups):
            until = time.monotonic() + _FURTHER_SECONDS * (3 if rounds.busy else 1) - rounds.waited
            for _ in range(_FURTHER_ROUNDS):
                if time.monotonic() - rounds.waited < until:
                    rounds.run(1)
        return rounds

    def _prove_caches(self, winner: Trial) -> None:
        """The caches that it made while running ship with it, once a fresh start has shown that they work."""
        search, space = self._search, self._search.space_of(winner.candidate)
        try:
            if search.builder.keep_caches(space, winner):
                winner.close()
                search.builder.start(search.trials, space, winner.candidate).close()
        except AccelcError as error:
            message = f"The caches of {search.name_of(winner.candidate)} are left out, so it will load more slowly."
            warnings.warn(f"{message} {error.message}", AccelcWarning, stacklevel=2)

    def _kept(self) -> Decision | None:
        """An earlier run's decision, if nothing that it rests on has changed and its winners are still right."""
        if (found := Cache("comparisons", self._key()).find("decision", Decision)) is None:
            return None
        decision, measurements = found[0], []
        for candidate, earlier in zip(decision.winners, decision.measurements, strict=True):
            if (trial := self._start(candidate)) is None:
                self.failures.clear()  # it gets another chance, beside the others
                del self._trials[repr(candidate)]
                return None
            if self._shows_a_flaw(trial):
                return None
            self._prove_caches(trial)
            measurements.append(replace(earlier, winner=replace(earlier.winner, error=trial.error)))
        message = f"nothing has changed since the comparison of {measurements[0].date[:10]}, so its times are kept"
        progress.step(f"{decision.winners[0].target}: {message}; --fresh measures again")
        return replace(decision, measurements=tuple(measurements))

    def _key(self) -> str:
        """Changes with the model, the machine, what competes, any new result, and the records of any kernel in use."""
        search, baseline = self._search, self._baseline.candidate if self._baseline else None
        others = sorted((result.candidate for result in search.ranking() if result.candidate != baseline), key=repr)
        may_win = baseline, len(others) < len(search.ranking())
        history = [result for candidate in others for result in search.history(candidate)]
        results = [(result.candidate, result.date, result.speedup) for result in history]
        graphs = [graph.file.sha256 for graph in search.trials.export.graphs.values()]
        built = [search.builder.compiled_hashes(search.space_of(one), one) for one in filter(None, [baseline, *others])]
        devices = [space.route.device for space in search.spaces]
        framework = self._source and self._source.info.framework_version
        return short_hash(repr((__version__, self._machine, devices, framework, graphs, may_win, results, built)))


def _was_expected(winner: Result, results: Sequence[Result]) -> bool:
    """Whether the logs agreed with the final comparison, so that its choice rests on more than one measurement."""
    rivals = [result for result in results if result.candidate.precision == winner.candidate.precision]
    return not any(result.busy or result.is_ahead_of(winner) for result in rivals)


def _by_precision(items: Sequence[Item]) -> list[list[Item]]:
    groups = ([item for item in items if item.candidate.precision == name] for name in PRECISIONS)
    return [group for group in groups if group]


def _checked_winner(rounds: Rounds[Any], results: dict[Trial, Result]) -> Trial | None:
    while standing := [trial for trial in results if trial in rounds.times]:
        if rounds.busy:  # disturbed times do not overrule what a quiet machine has shown
            quiet = {trial: results[trial] for trial in standing if not results[trial].busy}
            beaten = [trial for trial in quiet if any(other.is_ahead_of(quiet[trial]) for other in quiet.values())]
            standing = [trial for trial in standing if trial not in beaten]
        ahead = [trial for trial, lead in _leads(rounds, standing).items() if lead.low > 1 and lead.value > 1 + _CLOSE]
        winner = _fastest(rounds, ahead) if ahead else standing[0]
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


def _fastest(rounds: Rounds[Any], trials: list[Trial]) -> Trial:
    """By their ratios to each other, which the default's own noise does not enter."""
    return max(trials, key=lambda one: min(speedup(rounds.times[one], rounds.times[other]).value for other in trials))


def _too_close_to_call(rounds: Rounds[Any], trials: list[Trial]) -> bool:
    standing = [trial for trial in trials if trial in rounds.times]
    if len(standing) < 2:
        return False
    leads = _leads(rounds, standing)
    leader = _fastest(rounds, list(leads))
    if leads[leader].low <= 1:
        return leads[leader].high > 1 + 2 * _CLOSE
    return any(speedup(rounds.times[leader], rounds.times[rival]).low < 1 - 2 * _CLOSE for rival in leads)
