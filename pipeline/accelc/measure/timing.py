"""Times competitors against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from accelc.runtime.errors import AccelcError
from accelc.support.timing import Timer

Key = TypeVar("Key", bound=Hashable)


Rounds = list[list[float]]
"""For each round, the seconds of each call in it."""

# An idle engine's threads spin for a while after its last call, and would steal cores from the next in turn.
_PAUSE_SECONDS = 0.06
_TURN_SECONDS = 0.12
_MOST_CALLS_A_TURN = 2000
_LONGEST_WARM_UP_SECONDS = 2.0
_SLOW_CALL_SECONDS = 0.5


def warm_up(timer: Timer) -> float:
    """Calls until the times stop falling, and gives the seconds of a steady call."""
    started = time.perf_counter()
    steady = timer(1)[0]
    while time.perf_counter() - started < _LONGEST_WARM_UP_SECONDS:
        before, steady = steady, statistics.median(timer(_calls_in(_TURN_SECONDS / 2, steady)))
        if steady > 0.9 * before:
            break
    return steady


@dataclass
class Race(Generic[Key]):
    """Competitors take turns within each round, so that times of one round can be compared.

    One that fails leaves the race, and the others go on.
    """

    timers: Mapping[Key, Timer]
    rounds: dict[Key, Rounds] = field(default_factory=dict, init=False)
    failures: dict[Key, AccelcError] = field(default_factory=dict, init=False)
    _steady: dict[Key, float] = field(default_factory=dict, init=False)
    _finished: int = field(default=0, init=False)

    def run(self, rounds: int) -> None:
        for _ in range(rounds):
            keys = [key for key in self.timers if key not in self.failures]
            # Reversing the order each round cancels a steady drift.
            for key in keys[:: -1 if self._finished % 2 else 1]:
                time.sleep(_PAUSE_SECONDS)
                try:
                    self.rounds.setdefault(key, []).append(self._turn(key))
                except AccelcError as error:
                    self.disqualify(key, error)
            self._finished += 1

    def disqualify(self, key: Key, error: AccelcError) -> None:
        self.failures[key] = error
        self.rounds.pop(key, None)

    def _turn(self, key: Key) -> list[float]:
        if key not in self._steady:
            self._steady[key] = warm_up(self.timers[key])
        steady = self._steady[key]
        waking = int(steady < _SLOW_CALL_SECONDS)  # the first call after a pause finds cold caches and parked threads
        return self.timers[key](waking + max(1 + waking, _calls_in(_TURN_SECONDS, steady)))[waking:]


def _calls_in(seconds: float, each: float) -> int:
    return max(1, min(_MOST_CALLS_A_TURN, round(seconds / max(each, 1e-7))))
