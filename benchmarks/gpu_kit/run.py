"""Checks, tunes and times accelc's kernels, and writes a report and kernel logs into a folder.

The most valuable figures come first. A second run into the same folder goes on from its logs.
"""

import argparse
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from accelc.engines.tvm.gpu import Gpu
from accelc.runtime.devices import cpu_name, usable_cores
from accelc.runtime.runners.tvm_gpu import GpuRunner
from accelc.tuning.logs import Logs
from accelc.workers.worker import Worker

from .contest import Contests
from .crew import there
from .kit import LANGUAGES, MODELS, load
from .report import Report
from .sanitizer import TOOLS, sanitize
from .tuning import kind_of, tune

_PARTS = ("fp32", "cpu", "sanitizer", "fp16")
_TUNING = {("fp32", "cuda"): 0.2, ("fp32", "vulkan"): 0.13, ("fp16", "cuda"): 0.08, ("fp16", "vulkan"): 0.04}
_SANITIZING = 0.04
"""Shares of the whole time, like those for tuning."""
_GRACE_SECONDS, _PROBE_SECONDS = 15, 120


def main(folder, started):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="FOLDER")
    parser.add_argument("--seconds", type=float, default=550, help=f"it ends at most {_GRACE_SECONDS} after these")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="in this order")
    parser.add_argument("--providers", nargs="+", choices=LANGUAGES, default=list(LANGUAGES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    report = Report(given.out, started)
    watchdog = threading.Timer(started + given.seconds + _GRACE_SECONDS - time.monotonic(), _give_up, [report])
    watchdog.daemon = True
    watchdog.start()
    with report.attempt("the run"):
        kit = replace(load(folder / "kit.xz"), folder=folder).only(given.models)
        _Run(kit, given, report, started + given.seconds).do()
    print(f"\n{report.text()}", flush=True)
    return int(bool(report.problems))


def _give_up(report):
    """A process that hangs inside a driver may not even be killed."""
    try:
        report.problem("the run", "It did not end by its deadline.")
        print(f"\n{report.text()}", flush=True)
    finally:
        os._exit(1)


class _Run:
    def __init__(self, kit, given, report, deadline):
        self._kit, self._given, self._report, self._deadline = kit, given, report, deadline
        self._logs, self._devices = Logs(given.out), {}
        # PyTorch can take half a minute to load from a cold disk, which the tuning need not wait for.
        self._torch = ThreadPoolExecutor(1).submit(self._ask, there("peer", "find_device"), not kit.small)

    def do(self):
        for problem in self._kit.problems:
            self._report.problem("making the kit", problem)
        self._report.note(f"{cpu_name()}: {len(os.sched_getaffinity(0))} processors on {usable_cores()} cores.")
        for provider in self._given.providers:
            with self._report.attempt(LANGUAGES[provider]):
                device = self._devices[provider] = self._ask(GpuRunner.devices, provider)[0]
                self._report.note(f"{LANGUAGES[provider]}: {device.label}, {device.driver}.")
                if (assumed := self._kit.gpus[provider]) != (
                    real := replace(Gpu.of(device.gpu), threads=assumed.threads)
                ):
                    self._report.note(f"Its default schedules are those for {assumed}, though it is {real}.")
        skipped = []
        for title, step in (pair for part in self._given.parts for pair in self._steps(part)):
            if time.monotonic() >= self._deadline:
                skipped.append(title)
                continue
            with self._report.attempt(title):
                step()
        if skipped:
            self._report.note(f"No time was left for: {'; '.join(skipped)}.")

    def _steps(self, part):
        if part == "cpu":
            return [(f"{case} on the CPU", partial(self._on_cpu, case)) for case in self._kit.processors]
        if part == "sanitizer":
            return [(tool, partial(self._sanitize, tool)) for tool in TOOLS if "cuda" in self._devices]
        cases = [case for case in self._kit.cases if case.precision == part and self._devices]
        tuning = [(f"tuning {LANGUAGES[each]} in {part}", partial(self._tune, each, part)) for each in self._devices]
        return tuning * bool(cases) + [(str(case), partial(self._on_gpu, case)) for case in cases]

    def _tune(self, provider, precision):
        not_after = self._after(_TUNING[precision, provider])
        tune(self._kit, provider, self._devices[provider], precision, self._logs, self._report, not_after)

    def _on_gpu(self, case):
        self._contests.on_gpu(case, {each: (device, self._records(each)) for each, device in self._devices.items()})

    def _on_cpu(self, case):
        self._contests.on_cpu(case)

    def _sanitize(self, tool):
        not_after = self._after(_SANITIZING)
        self._report.note(sanitize(tool, self._kit, self._devices["cuda"], self._records("cuda"), not_after))

    @cached_property
    def _contests(self):
        device, description = self._torch.result()
        self._report.is_from_a_gpu = device == "cuda" and not any(each.software for each in self._devices.values())
        self._report.note(f"{description}.")
        return Contests(self._kit, device, self._report, self._deadline)

    def _records(self, provider):
        return self._logs.kernels(kind_of(self._kit, provider, self._devices[provider]))

    def _after(self, share):
        return min(self._deadline, time.monotonic() + share * self._given.seconds)

    def _ask(self, function, *arguments):
        with Worker(timeout=_PROBE_SECONDS, not_after=self._deadline) as worker:
            return worker.call(function, *arguments)
