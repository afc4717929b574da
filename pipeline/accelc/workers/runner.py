"""A function that is loaded in a worker, driven from here."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from time import perf_counter
from typing import Self, TypeVar

from accelc.runtime.compare import Verdict
from accelc.runtime.devices import Device
from accelc.runtime.files import read_weights
from accelc.runtime.forks import forked_error
from accelc.runtime.functions import Driver, Guarded, Traffic
from accelc.runtime.runner import Plan, runner_class
from accelc.runtime.tensors import Array, Arrays, Sample
from accelc.support.files import File, Files
from accelc.support.timing import Timer, time_calls
from accelc.workers.interpreter import THIS_PYTHON, Interpreter
from accelc.workers.server import name_in_scratch, scratch_folder
from accelc.workers.worker import DEFAULT_TIMEOUT

Loading = TypeVar("Loading")

START = "start.npz"
"""Among a runner's files, the arrays that `check` and `timer` start its state from."""


class RemoteRunner:
    """Loads a plan in a worker of its own. `files` holds every file that the plan needs."""

    def __init__(
        self,
        plan: Plan,
        files: Files,
        interpreter: Interpreter = THIS_PYTHON,
        timeout: float = DEFAULT_TIMEOUT,
        not_after: float = math.inf,
    ) -> None:
        self.worker = interpreter.start(timeout, not_after)
        self._turn, self._process = threading.Lock(), os.getpid()
        try:
            self.worker.put(files)
            self.loaded = self.worker.keep(Loaded, plan)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, state: Arrays) -> None:
        self._require_own_worker()
        self.loaded.call(Loaded.put, dict(state))

    def get(self, names: Iterable[str]) -> dict[str, Array]:
        self._require_own_worker()
        return self.loaded.call(Loaded.get, list(names))

    def run(self, feeds: Arrays) -> dict[str, Array]:
        self._require_own_worker()
        with self._turn:
            return self.loaded.call(Loaded.run, dict(feeds))

    def traffic(self) -> Traffic:
        return self.loaded.call(Loaded.traffic)

    def check(self, driver: Driver, samples: Sequence[Sample], tolerance: float) -> Verdict:
        return self.loaded.call(Loaded.check, driver, samples, tolerance)

    def timer(self, driver: Driver, inputs: Arrays) -> Timer:
        """Its calls are timed inside the worker."""
        self.loaded.call(Loaded.hold, driver, dict(inputs))
        return lambda calls: self.loaded.call(Loaded.time, calls)

    def load_seconds(self) -> float:
        return float(self.loaded.call(attrgetter("load_seconds")))

    def cpu_nodes(self) -> dict[str, int]:
        return self.loaded.call(Loaded.cpu_nodes)

    def save_caches(self, folder: Path) -> dict[str, File]:
        names = self.loaded.call(Loaded.save_caches)
        return {role: self.worker.get(name, folder / Path(name).name) for role, name in names.items()}

    def close(self) -> None:
        if os.getpid() == self._process:
            self.worker.close()

    def _require_own_worker(self) -> None:
        """The child of a fork would take replies that are meant for its parent."""
        if os.getpid() != self._process:
            raise forked_error()


class Loaded(Guarded):
    """The worker's side of a `RemoteRunner`."""

    def __init__(self, plan: Plan) -> None:
        runner_class(plan.engine, plan.provider)  # importing the engine is no part of the time
        started = perf_counter()
        super().__init__(scratch_folder(), plan)
        self.load_seconds = perf_counter() - started

    def check(self, driver: Driver, samples: Sequence[Sample], tolerance: float) -> Verdict:
        start = _start()
        verdict = driver.check(self, start, samples, tolerance)
        driver.reset(self, start)  # momentum from other batches would decay into subnormal numbers, which are slow
        return verdict

    def hold(self, driver: Driver, inputs: Arrays) -> None:
        driver.reset(self, _start())
        self._call = partial(driver.timed, self, inputs)

    def time(self, calls: int) -> list[float]:
        return time_calls(self._call, calls)

    def cpu_nodes(self) -> dict[str, int]:
        return self.runner.cpu_nodes()

    def save_caches(self) -> dict[str, str]:
        folder = scratch_folder() / "saved"
        folder.mkdir(exist_ok=True)
        return {role: name_in_scratch(path) for role, path in self.runner.save_caches(folder).items()}


def in_scratch_folder(load: Callable[..., Loading], *arguments: object) -> Loading:
    """Called in a worker, for what is loaded from the files that it has been sent."""
    return load(scratch_folder(), *arguments)


def find_devices(engine: str, provider: str, interpreter: Interpreter = THIS_PYTHON) -> list[Device]:
    """Asks in a worker, since even listing devices runs a driver's code."""
    with interpreter.start(timeout=120) as worker:
        return worker.call(_devices, engine, provider)


def _devices(engine: str, provider: str) -> list[Device]:
    return runner_class(engine, provider).devices(provider)


def _start() -> Arrays:
    path = scratch_folder() / START
    return read_weights(path) if path.exists() else {}
