"""How much sooner two workers, each on a core of its own, finish a fixed list of trials than one; and what Dask costs.

python benchmarks/fleet.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil

from accelc.engines.base import Tweak
from accelc.fleet.credentials import write_credentials
from accelc.fleet.member import Member
from accelc.fleet.search import SharedSearch
from accelc.fleet.site import Fleet, open_fleet
from accelc.sources.export import Export
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source
from accelc.support.files import File
from accelc.support.machine import usable_processors
from accelc.targets.registry import CPU
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.tuner import Tuner

ROUNDS = 3
TWEAKS = [
    Tweak({"optimisation": level, "spinning": spinning, "io_binding": binding})
    for level in ("all", "extended", "basic")
    for spinning in (True, False)
    for binding in (True, False)
]


@contextmanager
def service(folder: Path, verb: str, address: str, core: int | None = None) -> Iterator[tuple[int, dict]]:
    """Gives the process's id, and what it announced."""
    command = [sys.executable, "-m", "accelc", "fleet", verb, address, "--credentials", folder / "keys", "--json"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"ACCELC_HOME": str(folder / f"home{core}")},
        preexec_fn=None if core is None else lambda: os.sched_setaffinity(0, [core]),
    ) as process:
        try:
            lines = []
            for line in process.stdout:
                lines.append(line)
                if line == "}\n":
                    break
            yield process.pid, json.loads("".join(lines))
        finally:
            process.kill()


def finish_the_list(fleet: Fleet, members: list[Member], export: Export) -> float:
    def work(search: SharedSearch) -> None:
        space = search.spaces[0]
        search.attempt(space, space.default, always=True)
        for tweak in TWEAKS:
            search.attempt(space, tweak.applied_to(space.default))

    with tempfile.TemporaryDirectory() as scratch, fleet.claimed(members):
        options = TuningOptions("ort", budget=3600, logs=Path(scratch, "logs"), fresh=True)
        tuner = Tuner("resnet18", export, None, Path(scratch), Logs(options.logs, fresh=True), options)
        started = time.perf_counter()
        fleet.spread(tuner, {member: member.survey(CPU, None) for member in members}, work)
        seconds = time.perf_counter() - started
        records = [json.loads(line) for log in options.logs.glob("cpu/*.jsonl") for line in log.open()]
    if [record["status"] for record in records] != ["ok"] * (len(TWEAKS) + len(members)):
        sys.exit(f"Not every trial ran once and was right: {records}")
    return seconds


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def overheads(fleet: Fleet, scheduler: psutil.Process, folder: Path) -> None:
    member, calls, megabytes = fleet.members[0], 300, 128
    (folder / "noise").write_bytes(os.urandom(megabytes << 20))
    noise = {"noise": File.at(folder / "noise")}
    with fleet.claimed([member]), member.survey(CPU, None).working[0].interpreter.start(60) as worker:
        worker.call(os.getpid)
        for what, count, work in (
            ("call", calls, lambda: [worker.call(os.getpid) for _ in range(calls)]),
            ("MB sent", megabytes, lambda: member.supply(noise)),
        ):
            clocks = [time.perf_counter, lambda: cpu_seconds(scheduler), time.process_time]
            before = [clock() for clock in clocks]
            work()
            wall, there, here = (1000 * (clock() - then) / count for clock, then in zip(clocks, before, strict=True))
            print(f"each {what}: {wall:.2f} ms; CPU time {there:.2f} ms in the scheduler, {here:.2f} ms in the caller")


def main() -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_credentials(folder / "keys")
        pid, served = stack.enter_context(service(folder, "serve", "127.0.0.1:0"))
        for core in usable_processors()[:2]:
            stack.enter_context(service(folder, "join", served["address"], core))
        export = stack.enter_context(closing(open_source("resnet18", None, SourceOptions()))).exports[0]
        fleet = stack.enter_context(open_fleet(served["address"], folder / "keys"))
        scheduler = psutil.Process(pid)
        for member in fleet.members:
            member.supply(export.graph.files)  # they travel once in a machine's life, so no round pays for them
        ratios = []
        for number in range(ROUNDS):
            before = cpu_seconds(scheduler), time.process_time()
            seconds = {n: finish_the_list(fleet, fleet.members[:n], export) for n in ((1, 2), (2, 1))[number % 2]}
            trials = 2 * len(TWEAKS) + 3
            there, here = (cpu_seconds(scheduler) - before[0]) / trials, (time.process_time() - before[1]) / trials
            ratios.append(seconds[1] / seconds[2])
            print(
                f"{len(TWEAKS)} trials: one worker {seconds[1]:.1f} s, two {seconds[2]:.1f} s, {ratios[-1]:.2f}x;"
                f" CPU time a trial {1000 * there:.0f} ms in the scheduler, {1000 * here:.0f} ms in the caller"
            )
        print(f"median: {statistics.median(ratios):.2f}x")
        overheads(fleet, scheduler, folder)


if __name__ == "__main__":
    main()
