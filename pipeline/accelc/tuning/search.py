"""Spends a budget on finding the candidates that deserve a place in the final race.

Every engine's default goes first. A compiler's kernel search gets most of the time, and tweaks follow, for the engines
that are still in reach of the lead. Each candidate is timed against one anchor, the target's default, in alternating
rounds, so that their speed-ups can be compared although they were measured at different moments.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from accelc.engines.base import WHOLE, Candidate, Share
from accelc.measure.arena import WrongResultError
from accelc.measure.statistics import percentile_ms, speedup
from accelc.measure.timing import Race
from accelc.runtime.errors import AccelcError
from accelc.support import progress
from accelc.tuning.lanes import Lane
from accelc.tuning.logs import Logs, TrialRecord
from accelc.tuning.options import TuningOptions
from accelc.tuning.trials import Trial, Trials
from accelc.workers.worker import DeadlineError, OutOfTimeError

_OVERRUN = 0.15
"""The share of the budget past its end at which a trial under way is killed."""
_SHARE_KEPT_FOR_TWEAKS = 0.2
_PATIENCE = 5
"""So that a hang cannot cost the whole search, a trial gets half the budget, or this many times the default's time."""
_USUAL_BUDGET = 60.0
_SHORTEST_KERNEL_SEARCH = 15.0
_IN_REACH = 0.65
"""No tweak is expected to lift an engine that is slower than this, relative to the leader."""
_WORTH_KEEPING = 1.03
_ROUNDS = ((1, 0.6), (2, 1.0), (3, math.inf))
"""Rounds to run, and the share of the speed-up to beat that earns a candidate the next ones."""
_CHECKPOINT_SECONDS = 10.0


@dataclass(frozen=True)
class Result:
    lane: Lane
    candidate: Candidate
    record: TrialRecord | None
    """None if it was skipped for lack of time."""

    @property
    def speedup(self) -> float:
        return (self.record and self.record.speedup) or 0.0


class Search:
    def __init__(self, model: str, lanes: Sequence[Lane], trials: Trials, logs: Logs, options: TuningOptions) -> None:
        self.anchor: Trial | None = None
        self.results: list[Result] = []
        self.seconds = 0.0
        """Search time spent in this run."""
        self._model = model
        self.baseline = lanes[0]
        self._lanes = [lane for lane in lanes if options.admits(lane.key.engine, lane.key.provider)]
        self._compilers = [lane for lane in self._lanes if lane.space.compiler]
        self._trials = trials
        self._logs = logs
        self._options = options
        self._usual_seconds = 0.0
        self._clock = time.monotonic()

    def run(self) -> None:
        """Candidates whose results are in the logs cost nothing, so a repeated search retraces the earlier one."""
        self.attempt(self.baseline, self.baseline.space.default, always=True)
        for lane in self._lanes:
            if lane is not self.baseline and not lane.space.compiler:
                self._attempt_default(lane, always=lane.key.precision != "fp32" or not self.ranking())
        for lane in self._compilers:
            # A narrower precision is always tried, and its lead means little unless fp32 had the same engine.
            self._attempt_default(lane, always=len(self._compilers) > 1 or not self.ranking("fp32"))
        for lane, candidate in self._tweaks():
            mends = self.anchor is None and any(record.status == "ok" for record in self._records(lane, candidate))
            self.attempt(lane, candidate, always=mends)

    def ranking(self, precision: str | None = None) -> list[Result]:
        """The candidates that were right and may win, the fastest first."""
        eligible = [result for result in self.results if result.speedup and result.lane in self._lanes]
        wanted = [result for result in eligible if precision in (None, result.candidate.precision)]
        return sorted(wanted, key=lambda result: -result.speedup)

    def _attempt_default(self, lane: Lane, always: bool) -> None:
        self.attempt(lane, lane.space.default, always)
        if lane.space.remedy and (record := self.results[-1].record) and record.status == "wrong":
            self.attempt(lane, lane.space.remedy.applied_to(lane.space.default), always=True)

    def _tweaks(self) -> Iterator[tuple[Lane, Candidate]]:
        """Engines take turns, the fastest first. Each tweak applies to the best of its lane at that moment."""
        for position in range(max(len(lane.space.tweaks) for lane in self._lanes)):
            for lane in sorted(self._lanes, key=lambda lane: -self._best(lane).speedup):
                best, ranking = self._best(lane), self.ranking()
                # A default that is merely wrong may be mended by a setting; one that cannot run will not be.
                mendable = best.record is not None and best.record.status == "wrong"
                in_reach = bool(ranking) and best.speedup >= _IN_REACH * ranking[0].speedup
                if position < len(lane.space.tweaks) and (in_reach or mendable):
                    candidate = lane.space.tweaks[position].applied_to(best.candidate)
                    if all(candidate != result.candidate for result in self.results):
                        yield lane, candidate

    def _best(self, lane: Lane) -> Result:
        tried = [result for result in self.results if result.lane is lane]
        best = tried[0] if tried else Result(lane, lane.space.default, None)
        for result in tried[1:]:
            if result.speedup > _WORTH_KEEPING * best.speedup:
                best = result
        return best

    def _spent(self) -> float:
        return sum(record.seconds for lane in self._lanes for record in self._logs.trials(lane.key))

    def attempt(self, lane: Lane, candidate: Candidate, always: bool = False) -> None:
        """Adds a candidate to the results: from the logs, or by a trial if there is time or it must `always` run."""
        left = self._options.budget - self._spent()
        affordable = left > max(self._usual_seconds, _SHORTEST_KERNEL_SEARCH if lane.space.compiler else 0.0)
        record = self._logged(lane, candidate, affordable)
        if record and record.status != "ok":  # the cause may have passed, as a lack of memory does
            reason = f"{record.reason} That was in an earlier run; --fresh tries again."
            record = None if always else replace(record, reason=reason)
        if record is None and (affordable or always) and self._may_measure(lane, candidate):
            record = self._measure(lane, candidate, left, always)
        self.results.append(Result(lane, candidate, record if record and record.status != "unfinished" else None))

    def _may_measure(self, lane: Lane, candidate: Candidate) -> bool:
        return True

    def _records(self, lane: Lane, candidate: Candidate) -> list[TrialRecord]:
        return [record for record in self._logs.trials(lane.key) if record.candidate == candidate]

    def _logged(self, lane: Lane, candidate: Candidate, affordable: bool) -> TrialRecord | None:
        """The last result for a candidate, unless today's options could change it."""
        if self.anchor is None:
            return None
        options = self._options
        records = [
            record
            for record in self._records(lane, candidate)
            if record.status != "unfinished" and record.against in (None, self.anchor.name)
        ]
        if not records:
            return None
        last, budget = records[-1], self._budget_of(lane)
        outdated = {
            "ok": affordable and lane.space.compiler is not None and budget > last.budget,
            # Rounding to a narrower precision depends on the weights and the data, of which the key knows nothing.
            "wrong": candidate.precision != "fp32" or (last.error is not None and last.error <= options.tolerance),
            "timeout": options.trial_timeout > last.trial_timeout or (affordable and budget > last.budget),
        }
        return None if outdated.get(last.status) else last

    def _measure(self, lane: Lane, candidate: Candidate, left: float, always: bool) -> TrialRecord:
        started = self._clock = time.monotonic()
        is_baseline = not self.results
        not_after = math.inf if always else started + left + _OVERRUN * self._options.budget
        patience = max(self._options.budget / 2, _PATIENCE * self._usual_seconds)
        is_capped = not (always or lane.space.compiler) and started + patience < not_after
        not_after = started + patience if is_capped else not_after
        now = datetime.now(UTC).isoformat(timespec="seconds")
        blank = TrialRecord(
            self._model, candidate, "unfinished", 0.0, lane.key, now, self._budget_of(lane), self._options.trial_timeout
        )
        has_tweaks = any(other.space.tweaks for other in self._lanes)
        for_tweaks = _SHARE_KEPT_FOR_TWEAKS * min(left, _USUAL_BUDGET) if has_tweaks else 0.0
        search_seconds = (left - for_tweaks) / self._compilers_to_come() - self._usual_seconds
        self._announce(f"trying {lane.name(candidate)}")
        try:
            record = self._trial(lane, blank, started + search_seconds, not_after)
        except AccelcError as error:
            is_hang = is_capped and isinstance(error, OutOfTimeError)
            hang = DeadlineError(f"No answer within {patience:.3g} s.", "If it is only slow, raise --budget.")
            record = _failed(blank, hang if is_hang else error)
        if is_baseline:  # it runs every time, outside the budget
            self._usual_seconds, self._clock = time.monotonic() - started, time.monotonic()
        return self._log(record)

    def _compilers_to_come(self) -> int:
        """They share the time that is left equally."""
        done = [result.lane for result in self.results]
        return max(1, sum(lane not in done for lane in self._compilers))

    def _budget_of(self, lane: Lane) -> float:
        return self._options.budget / (len(self._compilers) if lane.space.compiler else 1)

    def _trial(self, lane: Lane, blank: TrialRecord, search_until: float, not_after: float) -> TrialRecord:
        self._search_kernels(lane, blank, search_until, not_after, WHOLE)
        return self._time(self._trials.start(lane, blank.candidate, not_after), blank, not_after)

    def _search_kernels(self, lane: Lane, blank: TrialRecord, until: float, not_after: float, share: Share) -> None:
        measured = 0

        def on_record() -> None:
            nonlocal measured
            measured += 1
            if time.monotonic() - self._clock > _CHECKPOINT_SECONDS:
                self._log(blank)  # so that the time counts even if the run is killed
                self._announce(f"{lane.key.engine} has measured {measured} kernel schedules")

        if lane.space.compiler and blank.candidate == lane.space.default and until > time.monotonic():
            self._trials.builder.search_kernels(lane, lane.space.compiler, until, not_after, share, on_record)

    def _time(self, trial: Trial, blank: TrialRecord, not_after: float) -> TrialRecord:
        arena = self._trials.arena
        try:
            anchor = self.anchor or trial
            race = Race({entry: entry.entrant.time for entry in (anchor, trial)})
            to_beat = max(self._best(trial.lane).speedup, 0.9 * max((r.speedup for r in self.ranking()), default=0.0))
            for rounds, share in _ROUNDS:
                race.run(rounds)
                if trial in race.failures:
                    raise race.failures[trial]
                if anchor in race.failures:
                    self._lose_anchor(anchor, race.failures[anchor])
                    anchor = trial
                ratio = speedup(race.rounds[trial], race.rounds[anchor]).value
                # Competitors that take turns to be loaded get new workers, which know nothing of the deadline.
                if anchor is trial or ratio < share * to_beat or time.monotonic() > not_after:
                    break
            self._trials.keep_caches(trial)
            self.anchor = anchor
            arena.runner(anchor.entrant).worker.not_after = math.inf  # it stays for the final race
        finally:
            if self.anchor is not trial:
                arena.dismiss(trial.entrant)
        median = percentile_ms(race.rounds[trial], 50)
        return replace(
            blank, status="ok", speedup=ratio, median_ms=median, against=anchor.name, error=trial.entrant.error
        )

    def _lose_anchor(self, anchor: Trial, error: AccelcError) -> None:
        self._trials.arena.dismiss(anchor.entrant)
        self.anchor = None
        for index, result in enumerate(self.results):
            if result.candidate == anchor.candidate and result.record:
                self.results[index] = replace(result, record=self._log(_failed(result.record, error)))

    def _log(self, record: TrialRecord) -> TrialRecord:
        """Charges the record with the time since the last one."""
        now = time.monotonic()
        record = replace(record, seconds=round(now - self._clock, 2))
        self._clock = now
        self.seconds += record.seconds
        self._logs.add_trial(record)
        return record

    def _announce(self, doing: str) -> None:
        line = f"{self.baseline.key.target}, {self._spent():.0f} of {self._options.budget:.0f} s: {doing}"
        if (ranking := self.ranking()) and (best := ranking[0]).record:
            line += f". Best so far: {best.lane.name(best.candidate)}, {best.record.median_ms:.3g} ms"
        progress.step(line)


def _failed(record: TrialRecord, error: AccelcError) -> TrialRecord:
    record = replace(record, speedup=None, median_ms=None, against=None, reason=" ".join(str(error).splitlines()))
    if isinstance(error, WrongResultError):
        return replace(record, status="wrong", error=error.error)
    if isinstance(error, DeadlineError):
        return replace(record, status="unfinished" if isinstance(error, OutOfTimeError) else "timeout")
    return replace(record, status="failed")
