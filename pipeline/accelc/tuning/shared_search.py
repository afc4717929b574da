"""One search, run by several machines of the same hardware at once.

Each machine runs the ordinary search against an anchor of its own, and passes over the candidates that another has
taken. Only speed-ups over the anchor meet in the logs, and they choose the finalists, never the winner.
"""

import threading
import time
from collections.abc import Sequence

from accelc.engines.base import Candidate, Share
from accelc.tuning.lanes import Lane
from accelc.tuning.logs import Logs, TrialRecord
from accelc.tuning.options import TuningOptions
from accelc.tuning.search import Search
from accelc.tuning.trials import Trials

_KEPT_FOR_THE_LAST_MACHINE = 25.0
"""Seconds of the budget in which one machine puts the shares of a kernel search together, and times the result."""


class Claims:
    def __init__(self) -> None:
        self._taken: list[Candidate] = []
        self._lock = threading.Lock()

    def take(self, candidate: Candidate) -> bool:
        with self._lock:
            if candidate in self._taken:
                return False
            self._taken.append(candidate)
            return True


class SharedSearch(Search):
    def __init__(
        self, model: str, lanes: Sequence[Lane], trials: Trials, logs: Logs, options: TuningOptions,
        claims: Claims, share: Share,
    ) -> None:  # fmt: skip
        super().__init__(model, lanes, trials, logs, options)
        self._claims = claims
        self._share = share

    def _may_measure(self, lane: Lane, candidate: Candidate) -> bool:
        return not self.results or lane.space.compiler is not None or self._claims.take(candidate)

    def _trial(self, lane: Lane, blank: TrialRecord, search_until: float, not_after: float) -> TrialRecord:
        if lane.space.compiler is None:
            return super()._trial(lane, blank, search_until, not_after)
        kept = _KEPT_FOR_THE_LAST_MACHINE / self._compilers_to_come()
        seconds = (search_until - time.monotonic() - kept) / self._share[1]
        self._search_kernels(lane, blank, time.monotonic() + seconds, not_after, self._share)
        return blank
