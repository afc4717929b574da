"""Times several things against each other, on a machine whose speed drifts and that other programs may be using."""

import statistics
import time
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

import numpy as np

from accelc.runtime.errors import AccelcError
from accelc.runtime.manifest import Ratio
from accelc.support.timing import Timer, Watch, is_busy

Key = TypeVar("Key", bound=Hashable)

Times = list[list[float]]
"""For each round, the seconds of each call in it."""

# An idle engine's threads spin for a while after its last call, and would steal cores from the next in turn.
_PAUSE_SECONDS = 0.06
_TURN_SECONDS = 0.12
_MOST_CALLS_A_TURN = 2000
_LONGEST_WARM_UP_SECONDS = 2.0
_SLOW_CALL_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 10.0
"""A program that is busy for this long without a break is taken to go on."""
_RESAMPLES = 2000


class Rounds(Generic[Key]):
    """Everyone takes a turn in each round, so that times of one round can be compared. One that fails is left out.

    A turn that other programs disturb is taken again once they pause, until `patience` seconds have gone on that.
    From then on such turns count, and `busy` is true. Without `patience` nothing is watched, as for another machine.
    Where a change of turn costs a long load, `alternates` is false, and each takes its turns of a run in one go.
    """

    def __init__(self, timers: Mapping[Key, Timer], patience: float | None = None, alternates: bool = True) -> None:
        self.timers = dict(timers)
        self.times: dict[Key, Times] = {}
        self.failures: dict[Key, AccelcError] = {}
        self.busy = False
        self.waited = 0.0
        self._patience, self._alternates = patience, alternates
        self._steady: dict[Key, float] = {}
        self._finished = 0

    def run(self, rounds: int) -> None:
        for turns in [1] * rounds if self._alternates else [rounds]:
            keys = [key for key in self.timers if key not in self.failures]
            # Reversing the order each round cancels a steady drift.
            for key in keys[:: -1 if self._finished % 2 else 1]:
                try:
                    self.times.setdefault(key, []).extend(self._quiet_turn(key) for _ in range(turns))
                except AccelcError as error:
                    self.disqualify(key, error)
            self._finished += 1

    def disqualify(self, key: Key, error: AccelcError) -> None:
        self.failures[key] = error
        self.times.pop(key, None)

    def speedup(self, key: Key, over: Key | None) -> Ratio | None:
        return speedup(self.times[key], self.times[over]) if key in self.times and over in self.times else None

    def _quiet_turn(self, key: Key) -> list[float]:
        time.sleep(_PAUSE_SECONDS)
        if key not in self._steady:
            self._steady[key] = warm_up(self.timers[key])
        while self._patience is not None and not self.busy:
            started, watch = time.monotonic(), Watch()
            seconds = self._turn(key)
            if not watch.was_busy():
                return seconds
            give_up = min(started + self._patience - self.waited, time.monotonic() + _LONGEST_WAIT_SECONDS)
            self.busy = not _becomes_quiet(give_up)
            self.waited += time.monotonic() - started
        return self._turn(key)

    def _turn(self, key: Key) -> list[float]:
        steady = self._steady[key]
        waking = int(steady < _SLOW_CALL_SECONDS)  # the first call after a pause finds cold caches and parked threads
        return self.timers[key](waking + max(1 + waking, _calls_in(_TURN_SECONDS, steady)))[waking:]


def warm_up(timer: Timer) -> float:
    """Calls until the times stop falling, and gives the seconds of a steady call."""
    started = time.perf_counter()
    steady = timer(1)[0]
    while time.perf_counter() - started < _LONGEST_WARM_UP_SECONDS:
        before, steady = steady, statistics.median(timer(_calls_in(_TURN_SECONDS / 2, steady)))
        if steady > 0.9 * before:
            break
    return steady


def speedup(times: Times, over: Times) -> Ratio:
    """The median of the ratios within each round that both ran, with a bootstrap interval.

    Calls in one round share the machine's mood, so the round is the unit of evidence.
    """
    ratios = np.array([np.median(theirs) / np.median(ours) for ours, theirs in zip(times, over, strict=False)])
    resampled = np.median(np.random.default_rng(0).choice(ratios, (_RESAMPLES, len(ratios))), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Ratio(rounded(np.median(ratios)), rounded(low), rounded(high))


def percentile_ms(times: Times, percent: float) -> float:
    return rounded(1000 * np.percentile(np.concatenate(times), percent))


def rounded(value: float | np.floating) -> float:
    return float(f"{value:.4g}")


def _becomes_quiet(until: float) -> bool:
    while time.monotonic() < until:
        if not is_busy(0):
            return True
    return False


def _calls_in(seconds: float, each: float) -> int:
    return max(1, min(_MOST_CALLS_A_TURN, round(seconds / max(each, 1e-7))))
