"""One search, run by several machines of the same hardware at once.

Each machine runs the ordinary search against a baseline of its own, and passes over the candidates that another has
taken. Only speed-ups over the baseline meet in the logs, and they choose who is compared at the end, never the winner.
"""

import threading
import time
from typing import Any

from accelc.engines.base import Candidate, Share, Space
from accelc.tuning.logs import Result
from accelc.tuning.search import Search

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
    def __init__(self, claims: Claims, share: Share, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._claims = claims
        self._share = share

    def _may_measure(self, space: Space, candidate: Candidate) -> bool:
        return not self.results or space.compiler is not None or self._claims.take(candidate)

    def _try(self, space: Space, blank: Result, search_until: float, not_after: float) -> Result:
        if space.compiler is None:
            return super()._try(space, blank, search_until, not_after)
        kept = _KEPT_FOR_THE_LAST_MACHINE / self._compilers_to_come()
        seconds = (search_until - time.monotonic() - kept) / self._share[1]
        return self._search_kernels(space, blank, time.monotonic() + seconds, not_after, self._share)
