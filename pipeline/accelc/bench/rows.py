"""One race, from its competitors to its rows."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from accelc.bench.competitors import Competitor, Running
from accelc.bench.machines import Stand
from accelc.bench.published import published_gflops
from accelc.bench.results import Row
from accelc.bench.subjects import Subject
from accelc.measure import outcomes
from accelc.measure.peak import Peak
from accelc.measure.statistics import percentile_ms, speedup
from accelc.measure.timing import Race, Rounds
from accelc.runtime.errors import AccelcError, AccelcWarning, CheckError
from accelc.runtime.manifest import Outcome
from accelc.support import progress
from accelc.support.timing import Timer, is_busy

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 9
_LONG_RACE_SECONDS = 20.0


def race(subject: Subject, field: Sequence[Competitor], stand: Stand, blank: Row) -> list[Row]:
    """`blank` has what all the rows share."""
    heat = _Heat(subject, field, stand)
    heat.run()
    rows = {competitor: heat.row(competitor, blank) for competitor in field}
    devices: dict[object, list[Competitor]] = defaultdict(list)
    for competitor, row in rows.items():
        if row.status == "ok":
            devices[row.target, competitor.device and competitor.device.index].append(competitor)
    for timed in devices.values():
        achieved = max(rows[competitor].gflops or 0 for competitor in timed)
        peak = stand.peak(timed[-1].survey, rows[timed[0]].busy, achieved)
        rows |= {competitor: _beside_peaks(rows[competitor], peak) for competitor in timed}
    return list(rows.values())


class _Heat:
    def __init__(self, subject: Subject, field: Sequence[Competitor], stand: Stand) -> None:
        self._subject = subject
        self._field = field
        self._stand = stand
        self._running: dict[Competitor, Running] = {}
        self._timers: dict[Competitor, Timer] = {}
        self._race = Race(self._timers)
        self._memory: dict[Competitor, int | None] = {}
        self._busy = False

    def run(self) -> None:
        name = f"{self._subject.model.name}, batch {self._subject.batch}"
        for competitor in self._field:
            progress.step(f"{name}: checking {competitor.engine} ({competitor.label}) on {competitor.target}")
            self._attempt(competitor, self._start)
        self._watch_machine()
        progress.step(f"{name}: timing in alternating rounds")
        started = time.monotonic()
        self._race.run(_FEWEST_ROUNDS)
        if time.monotonic() - started < _LONG_RACE_SECONDS:
            self._race.run(_MOST_ROUNDS - _FEWEST_ROUNDS)
        for competitor in list(self._race.rounds):
            self._attempt(competitor, self._finish)
        self._watch_machine()

    def row(self, competitor: Competitor, blank: Row) -> Row:
        running = self._running.get(competitor)
        device = (running and running.device) or competitor.device
        row = replace(
            blank, **vars(self._outcome(competitor)),
            target=competitor.target, precision=competitor.precision, role=competitor.role,
            device=device.label if device else None, software=bool(device and device.software),
            driver=device.driver or None if device else None, versions=device.versions if device else {},
        )  # fmt: skip
        if (rounds := self._race.rounds.get(competitor)) is None:
            return row
        native = self._find(lambda other: other.role == "framework" and other.survey is competitor.survey)
        on_cpu = self._find(lambda other: other.target == "cpu" and other.precision in (competitor.precision, "fp32"))
        is_gpu, memory = competitor.target != "cpu", self._memory[competitor]
        work, milliseconds = self._subject.work, percentile_ms(rounds, 50)
        return replace(
            row,
            busy=self._busy,
            calls=sum(map(len, rounds)),
            noise=_noise(rounds),
            samples_per_second=_rounded(1000 * row.batch / milliseconds),
            over_native=speedup(rounds, native) if native and is_gpu else None,
            over_cpu=speedup(rounds, on_cpu) if on_cpu and is_gpu else None,
            peak_memory_mb=round(memory / 1e6, 1) if memory else None,
            flops=work.flops if work else None,
            bytes=work.bytes if work else None,
            gflops=_rounded(work.flops / milliseconds / 1e6) if work and work.flops else None,
        )

    def _start(self, competitor: Competitor) -> None:
        self._running[competitor] = competitor.start()
        self._timers[competitor] = self._running[competitor].timer

    def _finish(self, competitor: Competitor) -> None:
        running = self._running[competitor]
        self._memory[competitor] = running.peak_memory()
        if running.entrant:
            running.entrant.arena.check_again(running.entrant)

    def _attempt(self, competitor: Competitor, action: Callable[[Competitor], None]) -> None:
        try:
            action(competitor)
        except AccelcError as error:
            self._race.disqualify(competitor, error)

    def _watch_machine(self) -> None:
        if self._stand.is_here and self._timers and not self._busy and is_busy():
            self._busy = True
            message = "This machine is busy: other programs are using the processor, so times are slower and less sure."
            warnings.warn(message, AccelcWarning, stacklevel=2)

    def _find(self, fits: Callable[[Competitor], bool]) -> Rounds | None:
        """The rounds of the fastest that fits."""
        found = [rounds for competitor, rounds in self._race.rounds.items() if fits(competitor)]
        return min(found, key=lambda rounds: percentile_ms(rounds, 50), default=None)

    def _outcome(self, competitor: Competitor) -> Outcome:
        names = competitor.engine, competitor.provider, competitor.label
        if competitor in self._race.failures:
            error = self._race.failures[competitor]
            outcome = outcomes.stopped(*names, error)
            return replace(outcome, status="wrong") if isinstance(error, CheckError) else outcome
        rounds, running = self._race.rounds[competitor], self._running[competitor]
        framework = self._find(lambda other: (other.role, other.target) == ("framework", "cpu"))
        if (entrant := running.entrant) is None:
            return replace(
                outcomes.of_framework(competitor.engine, rounds), provider=competitor.provider,
                over_framework=speedup(rounds, framework) if framework else None, cpu_nodes=running.cpu_nodes,
            )  # fmt: skip
        first = next(other for other in self._field if other.role == "default" and other.survey is competitor.survey)
        return outcomes.finished(entrant, competitor.label, rounds, framework, self._race.rounds.get(first))


def _beside_peaks(row: Row, peak: Peak | None) -> Row:
    published = published_gflops(row.device or "")
    return replace(
        row,
        peak_gflops=peak.gflops if peak else None,
        peak_gigabytes_per_second=peak.gigabytes_per_second if peak else None,
        published_gflops=published,
        share_of_peak=_rounded(row.gflops / peak.gflops) if row.gflops and peak else None,
        share_of_published=_rounded(row.gflops / published) if row.gflops and published else None,
    )


def _noise(rounds: Rounds) -> float:
    medians = [np.median(seconds) for seconds in rounds]
    low, middle, high = np.percentile(medians, [10, 50, 90])
    return round(float((high - low) / 2 / middle), 4)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
