"""Finds a fast schedule for each kernel: a climb from its default, with most time for the kernels that take most."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from accelc.engines.base import KernelRecord, Share
from accelc.runtime.tensors import Array

from .bench import Bench, Entrant, Rig
from .codegen import compile_kernels, is_compiled
from .cpu import Cpu
from .kernels.base import Access, Kernel, Schedule
from .kernels.epilogue import Epilogue
from .network import Network, Step
from .views import Block

_TOLERANCE = 5e-5
"""Of the largest result."""
_SMALLEST_SHARE = 0.003
"""Of the network's time, for a kernel to be worth tuning."""
_SMALLEST_GAIN = 0.015
_CHALLENGERS = 3
_ROUNDS, _FURTHER_ROUNDS = 12, 40
_LONGEST_RACE_SECONDS = 0.5
_USUAL_CONTEST_SECONDS = 2.0
_CALLS_IN_A_CONTEST = 30
_EFFORT_PER_SECOND = 4e10
"""For each thread. Ranks the kernels that have not been measured."""
_COMPILE_SECONDS, _PACK_SECONDS = 0.25, 4e-8
"""What a build needs for each kernel and each weight, on a slow machine."""


@dataclass
class _Task:
    """All the steps whose kernels share a name."""

    steps: list[Step]
    records: list[KernelRecord]
    cpu: Cpu

    @property
    def kernel(self) -> Kernel:
        return self.steps[0].kernel

    @cached_property
    def effort(self) -> float:
        return len(self.steps) * self.kernel.effort

    @property
    def leader(self) -> KernelRecord | None:
        timed = [record for record in self.records if record.seconds is not None]
        return min(timed, key=lambda record: record.seconds or 0, default=None)

    @property
    def best(self) -> Schedule:
        if self.leader is not None:
            return dict(self.leader.schedule)
        default = self.kernel.default(self.cpu)
        return self.kernel.plain(self.cpu) if self.has_tried(default) else default

    @property
    def seconds(self) -> float:
        measured = self.leader.seconds if self.leader else None
        return len(self.steps) * measured if measured else self.effort / (_EFFORT_PER_SECOND * self.cpu.threads)

    @property
    def contest_seconds(self) -> float:
        """What the calls of a contest take at least. Compiling comes on top."""
        return _CALLS_IN_A_CONTEST * self.seconds / len(self.steps)

    def has_tried(self, schedule: Schedule) -> bool:
        return any(record.schedule == schedule for record in self.records)

    def untried(self) -> Iterator[Schedule]:
        seen = [self.best]
        for schedule in self.kernel.alternatives(self.best, self.cpu):
            if schedule not in seen and not self.has_tried(schedule):
                seen.append(schedule)
                yield schedule


def best_schedules(
    network: Network, cpu: Cpu, known: Sequence[KernelRecord], largest_winograd: float = math.inf
) -> dict[Kernel, Schedule]:
    """Winograd's rounding errors grow with the side of its squares. At 2 they are about those of direct convolution."""

    def is_allowed(schedule: Schedule) -> bool:
        return bool(schedule.get("winograd", 1) <= largest_winograd)

    schedules: dict[Kernel, Schedule] = {}
    for task in _tasks(network, cpu, known):
        task.records = [record for record in task.records if is_allowed(record.schedule)]
        best = task.best if is_allowed(task.best) else next(filter(is_allowed, task.untried()))
        schedules |= dict.fromkeys((step.kernel for step in task.steps), best)
    return schedules


def search(
    network: Network, cpu: Cpu, known: Sequence[KernelRecord], deadline: float, share: Share
) -> Iterator[KernelRecord]:
    """Ends when nothing promising is left, or in time for a build to end by the monotonic `deadline`.

    With a `share` of (i, n) it takes every n-th kernel from the i-th on, and another machine does the build.
    """
    tasks = _tasks(network, cpu, known)
    first, machines = share
    unfinished = sorted((task for task in tasks if task.effort), key=lambda task: -task.effort)[first::machines]
    rig: Rig | None = None
    overhead = _USUAL_CONTEST_SECONDS
    while True:
        total = sum(task.seconds for task in tasks)
        start = time.monotonic()
        left = deadline - start - (_build_seconds(tasks, cpu) if machines == 1 else 0)
        unfinished = [
            task
            for task in unfinished
            if task.seconds >= _SMALLEST_SHARE * total and left > overhead + task.contest_seconds
        ]
        if not unfinished:
            return
        task = max(unfinished, key=lambda task: task.seconds / (_CHALLENGERS + len(task.records)))
        if challengers := list(islice(task.untried(), _CHALLENGERS)):
            rig = rig or Rig(cpu)
            for record in _contest(task, task.steps[0], challengers, rig):
                task.records.append(record)
                yield record
            overhead = max(overhead, time.monotonic() - start - task.contest_seconds)
        else:
            unfinished = [other for other in unfinished if other is not task]


def _tasks(network: Network, cpu: Cpu, known: Sequence[KernelRecord]) -> list[_Task]:
    steps, records = defaultdict(list), defaultdict(list)
    for step in network.steps:
        steps[step.kernel.name].append(step)
    for record in known:
        records[record.kernel].append(record)
    return [_Task(steps[name], records[name], cpu) for name in steps]


def _build_seconds(tasks: Sequence[_Task], cpu: Cpu) -> float:
    arrays = (step.weights for task in tasks for step in task.steps if step.weights is not None)
    weights = sum({array.ctypes.data: array.size for array in arrays}.values())  # slices of a batch share theirs
    chosen = {step.kernel: best for task in tasks for best in [task.best] for step in task.steps}
    uncompiled = sum(not is_compiled(kernel, schedule, cpu) for kernel, schedule in chosen.items())
    return 1 + _PACK_SECONDS * weights + _COMPILE_SECONDS * uncompiled


def _contest(task: _Task, step: Step, challengers: Sequence[Schedule], rig: Rig) -> Iterator[KernelRecord]:
    """Checks the best schedule and its challengers against the plain one, and times those that are right.

    A machine's speed drifts, so a challenger's time is recorded as the leader's, times the ratio between the two.
    """
    kernel, schedules = step.kernel, [task.best, *challengers]
    plain = kernel.plain(rig.cpu)
    reference, *results = compile_kernels([(kernel, schedule) for schedule in (plain, *schedules)], rig.cpu)
    if (error := reference.exception()) is not None:
        yield from (KernelRecord(kernel.name, schedule, None, _first_line(error)) for schedule in challengers)
        return
    bench = Bench(step, rig)
    expected = bench.result(bench.enter(plain, reference.result()))
    right: list[tuple[Schedule, Entrant]] = []
    problems: list[tuple[Schedule, str]] = []
    for schedule, result in zip(schedules, results, strict=True):
        if (error := result.exception()) is not None:
            problems.append((schedule, _first_line(error)))
            continue
        entrant = bench.enter(schedule, result.result())
        if problem := _difference(bench.result(entrant), expected):
            problems.append((schedule, problem))
        else:
            right.append((schedule, entrant))
    if problems and (bare := _without_operations(step)):
        # On made-up inputs, a threshold or a division can magnify rounding errors without bound.
        yield from _contest(task, bare, challengers, rig)
        return
    yield from (KernelRecord(kernel.name, schedule, None, problem) for schedule, problem in problems)
    if right:
        first, ratios = _race(bench, [entrant for _, entrant in right])
        scale = (task.leader.seconds if task.leader and task.leader.schedule == right[0][0] else None) or first
        for (schedule, _), ratio in zip(right, ratios, strict=True):
            if not task.has_tried(schedule):
                yield KernelRecord(kernel.name, schedule, scale * ratio)


def _without_operations(step: Step) -> Step | None:
    """The same step, storing its kernel's own results. None if it does so already."""
    kernel: Any = step.kernel
    if not hasattr(kernel, "epilogue") or not kernel.epilogue.operations:
        return None
    output, (access, *others) = step.tensors[0], kernel.epilogue.tensors
    floats = replace(output, block=Block(4 * output.block.size // output.dtype.itemsize), dtype=np.dtype(np.float32))
    epilogue = Epilogue(kernel.epilogue.shape, (Access(access.strides), *others))
    return replace(step, kernel=replace(kernel, epilogue=epilogue), tensors=(floats, *step.tensors[1:]))


def _race(bench: Bench, entrants: Sequence[Entrant]) -> tuple[float, list[float]]:
    """The first's time, and each one's ratio to it. One that seems ahead must show it again, in fresh rounds."""
    once = bench.once(entrants)
    affordable = max(2, int(_LONGEST_RACE_SECONDS / once.sum()))
    times = bench.times(entrants, min(_ROUNDS, affordable), once.min())
    ratios = times / times[0]
    if len(close := np.flatnonzero(ratios < 1.04).tolist()) > 1:
        again = bench.times([entrants[number] for number in close], min(_FURTHER_ROUNDS, affordable), once.min())
        ratios[close] = again / again[0]
    ratios[(ratios < 1) & (ratios > 1 - _SMALLEST_GAIN)] = 1
    return float(times[0]), ratios.tolist()


def _difference(result: Array, expected: Array) -> str:
    finite = np.isfinite(expected)
    if not finite.any():
        return "the made-up inputs give no finite result to check it by"
    largest = np.abs(expected[finite]).max()
    error = np.abs(result[finite] - expected[finite]).max()
    return "" if error <= _TOLERANCE * largest else f"wrong by {error:.2g}, in results of up to {largest:.2g}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
