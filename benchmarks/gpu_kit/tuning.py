"""Works through a kit's candidates on all cores, the most promising first, and logs each result at once."""

import os
from collections import Counter
from dataclasses import dataclass, replace

from accelc.engines.base import KernelRecord
from accelc.engines.tvm.compiler import GpuCompiler
from accelc.runtime.errors import AccelcError, UnavailableError, reason_of
from accelc.workers.worker import OutOfTimeError

from .crew import share_out, there
from .kit import LANGUAGES, Case

_TOGETHER = 6
"""Candidates that share their inputs, their reference and their turn on the card."""
_TIMEOUT, _SOFTWARE_TIMEOUT = 45, 450


@dataclass(frozen=True)
class _Job:
    urgency: float
    case: Case
    key: str
    schedules: list


def kind_of(kit, provider, device):
    return GpuCompiler((kit.gpus[provider],), provider, device.index).kind_of(device)


def tune(kit, provider, device, precision, logs, report, not_after):
    """What the logs have already is not tried again."""
    kind, title = kind_of(kit, provider, device), f"{LANGUAGES[provider]}, {precision}"
    jobs = sorted(_jobs(kit, provider, precision, logs.kernels(kind)), key=lambda job: -job.urgency)
    total, records = sum(len(job.schedules) for job in jobs), []
    timeout = _SOFTWARE_TIMEOUT if device.software else _TIMEOUT

    def call_for(job):
        return there("trials", "try_out"), kit, job.case, provider, device, job.key, job.schedules

    while jobs:
        suspects = []
        for job, result in share_out(jobs, call_for, len(os.sched_getaffinity(0)), timeout, not_after):
            if isinstance(result, OutOfTimeError):
                continue
            if isinstance(result, UnavailableError):
                report.problem(f"{title}: {job.key}", result)
                continue
            if isinstance(result, AccelcError) and len(job.schedules) > 1:
                report.problem(f"{title}: one of {len(job.schedules)} candidates for {job.key}", result)
                suspects += [replace(job, schedules=[schedule]) for schedule in job.schedules]
                continue
            if isinstance(result, AccelcError):
                result = [KernelRecord(job.key, job.schedules[0], None, reason_of(result))]
            for record in result:
                logs.add_kernel(kind, record)
            records += result
        jobs = suspects
    _sum_up(title, total, records, report)


def _jobs(kit, provider, precision, known):
    tried = {(record.kernel, repr(record.schedule)) for record in known}
    for case in kit.cases:
        for key, menu in kit.menus.get((case, provider), {}).items():
            untried = [schedule for schedule in menu.candidates if (key, repr(schedule)) not in tried]
            if case.precision == precision and menu.share:
                tried.update((key, repr(schedule)) for schedule in untried)
                for number, start in enumerate(range(0, len(untried), _TOGETHER), start=1):
                    yield _Job(menu.share / number**2, case, key, untried[start : start + _TOGETHER])


def _sum_up(title, total, records, report):
    failed = [record for record in records if record.seconds is None]
    broken = [record for record in failed if "spills" not in record.problem]
    counts = Counter(timed=len(records) - len(failed), spilled=len(failed) - len(broken), failed=len(broken))
    report.note(f"{title}: of {total} new candidates, {', '.join(f'{n} {what}' for what, n in counts.items())}.")
    for record in broken:
        report.problem(f"{title}: {record.kernel} with {record.schedule}", record.problem)
