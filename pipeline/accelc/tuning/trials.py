"""Takes a candidate as far as the starting line: built, loaded in a worker and checked."""

import math
from dataclasses import dataclass

from accelc.engines.base import Candidate
from accelc.measure.arena import Arena, Entrant, Entry
from accelc.runtime.errors import AccelcError
from accelc.tuning.builds import Build, Builder
from accelc.tuning.lanes import Lane
from accelc.workers.worker import OutOfTimeError


@dataclass(frozen=True, eq=False)
class Trial:
    lane: Lane
    build: Build
    entrant: Entrant

    @property
    def candidate(self) -> Candidate:
        return self.build.candidate

    @property
    def name(self) -> str:
        return self.lane.name(self.candidate)


@dataclass(frozen=True)
class Trials:
    builder: Builder
    arena: Arena

    def start(self, lane: Lane, candidate: Candidate, not_after: float = math.inf) -> Trial:
        build = self.builder.build(lane, candidate, not_after)
        plan, files = build.layout(device_index=lane.backend.device.index)
        entry = Entry(plan, files, lane.backend.interpreter, lane.backend.device, candidate.precision)
        try:
            entrant = self.arena.admit(entry, not_after)
        except AccelcError as error:
            if not isinstance(error, OutOfTimeError):
                self.builder.forget(lane, candidate)
            raise
        return Trial(lane, build, entrant)

    def keep_caches(self, trial: Trial) -> bool:
        """Saves what the engine tuned while it ran, for the candidate's next start. Says if there was anything."""
        if trial.build.products:
            return False
        caches = self.arena.runner(trial.entrant).save_caches(self.builder.new_folder())
        if caches:
            self.builder.keep(trial.lane, trial.candidate, caches)
        return bool(caches)
