"""Finds a fast schedule for each kernel: a climb from its default, with most time for the kernels that take most.

It knows a kind of device only by its `Rig`.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np

from accelc.engines.base import KernelRecord, Share
from accelc.runtime.kernels.recipes import Recipe
from accelc.runtime.tensors import Array
from accelc.support.timing import Watch

from .frontend.network import Launch, LoweredNetwork, first_line
from .frontend.views import Block, View
from .ops import Access, Convolution, Epilogue, Op

Schedule = dict[str, Any]
"""A template's choices, as JSON."""
FOR_THREADS = "threads"
"""In a schedule that was found with another number of threads than the search has, the key for that number."""

_TOLERANCE, _HALF_TOLERANCE = 5e-5, 4e-3
"""Of the largest result."""
_SMALLEST_SHARE = 0.003
"""Of the network's time, for a kernel to be worth tuning."""
_SMALLEST_GAIN, _SMALLEST_BUSY_GAIN = 0.015, 0.1
_WORTHWHILE_GAIN, _SHARE_OF_PATIENCE, _LEAST_PATIENCE = 0.005, 0.2, 8.0
"""A search ends when it has gained less of the network's time than this, in this share of its own or these seconds."""
_GAIN_BEYOND_LOGS = 0.02
"""Takes that gain's place in a short search, if the logs already know every kernel."""
_CHALLENGERS = 3
_ROUNDS, _FURTHER_ROUNDS = 12, 40
_TURN_SECONDS, _LONGEST_TIMING_SECONDS = 1e-3, 0.5
_ATTEMPTS = 3
"""At a timing that other programs disturb."""
_USUAL_COMPARISON_SECONDS = 2.0
_CALLS_IN_A_COMPARISON = 30
_COMPILE_SECONDS, _PACK_SECONDS = 0.25, 4e-8
"""What a build needs for each kernel and each weight, on a slow machine."""
_RANDOM = np.random.default_rng(0)


class Template:
    """How one kind of device computes one operator, for any of a family of schedules."""

    def default(self) -> Schedule:
        """The best guess without measuring."""
        return {}

    def plain(self) -> Schedule:
        """The simplest schedule, whose results the others must reproduce."""
        return {}

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        """What is worth measuring next, the most promising first."""
        return iter(())

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        """Lays constant weights out in the order in which they are read, and keeps their type."""
        return weights

    def packed(self, weights: View, schedule: Schedule) -> Array:
        return self.pack(Recipe(weights.shape, weights.dtype), schedule).apply(weights.array())


class LoadedKernel(Protocol):
    """One schedule, ready to run on made-up inputs."""

    def result(self) -> Array:
        """The memory of its output, as floats."""

    def seconds(self, calls: int) -> float:
        """For each of so many calls."""


class Rig(Protocol):
    """Compiles and runs single kernels on one device."""

    effort_per_second: float
    """Ranks the kernels that have not been measured."""

    @property
    def shares_the_processor(self) -> bool:
        """Whether other programs' use of the processor disturbs its times."""

    def template(self, op: Op) -> Template: ...

    def is_compiled(self, launch: Launch, schedule: Schedule) -> bool:
        """Whether a build would find its code ready."""

    def load(self, launch: Launch, schedules: Sequence[Schedule]) -> Sequence[LoadedKernel | BaseException]:
        """All on the same inputs. One that does not compile or load, or that spills, gives its error."""


@dataclass
class _Task:
    """All the launches whose operators share a key."""

    launches: list[Launch]
    records: list[KernelRecord]
    rig: Rig
    largest_winograd: float
    borrowed: Schedule | None = None
    """The best that another log has for it, which takes the place of the template's default."""
    repeated: list[Schedule] = field(default_factory=list)
    """Those with a busy record that this search has measured again."""

    @property
    def op(self) -> Op:
        return self.launches[0].op

    @property
    def doubtful(self) -> list[KernelRecord]:
        """The busy records that no quiet one has replaced."""
        settled = [record.schedule for record in self.records if not record.busy]
        return [record for record in self.records if record.busy and record.schedule not in settled]

    @property
    def leader(self) -> KernelRecord | None:
        """Busy records count only while there is no quiet time at all."""
        quiet = [record for record in self.records if record.seconds is not None and not record.busy]
        return min(quiet or self.doubtful, key=lambda record: record.seconds or 0, default=None)

    @property
    def best(self) -> Schedule:
        if (leader := self.leader) is not None:
            return dict(leader.schedule)
        return self.rig.template(self.op).plain() if self.has_tried(default := self.default) else default

    @property
    def default(self) -> Schedule:
        template = self.rig.template(self.op)
        default = self.borrowed or template.default()
        return default if self.allows(default) else next(filter(self.allows, template.alternatives(default)))

    @property
    def choice(self) -> Schedule:
        """For a build. A search that was denied Winograd's method has not shown that its best is any faster."""
        if isinstance(self.op, Convolution) and all(_side(record.schedule) == 1 for record in self.records):
            return default if _side(default := self.default) > 1 else self.best
        return self.best

    @property
    def call_seconds(self) -> float:
        leader = self.leader
        return (leader and leader.seconds) or self.op.effort / self.rig.effort_per_second

    @property
    def seconds(self) -> float:
        return len(self.launches) * self.call_seconds

    def allows(self, schedule: Schedule) -> bool:
        return _side(schedule) <= self.largest_winograd

    def has_tried(self, schedule: Schedule) -> bool:
        return any(record.schedule == schedule for record in self.records)

    def untried(self) -> Iterator[Schedule]:
        best = self.best
        others = filter(self.allows, self.rig.template(self.op).alternatives(best))
        return (schedule for schedule in others if schedule != best and not self.has_tried(schedule))

    def challengers(self, is_quiet: bool) -> list[Schedule]:
        """On a quiet machine, what was measured on a busy one comes first."""
        again = [record.schedule for record in self.doubtful if is_quiet and record.schedule not in self.repeated]
        chosen = list(islice(_distinct(chain(again, self.untried())), _CHALLENGERS))
        self.repeated += [schedule for schedule in chosen if schedule in again]
        return chosen


def best_schedules(
    network: LoweredNetwork, rig: Rig, known: Sequence[KernelRecord], largest_winograd: float = math.inf
) -> dict[Op, Schedule]:
    """Winograd's rounding errors grow with the side of its squares. At 2 they are about those of direct convolution."""
    tasks = _tasks(network, rig, known, largest_winograd)
    return {launch.op: choice for task in tasks for choice in [task.choice] for launch in task.launches}


def search(
    network: LoweredNetwork,
    rig: Rig,
    known: Sequence[KernelRecord],
    deadline: float,
    share: Share,
    largest_winograd: float = math.inf,
) -> Iterator[KernelRecord]:
    """Ends when it has stopped gaining, or in time for a build to end by the monotonic `deadline`.

    With a `share` of (i, n) it takes every n-th kernel from the i-th on, and another machine does the build.
    """
    tasks = _tasks(network, rig, known, largest_winograd)
    first, machines = share
    tunable = (task for task in tasks if task.op.effort)
    unfinished = sorted(tunable, key=lambda task: -len(task.launches) * task.op.effort)[first::machines]
    stopwatch = _Stopwatch(rig.shares_the_processor, is_quiet=not (rig.shares_the_processor and Watch().was_busy()))
    overhead, last_gain, to_beat = _USUAL_COMPARISON_SECONDS, time.monotonic(), math.inf
    patience = max(_LEAST_PATIENCE, _SHARE_OF_PATIENCE * (deadline - last_gain))
    total = sum(task.seconds for task in tasks)
    is_known = all(task.leader for task in unfinished if task.seconds >= _SMALLEST_SHARE * total)
    worthwhile = max(_WORTHWHILE_GAIN, is_known * _GAIN_BEYOND_LOGS * _LEAST_PATIENCE / patience)
    while True:
        total = sum(task.seconds for task in tasks)
        start = time.monotonic()
        is_guess = any(not task.leader or task.doubtful for task in unfinished)
        if is_guess or total < to_beat:
            last_gain, to_beat = start, math.inf if is_guess else (1 - worthwhile) * total
        stopwatch.deadline = deadline - (_build_seconds(network, tasks) if machines == 1 else 0)
        for_each_call = (stopwatch.deadline - start - overhead) / _CALLS_IN_A_COMPARISON
        unfinished = [t for t in unfinished if t.seconds >= _SMALLEST_SHARE * total and t.call_seconds < for_each_call]
        if not unfinished or start - last_gain > patience:
            return
        task = max(unfinished, key=lambda task: task.seconds / (_CHALLENGERS + len(task.records)))
        if challengers := task.challengers(stopwatch.is_quiet):
            for record in _compare(task, task.launches[0], challengers, stopwatch):
                task.records.append(record)
                yield record
            overhead = max(overhead, time.monotonic() - start - _CALLS_IN_A_COMPARISON * task.call_seconds)
        else:
            unfinished = [other for other in unfinished if other is not task]


def _tasks(network: LoweredNetwork, rig: Rig, known: Sequence[KernelRecord], largest_winograd: float) -> list[_Task]:
    launches, records, borrowed = defaultdict(list), defaultdict(list), dict[str, Schedule]()
    for launch in network.launches:
        launches[launch.op.key].append(launch)
    for record in known:
        if _side(record.schedule) > largest_winograd:
            continue
        if record.seconds is None and not record.problem:
            borrowed.setdefault(record.kernel, record.schedule)
        else:
            records[record.kernel].append(record)
    return [_Task(launches[key], records[key], rig, largest_winograd, borrowed.get(key)) for key in launches]


def _side(schedule: Schedule) -> int:
    """Of Winograd's squares. It is 1 for every other method."""
    return int(schedule.get("winograd", 1))


def _build_seconds(network: LoweredNetwork, tasks: Sequence[_Task]) -> float:
    weights = sum(view.size for view in {launch.weights for launch in network.launches} if view)
    chosen = {each.op: (task.rig, each, best) for task in tasks for best in [task.best] for each in task.launches}
    uncompiled = sum(not rig.is_compiled(launch, schedule) for rig, launch, schedule in chosen.values())
    return 1 + _PACK_SECONDS * weights + _COMPILE_SECONDS * uncompiled


@dataclass
class _Stopwatch:
    """Times kernels side by side, and again if other programs disturb that."""

    can_be_disturbed: bool
    is_quiet: bool
    """Whether the machine was, when it was last watched."""
    deadline: float = math.inf

    def compare(self, kernels: Sequence[LoadedKernel]) -> tuple[float, list[float], bool]:
        """The first's time, each one's ratio to it, and whether they stayed disturbed.

        One that seems ahead must show it again, in fresh rounds.
        """
        once = [kernel.seconds(1) for kernel in kernels]
        affordable = max(2, int(_LONGEST_TIMING_SECONDS / sum(once)))
        calls = max(1, min(50, int(_TURN_SECONDS / min(once))))
        times = self._times(kernels, min(_ROUNDS, affordable), calls)
        ratios, busy = times / times[0], not self.is_quiet
        if len(close := np.flatnonzero(ratios < 1.04).tolist()) > 1:
            again = self._times([kernels[number] for number in close], min(_FURTHER_ROUNDS, affordable), calls)
            ratios[close], busy = again / again[0], busy or not self.is_quiet
        ratios[(ratios < 1) & (ratios > 1 - (_SMALLEST_BUSY_GAIN if busy else _SMALLEST_GAIN))] = 1
        return float(times[0]), ratios.tolist(), busy

    def _times(self, kernels: Sequence[LoadedKernel], rounds: int, calls: int) -> Array:
        """Each one's seconds for a call: the lower quartile of short turns, in an order that changes by the round."""
        turns = np.empty((rounds, len(kernels)))
        for _ in range(_ATTEMPTS if self.is_quiet else 1):  # a burst passes, but a load that outlasted the last stays
            start, watch = time.monotonic(), Watch()
            for seconds in turns:
                for number in _RANDOM.permutation(len(kernels)):
                    seconds[number] = kernels[number].seconds(calls)
            self.is_quiet = not (self.can_be_disturbed and watch.was_busy())
            if self.is_quiet or time.monotonic() - start > self.deadline - time.monotonic():
                break
        return np.asarray(np.quantile(turns, 0.25, axis=0))


def _compare(
    task: _Task, launch: Launch, challengers: Sequence[Schedule], stopwatch: _Stopwatch
) -> Iterator[KernelRecord]:
    """Checks the best schedule and its challengers against the plain one, and times those that are right.

    A machine's speed drifts, so a challenger's time is recorded as the leader's, times the ratio between the two.
    """
    key, leader, schedules = task.op.key, task.leader, list(_distinct([task.best, *challengers]))
    plain, *loaded = task.rig.load(launch, [task.rig.template(launch.op).plain(), *schedules])
    if isinstance(plain, BaseException):
        yield from (KernelRecord(key, schedule, None, first_line(plain)) for schedule in challengers)
        return
    expected = plain.result()
    right, wrong = [], []
    for schedule, kernel in zip(schedules, loaded, strict=True):
        if isinstance(kernel, BaseException):
            challengers = [other for other in challengers if other != schedule]
            yield KernelRecord(key, schedule, None, first_line(kernel))
        elif problem := difference(kernel.result(), expected, launch.op):
            wrong.append(KernelRecord(key, schedule, None, problem))
        else:
            right.append((schedule, kernel))
    if wrong and (bare := _without_operations(launch)):
        # On made-up inputs, a threshold or a division can magnify rounding errors without bound.
        yield from _compare(task, bare, challengers, stopwatch)
        return
    yield from wrong
    if right:
        scale, ratios, busy = stopwatch.compare([kernel for _, kernel in right])
        if leader and leader.seconds and leader.schedule == right[0][0] and (busy or not leader.busy):
            scale = leader.seconds  # but a busy time must not pass into quiet records
        doubtful = [record.schedule for record in task.doubtful]
        for (schedule, _), ratio in zip(right, ratios, strict=True):
            if not task.has_tried(schedule) or (schedule in doubtful and not busy):
                yield KernelRecord(key, schedule, scale * ratio, busy=busy)


def _without_operations(launch: Launch) -> Launch | None:
    """The same launch, storing its operator's own results. None if it does so already."""
    op: Any = launch.op
    if not hasattr(op, "epilogue") or not op.epilogue.operations:
        return None
    output, (access, *others) = launch.tensors[0], op.epilogue.tensors
    floats = replace(output, block=Block(4 * output.block.size // output.dtype.itemsize), dtype=np.dtype(np.float32))
    epilogue = Epilogue(op.epilogue.shape, (Access(access.strides), *others))
    return replace(launch, op=replace(op, epilogue=epilogue), tensors=(floats, *launch.tensors[1:]))


def difference(result: Array, expected: Array, op: Op) -> str:
    """What is wrong with a schedule's result, if anything."""
    tolerance = _HALF_TOLERANCE if op.half else _TOLERANCE
    finite = np.isfinite(expected)
    if not finite.any():
        return "the made-up inputs give no finite result to check it by"
    if not finite.all():
        result, expected = result[finite], expected[finite]
    largest, error = np.abs(expected).max(), np.abs(result - expected).max()
    return "" if error <= tolerance * largest else f"wrong by {error:.2g}, in results of up to {largest:.2g}"


def _distinct(schedules: Iterable[Schedule]) -> Iterator[Schedule]:
    seen = []
    for schedule in schedules:
        if schedule not in seen:
            seen.append(schedule)
            yield schedule
