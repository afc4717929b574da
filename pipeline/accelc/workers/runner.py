"""A runner that lives in a worker, driven from here."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Self

from accelc.runtime.compare import Verdict, check
from accelc.runtime.devices import Device
from accelc.runtime.runner import Plan, runner_class
from accelc.runtime.tensors import Array, Arrays, Sample
from accelc.support.files import File, Files
from accelc.support.timing import time_calls
from accelc.workers.interpreter import THIS_PYTHON, Interpreter
from accelc.workers.server import scratch_folder
from accelc.workers.worker import DEFAULT_TIMEOUT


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
        self._turn = threading.Lock()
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

    def run(self, feeds: Arrays) -> dict[str, Array]:
        with self._turn:
            return self.loaded.call(Loaded.run, dict(feeds))

    def check(self, samples: Sequence[Sample], tolerance: float) -> Verdict:
        return check(self.run, samples, tolerance)

    def timer(self, feeds: Arrays) -> Callable[[int], list[float]]:
        """Gives a function from a number of calls to the seconds that each took, timed inside the worker."""
        self.loaded.call(Loaded.hold, dict(feeds))
        return lambda calls: self.loaded.call(Loaded.time, calls)

    def load_seconds(self) -> float:
        return self.loaded.call(Loaded.get_load_seconds)

    def cpu_nodes(self) -> dict[str, int]:
        return self.loaded.call(Loaded.cpu_nodes)

    def save_caches(self, folder: Path) -> dict[str, File]:
        names = self.loaded.call(Loaded.save_caches)
        return {role: self.worker.get(name, folder / Path(name).name) for role, name in names.items()}

    def close(self) -> None:
        self.worker.close()


class Loaded:
    """The worker's side of a `RemoteRunner`."""

    def __init__(self, plan: Plan) -> None:
        kind = runner_class(plan.engine)
        started = perf_counter()
        self.runner = kind(scratch_folder(), plan)
        self._load_seconds = perf_counter() - started
        self._feeds: Arrays = {}

    def run(self, feeds: Arrays) -> dict[str, Array]:
        return self.runner.run(feeds)

    def hold(self, feeds: Arrays) -> None:
        self._feeds = feeds

    def time(self, calls: int) -> list[float]:
        return time_calls(partial(self.runner.run, self._feeds), calls)

    def get_load_seconds(self) -> float:
        return self._load_seconds

    def cpu_nodes(self) -> dict[str, int]:
        return self.runner.cpu_nodes()

    def save_caches(self) -> dict[str, str]:
        folder = scratch_folder() / "saved"
        folder.mkdir(exist_ok=True)
        return names_in_scratch(self.runner.save_caches(folder))


def names_in_scratch(paths: dict[str, Path]) -> dict[str, str]:
    return {role: path.relative_to(scratch_folder()).as_posix() for role, path in paths.items()}


def find_devices(engine: str, provider: str, interpreter: Interpreter = THIS_PYTHON) -> list[Device]:
    """Asks in a worker, since even listing devices runs a driver's code."""
    with interpreter.start(timeout=120) as worker:
        return worker.call(_devices, engine, provider)


def _devices(engine: str, provider: str) -> list[Device]:
    return runner_class(engine).devices(provider)
