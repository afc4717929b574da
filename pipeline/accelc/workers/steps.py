"""A training step whose state stays in a worker, on its device."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

from accelc.runtime.compare import Verdict
from accelc.runtime.functions import Resident, Traffic
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Array, Arrays, Sample
from accelc.runtime.training.check import TIMING_LR, batch_of, check_training
from accelc.runtime.training.checkpoints import read_weights
from accelc.runtime.training.recipe import Training
from accelc.runtime.training.step import Stepper
from accelc.support.files import File, Files
from accelc.support.timing import time_calls
from accelc.workers.interpreter import THIS_PYTHON, Interpreter
from accelc.workers.runner import Loaded, RemoteRunner
from accelc.workers.server import scratch_folder
from accelc.workers.worker import DEFAULT_TIMEOUT

_START = "start.npz"


class RemoteResident:
    """A `Resident` in a worker."""

    def __init__(self, runner: RemoteRunner) -> None:
        self._runner = runner
        self._resident = runner.worker.keep(_resident, cast(Loaded, runner.loaded.handle))

    def put(self, state: Arrays) -> None:
        self._resident.call(Resident.put, dict(state))

    def get(self, names: Iterable[str]) -> dict[str, Array]:
        return self._resident.call(Resident.get, list(names))

    def run(self, feeds: Arrays) -> dict[str, Array]:
        return self._resident.call(Resident.run, dict(feeds))

    def traffic(self) -> Traffic:
        return self._resident.call(Resident.traffic)

    def close(self) -> None:
        self._runner.close()


class RemoteStep(RemoteRunner):
    """Checks and times whole steps from the `weights` in a file, without ever fetching their state."""

    def __init__(
        self, training: Training, weights: File, plan: Plan, files: Files, interpreter: Interpreter = THIS_PYTHON,
        timeout: float = DEFAULT_TIMEOUT, not_after: float = math.inf,
    ) -> None:  # fmt: skip
        super().__init__(plan, {**files, _START: weights}, interpreter, timeout, not_after)
        self._steps = self.worker.keep(_Steps, cast(Loaded, self.loaded.handle), training)

    def check(self, samples: Sequence[Sample], tolerance: float) -> Verdict:
        return self._steps.call(_Steps.check, samples, tolerance)

    def timer(self, feeds: Arrays) -> Callable[[int], list[float]]:
        self._steps.call(_Steps.hold, batch_of(feeds))
        return lambda calls: self._steps.call(_Steps.time, calls)


class _Steps:
    def __init__(self, loaded: Loaded, training: Training) -> None:
        self._stepper = Stepper(training, _resident(loaded))
        self._batch: Arrays = {}

    def check(self, samples: Sequence[Sample], tolerance: float) -> Verdict:
        weights = read_weights(scratch_folder() / _START)
        verdict = check_training(self._stepper, weights, samples, tolerance)
        self._stepper.start(weights)  # momentum from other batches would decay into subnormal numbers, which are slow
        return verdict

    def hold(self, batch: Arrays) -> None:
        self._batch = batch
        self._stepper.start(read_weights(scratch_folder() / _START))

    def time(self, calls: int) -> list[float]:
        return time_calls(partial(self._stepper.step, self._batch, 1, TIMING_LR), calls)


def _resident(loaded: Loaded) -> Resident:
    return Resident(loaded.runner)
