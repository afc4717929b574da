"""Times the pending rows of one case against each other, and fills them in."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from accelc.bench.machines import BenchMachine
from accelc.bench.peers import Framework
from accelc.bench.pending import PendingRow, peak_memory_of
from accelc.bench.published import published_gflops
from accelc.bench.results import Row
from accelc.bench.subjects import Subject
from accelc.measure.peak import Peak
from accelc.measure.rounds import Rounds, Times, percentile_ms, rounded
from accelc.measure.trials import Trial, outcome_of
from accelc.runtime.errors import AccelcError, AccelcWarning
from accelc.support import progress
from accelc.support.timing import BUSY

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 9
_LONG_CASE_SECONDS = 20.0
_PATIENCE_SECONDS = 5.0


def measure_rows(subject: Subject, pending: Sequence[PendingRow], machine: BenchMachine, blank: Row) -> list[Row]:
    """`blank` has what all the rows share."""
    measurement = _Measurement(subject, pending)
    measurement.run()
    rows = {each: measurement.row(each, blank) for each in pending}
    devices: dict[object, list[PendingRow]] = defaultdict(list)
    for each, row in rows.items():
        if row.status == "ok":
            devices[row.target, each.device and each.device.index].append(each)
    for timed in devices.values():
        achieved = max(rows[each].gflops or 0 for each in timed)
        peak = machine.peak(timed[-1].survey, rows[timed[0]].busy, achieved)
        rows |= {each: _beside_peaks(rows[each], peak) for each in timed}
    return list(rows.values())


class _Measurement:
    def __init__(self, subject: Subject, pending: Sequence[PendingRow]) -> None:
        self._subject = subject
        self._pending = pending
        self._started: dict[PendingRow, Trial | Framework] = {}
        is_local = all(route.interpreter.is_local for each in pending for route in each.survey.routes)
        self._rounds: Rounds[PendingRow] = Rounds({}, _PATIENCE_SECONDS if is_local else None)
        self._memory: dict[PendingRow, int | None] = {}

    def run(self) -> None:
        name = f"{self._subject.model.name}, batch {self._subject.batch}"
        for pending in self._pending:
            progress.step(f"{name}: checking {pending.engine} ({pending.label}) on {pending.target}")
            self._attempt(pending, self._start)
        progress.step(f"{name}: timing in alternating rounds")
        started = time.monotonic()
        self._rounds.run(_FEWEST_ROUNDS)
        if time.monotonic() - started - self._rounds.waited < _LONG_CASE_SECONDS:
            self._rounds.run(_MOST_ROUNDS - _FEWEST_ROUNDS)
        for pending in list(self._rounds.times):
            self._attempt(pending, self._finish)
        if self._rounds.busy:
            warnings.warn(BUSY, AccelcWarning, stacklevel=2)

    def row(self, pending: PendingRow, blank: Row) -> Row:
        rounds, started = self._rounds, self._started.get(pending)
        framework = self._fastest(lambda other: (other.role, other.target) == ("framework", "cpu"))
        names, device = (pending.engine, pending.provider, pending.label), pending.device
        if isinstance(started, Trial):
            first = next(other for other in self._pending if other.role == "default" and other.survey is pending.survey)
            outcome = started.described(outcome_of(rounds, pending, (*names[:2], started.label), framework, first))
        else:
            outcome = outcome_of(rounds, pending, names, framework, None)
            if started:
                outcome, device = replace(outcome, cpu_nodes=started.cpu_nodes), started.device
        row = replace(
            blank, **vars(outcome), target=pending.target, precision=pending.precision, role=pending.role,
            device=device.label if device else None, software=bool(device and device.software),
            driver=device.driver or None if device else None, versions=device.versions if device else {},
        )  # fmt: skip
        if (times := rounds.times.get(pending)) is None:
            return row
        native = self._fastest(lambda other: other.role == "framework" and other.survey is pending.survey)
        on_cpu = self._fastest(lambda other: other.target == "cpu" and other.precision in (pending.precision, "fp32"))
        is_gpu, memory = pending.target != "cpu", self._memory[pending]
        work, milliseconds = self._subject.work, percentile_ms(times, 50)
        return replace(
            row,
            busy=rounds.busy,
            calls=sum(map(len, times)),
            noise=_noise(times),
            samples_per_second=rounded(1000 * row.batch / milliseconds),
            over_native=rounds.speedup(pending, native) if is_gpu else None,
            over_cpu=rounds.speedup(pending, on_cpu) if is_gpu else None,
            peak_memory_mb=round(memory / 1e6, 1) if memory else None,
            flops=work.flops if work else None,
            bytes=work.bytes if work else None,
            gflops=rounded(work.flops / milliseconds / 1e6) if work and work.flops else None,
        )

    def _start(self, pending: PendingRow) -> None:
        self._started[pending] = pending.start()
        self._rounds.timers[pending] = self._started[pending].time

    def _finish(self, pending: PendingRow) -> None:
        self._memory[pending] = peak_memory_of(started := self._started[pending])
        if isinstance(started, Trial):
            started.check()

    def _attempt(self, pending: PendingRow, action: Callable[[PendingRow], None]) -> None:
        try:
            action(pending)
        except AccelcError as error:
            self._rounds.disqualify(pending, error)

    def _fastest(self, fits: Callable[[PendingRow], bool]) -> PendingRow | None:
        times = self._rounds.times
        return min(filter(fits, times), key=lambda pending: percentile_ms(times[pending], 50), default=None)


def _beside_peaks(row: Row, peak: Peak | None) -> Row:
    published = published_gflops(row.device or "")
    return replace(
        row,
        peak_gflops=peak.gflops if peak else None,
        peak_gigabytes_per_second=peak.gigabytes_per_second if peak else None,
        published_gflops=published,
        share_of_peak=rounded(row.gflops / peak.gflops) if row.gflops and peak else None,
        share_of_published=rounded(row.gflops / published) if row.gflops and published else None,
    )


def _noise(times: Times) -> float:
    medians = [np.median(seconds) for seconds in times]
    low, middle, high = np.percentile(medians, [10, 50, 90])
    return round(float((high - low) / 2 / middle), 4)
