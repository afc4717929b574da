"""Models how accelc's own kernels would scale to more cores than this machine has. It is a model, and no measurement.

Each model is compiled for so many threads, with default schedules. Every task is timed on one core, in the program's
order. The pool's dealing and taking are then played out, and each phase pays for a barrier, measured on two threads.

python benchmarks/cores.py resnet mobilenet artifacts/mine/model.onnx [--cores 2 8 16] [--batch N] [--phases]
"""

import argparse
import ctypes
import heapq
import tempfile
import time
from collections import Counter, deque
from functools import partial
from pathlib import Path

import numpy as np

import accelc
from accelc.engines.base import Candidate
from accelc.engines.tvm.compiler import CpuCompiler
from accelc.runtime.files import read_samples
from accelc.runtime.kernels.pool import Phases, Pool, allocate
from accelc.runtime.runner import Plan
from accelc.runtime.runners.tvm import TvmRunner
from accelc.support.timing import time_calls

_TASK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
_NOTHING = ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value
_ROUNDS, _RUNS = 5, 4


def compiled(graph: Path, threads: int, folder: Path) -> TvmRunner:
    folder.mkdir()
    files = CpuCompiler().build(graph, Candidate("cpu", "tvm", "llvm", settings={"threads": threads}), (), folder).files
    paths = {role: str(path.relative_to(graph.parent)) for role, path in files.items()}
    return TvmRunner(graph.parent, Plan("tvm", "llvm", graph.name, settings={"threads": threads}, files=paths))


def task_seconds(runner: TvmRunner, feeds: dict) -> list[np.ndarray]:
    """For each phase, its tasks' lower quartiles, less the cost of a call from Python."""
    with runner._set_up(feeds, np.empty) as (_, desk, sized, _outputs):
        own, phases = allocate(sized.workspace), desk.phases._words[1:].tolist()
        calls = [(_TASK(code), table, task) for code, tasks, table in phases for task in range(tasks)]
        calls += [(_TASK(_NOTHING), 0, 0)] * 100
        clock, workspace, runs = time.perf_counter, own.ctypes.data, []
        for _ in range(_RUNS):
            runs.append(marks := [clock()])
            for function, table, task in calls:
                function(table, task, workspace)
                marks.append(clock())
    seconds = np.quantile(np.diff(runs), 0.25, axis=0)
    return np.split((seconds[:-100] - np.median(seconds[-100:])).clip(0), np.cumsum(sized.tasks)[:-1])


def barrier_seconds(runner: TvmRunner) -> float:
    """Of a phase of two short tasks on two threads, beyond those tasks."""
    pause = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
    phases, times = Phases([pause] * 20_000, [0] * 20_000, 1), []
    for threads in (1, 2):
        pool, phases.tasks[:] = Pool(runner._code, threads), threads
        times.append(np.median(time_calls(partial(pool.run, phases, 0), 9)) / len(phases.tasks))
    return times[1] - times[0]


def phase_seconds(tasks: np.ndarray, cores: int, barrier: float) -> float:
    """The threads' reports reach the leader one after another, so the barrier is taken to grow with their number."""
    engaged = max(1, min(cores, len(tasks)))
    shares = [deque(share) for share in np.array_split(tasks, engaged)]
    free, end = [(0.0, thread) for thread in range(engaged)], 0.0
    while free:
        end, thread = heapq.heappop(free)
        if share := next(filter(None, shares[thread:] + shares[:thread]), None):
            heapq.heappush(free, (end + share.popleft(), thread))
    return end + barrier * engaged / 2 * (engaged > 1)


def report(name: str, graph: Path, feeds: dict, counts: list[int], shows_phases: bool) -> str:
    cells = []
    with tempfile.TemporaryDirectory(dir=graph.parent) as scratch:
        single = compiled(graph, 1, Path(scratch, "1"))
        barrier = barrier_seconds(single)
        for cores in counts:
            runner = compiled(graph, cores, Path(scratch, str(cores)))
            rounds = [(task_seconds(single, feeds), task_seconds(runner, feeds)) for _ in range(_ROUNDS)]
            own, phases = (
                [np.median(tasks, axis=0) for tasks in zip(*each, strict=True)] for each in zip(*rounds, strict=True)
            )
            alone = sum(map(np.sum, own))
            spans = [phase_seconds(tasks, cores, barrier) for tasks in phases]
            cells.append(f"{cores}: {1e3 * sum(spans):.2f} ms, {alone / cores / sum(spans):.0%}")
            if cores == 2:
                cells[-1] += f" (measured {1e3 * np.quantile(time_calls(partial(runner.run, feeds), 40), 0.25):.2f})"
            if shows_phases:
                print(
                    f"{name} on {cores}: the tasks sum to {sum(map(np.sum, phases)) / alone:.2f} of one thread's time"
                )
                _print_losses(runner, phases, spans, cores)
            runner.close()
    return f"| {name} | 1: {1e3 * alone:.2f} ms | {' | '.join(cells)} | barrier {1e6 * barrier:.2f} µs"


def _print_losses(runner: TvmRunner, phases: list[np.ndarray], spans: list[float], cores: int) -> None:
    layers, losses, examples = runner._program.layers, Counter(), {}
    for number, (tasks, span) in enumerate(zip(phases, spans, strict=True)):
        layer = next(layer for layer in layers if number < layer.end)
        losses[len(tasks)] += span - tasks.sum() / cores
        examples.setdefault(len(tasks), []).append(layer.results[0])
    for tasks, lost in losses.most_common(5):
        names = examples[tasks]
        print(f"  {lost / sum(spans):4.0%} waiting in {len(names)} phases of {tasks} tasks, as for {names[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 8, 16])
    parser.add_argument("--batch", type=int)
    parser.add_argument("--phases", action="store_true", help="show where threads wait")
    given = parser.parse_args()
    for model in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            artifact = accelc.compile(
                model, target="cpu", engine="ort", budget=0, batch=given.batch, out=Path(scratch, "a")
            )
            feeds = read_samples(artifact.path / artifact.manifest.exports[0].samples)[0].inputs
            print(report(model, artifact.path / "model.onnx", feeds, given.cores, given.phases), flush=True)


if __name__ == "__main__":
    main()
