"""Loads competitors in workers, checks each on its own device, and keeps those that are right ready to be timed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from accelc.measure.timing import warm_up
from accelc.runtime.compare import Verdict
from accelc.runtime.devices import Device
from accelc.runtime.errors import CheckError
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Sample
from accelc.support.files import Files
from accelc.support.memory import physical_memory
from accelc.support.timing import Timer
from accelc.workers.interpreter import Interpreter
from accelc.workers.runner import RemoteRunner

# An engine holds weights as read and as packed, and needs room for activations.
_MEMORY_FOR_EACH_BYTE_ON_DISK = 3
_LARGEST_BYTES_IN_COMPANY = 2e9


def is_loaded_alone(files: Files) -> bool:
    """A large model is held once at a time, so that compiling it takes at most three times its size."""
    return _bytes_of(files) > _LARGEST_BYTES_IN_COMPANY


def _bytes_of(files: Files) -> int:
    return sum(file.path.stat().st_size for file in files.values())


class WrongResultError(CheckError):
    error: float | None = None
    """The size of the largest error, where it has one."""


@dataclass(frozen=True)
class Entry:
    plan: Plan
    files: Files
    interpreter: Interpreter
    device: Device
    precision: str = "fp32"


@dataclass(eq=False)
class Entrant:
    """A competitor that has passed its check."""

    arena: "Arena"
    entry: Entry
    error: float
    load_seconds: float
    first_call_seconds: float
    cpu_nodes: dict[str, int]

    def time(self, calls: int) -> list[float]:
        return self.arena.timer(self)(calls)


class Arena:
    """Competitors that do not fit in memory together take turns to be loaded."""

    def __init__(
        self,
        samples: Sequence[Sample],
        tolerance: float,
        timeout: float,
        start: Callable[[Plan, Files, Interpreter, float, float], RemoteRunner] = RemoteRunner,
        working_bytes: int = 0,
        judges: Mapping[str, Callable[[RemoteRunner], Verdict]] = {},
    ) -> None:
        """`working_bytes` is the memory that each competitor needs beyond what its files suggest.

        Competitors in a precision that has one of the `judges` are checked by it, and not on the samples.
        """
        self._judges = judges
        self._start = start
        self._working_bytes = working_bytes
        self._samples = samples
        self._tolerance = tolerance
        self._timeout = timeout
        self._loaded: dict[Entrant, tuple[RemoteRunner, Timer]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for entrant in list(self._loaded):
            self.dismiss(entrant)

    def admit(self, entry: Entry, not_after: float = math.inf) -> Entrant:
        """Raises `WrongResultError`, or another `AccelcError` if the plan does not run."""
        runner = self._load(entry, not_after)
        try:
            timer = runner.timer(self._samples[0].inputs)
            first_call = timer(1)[0]
            error = self._check(runner, entry)
            entrant = Entrant(self, entry, error, runner.load_seconds(), first_call, runner.cpu_nodes())
        except BaseException:
            runner.close()
            raise
        self._loaded[entrant] = runner, timer
        return entrant

    def check_again(self, entrant: Entrant) -> None:
        """Some engines go wrong only once they have captured a graph, or have run for a while."""
        entrant.error = max(entrant.error, self._check(self.runner(entrant), entrant.entry))

    def runner(self, entrant: Entrant) -> RemoteRunner:
        if entrant not in self._loaded:
            runner = self._load(entrant.entry)
            self._loaded[entrant] = runner, runner.timer(self._samples[0].inputs)
            warm_up(self._loaded[entrant][1])
        return self._loaded[entrant][0]

    def timer(self, entrant: Entrant) -> Timer:
        self.runner(entrant)
        return self._loaded[entrant][1]

    def dismiss(self, entrant: Entrant) -> None:
        if entrant in self._loaded:
            self._loaded.pop(entrant)[0].close()

    def _check(self, runner: RemoteRunner, entry: Entry) -> float:
        judge = self._judges.get(entry.precision)
        verdict = judge(runner) if judge else runner.check(self._samples, self._tolerance)
        if verdict.problem:
            wrong = WrongResultError(f"Wrong result: {verdict.problem}.")
            wrong.error = verdict.error if math.isfinite(verdict.error) else None
            raise wrong
        return verdict.error

    def _load(self, entry: Entry, not_after: float = math.inf) -> RemoteRunner:
        needed = _MEMORY_FOR_EACH_BYTE_ON_DISK * _bytes_of(entry.files) + self._working_bytes
        room = 0 if is_loaded_alone(entry.files) else entry.device.memory or physical_memory()
        while self._loaded and needed * (len(self._loaded) + 1) > room:
            self.dismiss(next(iter(self._loaded)))
        return self._start(entry.plan, entry.files, entry.interpreter, self._timeout, not_after)
