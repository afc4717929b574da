"""Spends a budget on finding each engine's best candidate.

Every engine's default goes first. A compiler's kernel search gets most of the time, and tweaks follow, for the engines
that are still in reach of the lead. Each candidate is timed against one baseline, the target's default, in alternating
rounds, so that their speed-ups can be compared although they were measured at different moments.

A vendor's compiler can take longer than the whole budget, so the time that it takes for its default does not count.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property

from accelc.engines.base import WHOLE, Candidate, KernelRecord, Share, Space, Tweak
from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.measure.trials import Trial, Trials, WrongResultError
from accelc.runtime.errors import AccelcError, reason_of
from accelc.support import progress
from accelc.support.timing import Watch, is_busy
from accelc.tuning.builds import Builder
from accelc.tuning.logs import Logs, Result, TrialKey, standing
from accelc.tuning.options import TuningOptions
from accelc.workers.worker import DeadlineError, OutOfTimeError

_OVERRUN = 0.15
"""The share of the budget past its end at which a trial under way is killed."""
_SHARE_KEPT_FOR_TWEAKS = 0.2
_PATIENCE = 5
"""So that a hang cannot cost the whole search, a trial gets half the budget, or this many times the default's time."""
_SHARE_FOR_WAITING = 0.05
"""Of the budget, how long a trial may wait for other programs to pause."""
_USUAL_BUDGET = 60.0
_SHORTEST_KERNEL_SEARCH = 15.0
_IN_REACH = 0.65
"""No tweak is expected to lift an engine that is slower than this, relative to the leader."""
_LOSS_OF_FAITH, _ALWAYS_IN_REACH = 0.05, 0.9
"""On a CPU, where tweaks gain little, each that has gained nothing raises that bound by this much, up to the second."""
_WORTH_KEEPING = 1.03
_ROUNDS = ((2, 0.6), (1, 1.0), (3, math.inf))
"""Rounds to run, and the share of the speed-up to beat that earns a candidate the next ones."""
_ONE_ROUNDS_ERROR = 0.3
"""How far off the ratio of a single round can be. A bootstrap over a few rounds does not see that."""
_SECONDS_TO_MEASURE_AGAIN = 25.0
"""What a disturbed trial gets on a quiet machine, however much of the budget is left."""
_CHECKPOINT_SECONDS = 10.0


class Search:
    def __init__(
        self, model: str, spaces: Sequence[Space], builder: Builder, trials: Trials, logs: Logs, options: TuningOptions
    ) -> None:
        self.spaces = spaces
        self.builder = builder
        self.trials = trials
        self.baseline: Trial | None = None
        """The target's default, or if that fails, the first that works. It stays loaded."""
        self.results: list[Result] = []
        """One for each candidate. Those that were skipped for lack of time are `unfinished`."""
        self.seconds = 0.0
        """Search time spent in this run."""
        self._is_watched = spaces[0].route.interpreter.is_local
        self._model = model
        self._logs = logs
        self._options = options
        self._keys = {space: TrialKey.of(space, trials.export) for space in spaces}
        self._admitted = [space for space in spaces if options.admits(*space.route.key)]
        self._compilers = [space for space in self._admitted if space.compiler]
        self._usual_seconds = 0.0
        self._compiler_seconds: dict[Space, float] = {}
        """What each slow compiler took for its default, if that was in this run."""
        self._clock = time.monotonic()

    def run(self) -> None:
        """Candidates whose results are in the logs cost nothing, so a repeated search retraces the earlier one."""
        self._attempt_default(self.spaces[0], always=True)
        others = [space for space in self._admitted if space is not self.spaces[0]]
        for space in (space for space in others if not space.compiler):
            self._attempt_default(space, always=space.default.precision != "fp32" or not self.ranking())
        reduced = {space.route.key for space in self._compilers if space.default.precision != "fp32"}
        # A generator's networks share the budget, and a single trial of one can take all of it.
        is_large = bool(self.trials.export.part and self._options.budget)
        for space in (space for space in others if space.compiler):
            # A reduced precision is always tried, and its lead means little unless fp32 had the same engine.
            self._attempt_default(space, always=is_large or space.route.key in reduced or not self.ranking("fp32"))
        for space, candidate in self._tweaks():
            mends = self.baseline is None and any(result.status == "ok" for result in self._logged(space, candidate))
            self.attempt(space, candidate, always=mends)

    def attempt(self, space: Space, candidate: Candidate, always: bool = False) -> None:
        """Adds a candidate to the results: from the logs, or by a trial if there is time or it must `always` run."""
        left = self._options.budget - self._spent()
        least = _SHORTEST_KERNEL_SEARCH if space.compiler else self._wait_for(space, candidate)
        affordable = left > max(self._usual_seconds, least) or self._is_exempt(space, candidate)
        result = self._reusable(space, candidate, affordable)
        if self._options.budget and self._was_disturbed(space, candidate) and self._is_quiet:
            result, affordable, left = None, True, max(left, min(self._options.budget, _SECONDS_TO_MEASURE_AGAIN))
        if result and result.status != "ok":  # the cause may have passed, as a lack of memory does
            reason = f"{result.reason} That was in an earlier run; --fresh tries again."
            result = None if always else replace(result, reason=reason)
        if result is None and (affordable or always) and self._may_measure(space, candidate):
            result = self._measure(space, candidate, left, always)
            # Running out of time says nothing against what an earlier run measured.
            if result.status in ("unfinished", "timeout") and self.baseline and (history := self.history(candidate)):
                result = standing(history)
        self.results.append(result or self._blank(space, candidate))

    def ranking(self, precision: str | None = None) -> list[Result]:
        """The candidates that were right and may win, the fastest first."""
        eligible = [
            result for result in self.results if result.speedup and self.space_of(result.candidate) in self._admitted
        ]
        wanted = [result for result in eligible if precision in (None, result.candidate.precision)]
        return sorted(wanted, key=lambda result: -_speed(result))

    def space_of(self, candidate: Candidate) -> Space:
        wanted = replace(candidate, rewrites=(), settings={})
        return next(space for space in self.spaces if replace(space.default, rewrites=(), settings={}) == wanted)

    def name_of(self, candidate: Candidate) -> str:
        label = next((result.label for result in self.results if result.candidate == candidate), "")
        return self.space_of(candidate).name(candidate, label)

    def best(self, space: Space) -> Result:
        """A tweak must gain enough to be worth keeping."""
        tried = [result for result in self.results if self.space_of(result.candidate) is space]
        best = tried[0] if tried else self._blank(space, space.default)
        for result in tried[1:]:
            if _speed(result) > _WORTH_KEEPING * _speed(best) and not (result.busy and best.speedup and not best.busy):
                best = result
        return best

    def history(self, candidate: Candidate) -> list[Result]:
        """A candidate's finished results, oldest first, without those that were timed against another baseline."""
        baseline = self.baseline and self.space_of(self.baseline.candidate).name(self.baseline.candidate)
        logged = self._logged(self.space_of(candidate), candidate)
        return [result for result in logged if result.status != "unfinished" and result.against in (None, baseline)]

    def timed(self, result: Result, trial: Trial, baseline: Trial, rounds: Rounds[Trial]) -> Result:
        ratio = speedup(rounds.times[trial], rounds.times[baseline])
        margin = 1 + _ONE_ROUNDS_ERROR / len(rounds.times[trial]) * (trial is not baseline)
        return replace(
            result, status="ok", speedup=ratio.value, median_ms=percentile_ms(rounds.times[trial], 50),
            interval=(round(min(ratio.low, ratio.value / margin), 4), round(max(ratio.high, ratio.value * margin), 4)),
            against=self.space_of(baseline.candidate).name(baseline.candidate), error=trial.error, label=trial.label,
            busy=result.busy or rounds.busy, date=_now(),
        )  # fmt: skip

    def patience(self, share: float) -> float | None:
        """That share of the budget, for `Rounds`. Only this machine's load can be watched."""
        return share * min(self._options.budget, 2 * _USUAL_BUDGET) if self._is_watched else None

    def _is_exempt(self, space: Space, candidate: Candidate) -> bool:
        """Only `--trial-timeout` limits a slow compiler's default, unless no search at all was asked for."""
        return space.route.compiles_slowly and candidate == space.default and self._options.budget > 0

    def _wait_for(self, space: Space, candidate: Candidate) -> float:
        """How long a slow compiler is likely to take for a tweak."""
        is_compiled = any(
            result.speedup and space.as_compiled(result.candidate) == space.as_compiled(candidate)
            for result in self.results
        )
        return 0.0 if is_compiled else self._compiler_seconds.get(space, 0.0)

    def _attempt_default(self, space: Space, always: bool) -> None:
        self.attempt(space, space.default, always)
        if space.remedy and self.results[-1].status == "wrong":
            self.attempt(space, space.remedy.applied_to(space.default), always=True)

    def _tweaks(self) -> Iterator[tuple[Space, Candidate]]:
        """Engines take turns, the fastest first."""
        for position in range(max(len(space.tweaks) for space in self._admitted)):
            for space in sorted(self._admitted, key=lambda space: -_speed(self.best(space))):
                best, ranking = self.best(space), self.ranking()
                in_reach = bool(ranking) and _speed(best) >= self._reach(space) * _speed(ranking[0])
                # A default that is merely wrong may be mended by a setting; one that cannot run will not be.
                if position < len(space.tweaks) and (in_reach or best.status == "wrong"):
                    candidate = self._tweaked(space, space.tweaks[position], best.candidate)
                    if all(candidate != result.candidate for result in self.results):
                        yield space, candidate

    def _reach(self, space: Space) -> float:
        tried = [result for result in self.results if self.space_of(result.candidate) is space]
        if space.route.target != "cpu" or not tried:
            return _IN_REACH
        fruitless = len(tried) - 1 - tried.index(self.best(space))
        return min(_ALWAYS_IN_REACH, _IN_REACH + _LOSS_OF_FAITH * fruitless)

    def _tweaked(self, space: Space, tweak: Tweak, best: Candidate) -> Candidate:
        """On top of the best so far, or as an earlier search tried it: a best that has since changed is no news."""
        logged = (result.candidate for result in self._logs.trials(self._keys[space]))
        return next((earlier for earlier in logged if tweak.applied_to(earlier) == earlier), tweak.applied_to(best))

    def _spent(self) -> float:
        results = (result for space in self._admitted for result in self._logs.trials(self._keys[space]))
        return sum(result.seconds for result in results)

    def _may_measure(self, space: Space, candidate: Candidate) -> bool:
        return True

    def _logged(self, space: Space, candidate: Candidate) -> list[Result]:
        return [result for result in self._logs.trials(self._keys[space]) if result.candidate == candidate]

    def _reusable(self, space: Space, candidate: Candidate, affordable: bool) -> Result | None:
        """A candidate's logged result, unless today's options could change it."""
        if self.baseline is None or not (history := self.history(candidate)):
            return None
        last, options = standing(history), self._options
        searched = next((result for result in reversed(history) if not result.final), last)
        tolerance = self.trials.export.main().tolerance or options.tolerance
        has_grown = self._budget_of(space) > searched.budget
        outdated = {
            "ok": affordable and has_grown and space.compiler is not None,
            # Rounding to a reduced precision depends on the weights and the data, of which the key knows nothing.
            "wrong": candidate.precision != "fp32" or (last.error is not None and last.error <= tolerance),
            "timeout": options.trial_timeout > last.trial_timeout or (affordable and has_grown),
        }
        return None if outdated.get(last.status) else last

    def _was_disturbed(self, space: Space, candidate: Candidate) -> bool:
        """A quiet final comparison makes up for a disturbed timing, but not for a disturbed search of kernels."""
        logged = [result for result in self._logged(space, candidate) if not (result.final and space.compiler)]
        searched = max((index for index, result in enumerate(logged) if not result.final), default=len(logged))
        return bool(since := logged[searched:]) and all(result.busy for result in since)

    @cached_property
    def _is_quiet(self) -> bool:
        return self._is_watched and not is_busy(seconds=1)

    def _blank(self, space: Space, candidate: Candidate) -> Result:
        limits = self._budget_of(space), self._options.trial_timeout
        return Result(self._model, candidate, "unfinished", 0.0, self._keys[space], _now(), *limits)

    def _measure(self, space: Space, candidate: Candidate, left: float, always: bool) -> Result:
        started = self._clock = time.monotonic()
        is_first = not self.results
        always = always or self._is_exempt(space, candidate)
        not_after = math.inf if always else started + left + _OVERRUN * self._options.budget
        patience = max(self._options.budget / 2, _PATIENCE * max(self._usual_seconds, self._wait_for(space, candidate)))
        is_capped = not (always or space.compiler) and started + patience < not_after
        not_after = started + patience if is_capped else not_after
        has_tweaks = any(other.tweaks for other in self._admitted)
        for_tweaks = _SHARE_KEPT_FOR_TWEAKS * min(left, _USUAL_BUDGET) if has_tweaks else 0.0
        search_seconds = (left - for_tweaks) / self._compilers_to_come() - self._usual_seconds
        self._announce(f"trying {space.name(candidate, space.label(candidate, space.compiler is not None))}")
        blank, watch = self._blank(space, candidate), Watch() if self._is_watched else None
        try:
            result = self._try(space, blank, started + search_seconds, not_after)
        except AccelcError as error:
            is_hang = is_capped and isinstance(error, OutOfTimeError)
            hang = DeadlineError(f"No answer within {patience:.3g} s.", "If it is only slow, raise --budget.")
            was_slowed = isinstance(error, DeadlineError) and watch is not None and (watch.was_busy() or is_busy())
            result = _failed(replace(blank, busy=was_slowed), hang if is_hang else error)
        if is_first:  # it runs every time, so only a search of its kernels counts towards the budget
            self._usual_seconds, self._clock = time.monotonic() - self._clock, time.monotonic()
        return self._log(result)

    def _compilers_to_come(self) -> int:
        """They share the time that is left equally."""
        done = [self.space_of(result.candidate) for result in self.results]
        return max(1, sum(space not in done for space in self._compilers))

    def _budget_of(self, space: Space) -> float:
        return self._options.budget / (max(1, len(self._compilers)) if space.compiler else 1)

    def _try(self, space: Space, blank: Result, search_until: float, not_after: float) -> Result:
        self.trials.make_room()
        blank = self._search_kernels(space, blank, search_until, not_after, WHOLE)
        return self._time(self._start(space, blank.candidate, not_after), blank, not_after)

    def _start(self, space: Space, candidate: Candidate, not_after: float) -> Trial:
        """The wait for a slow compiler is free. The start from its cache, which follows, counts like any other."""
        started, is_free = time.monotonic(), not_after == math.inf and self.builder.will_wait(space, candidate)
        trial = None
        try:
            return (trial := self.builder.start(self.trials, space, candidate, not_after))
        finally:
            if is_free:
                compiled = trial.started if trial and trial.plan.files else time.monotonic()
                self._compiler_seconds[space] = waited = compiled - started
                self._clock += waited
                self.seconds += waited

    def _search_kernels(self, space: Space, blank: Result, until: float, not_after: float, share: Share) -> Result:
        """Gives the result so far, which says whether other programs disturbed the search."""
        measured, doubtful = 0, set[str]()

        def on_record(record: KernelRecord) -> None:
            nonlocal measured, blank
            (doubtful.add if record.busy else doubtful.discard)(repr((record.kernel, record.schedule)))
            measured, blank = measured + 1, replace(blank, busy=bool(doubtful))
            if time.monotonic() - self._clock > _CHECKPOINT_SECONDS:
                self._log(blank)  # so that the time counts even if the run is killed
                self._announce(f"{space.route.engine} has measured {measured} kernel schedules")

        if space in self._compilers and blank.candidate == space.default and until > time.monotonic():
            self.builder.search_kernels(space, until, not_after, share, on_record)
            if not self.results:
                self._log(blank)
        return blank

    def _time(self, trial: Trial, blank: Result, not_after: float) -> Result:
        try:
            space, baseline = self.space_of(trial.candidate), self.baseline or trial
            # The baseline alone is compared with nothing, so nothing can mislead.
            patience = None if baseline is trial else self.patience(_SHARE_FOR_WAITING)
            alternates = not self.trials.take_turns
            pair = (baseline, trial) if alternates else (trial, baseline)  # the one that is loaded goes first
            rounds = Rounds({each: each.time for each in pair}, patience, alternates)
            to_beat = max(_speed(self.best(space)), 0.9 * max(map(_speed, self.ranking()), default=0.0))
            for count, share in _ROUNDS if alternates else _ROUNDS[:1]:
                rounds.run(1 if baseline is trial else count)
                if trial in rounds.failures:
                    raise rounds.failures[trial]
                if baseline in rounds.failures:
                    self._lose_baseline(baseline, rounds.failures[baseline])
                    baseline = trial
                ratio = speedup(rounds.times[trial], rounds.times[baseline]).value
                # Trials that take turns to be loaded get new workers, which know nothing of the deadline.
                if baseline is trial or ratio < share * to_beat or time.monotonic() > not_after:
                    break
            self.builder.keep_caches(space, trial)
            self.baseline = baseline
            baseline.runner.worker.not_after = math.inf  # it stays for the final comparison
        finally:
            if self.baseline is not trial:
                trial.close()
        return self.timed(blank, trial, baseline, rounds)

    def _lose_baseline(self, baseline: Trial, error: AccelcError) -> None:
        baseline.close()
        self.baseline = None
        for index, result in enumerate(self.results):
            if result.candidate == baseline.candidate:
                self.results[index] = self._log(_failed(result, error))

    def _log(self, result: Result) -> Result:
        """Charges the result with the time since the last one."""
        now = time.monotonic()
        result = replace(result, seconds=round(now - self._clock, 2))
        self._clock = now
        self.seconds += result.seconds
        self._logs.add_trial(result)
        return result

    def _announce(self, doing: str) -> None:
        spent, budget = self._spent(), self._options.budget
        line = self.spaces[0].route.target + (f", {spent:.0f} of {budget:.0f} s" if spent < budget else "")
        line += f": {doing}"
        for best in self.ranking()[:1]:
            line += f". Best so far: {self.name_of(best.candidate)}"
            line += f", {best.speedup:.2f}x the default" * (best.speedup != 1)
        progress.step(line)


def _speed(result: Result) -> float:
    return result.speedup or 0.0


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _failed(result: Result, error: AccelcError) -> Result:
    result = replace(result, speedup=None, median_ms=None, against=None, interval=(), reason=reason_of(error))
    if isinstance(error, WrongResultError):
        return replace(result, status="wrong", error=error.error)
    if isinstance(error, DeadlineError):
        return replace(result, status="unfinished" if isinstance(error, OutOfTimeError) else "timeout")
    return replace(result, status="failed")
