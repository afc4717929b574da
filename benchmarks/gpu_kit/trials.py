"""Checks and times a few candidates of one kernel, in one of several workers that share the card."""

import fcntl
from contextlib import contextmanager
from functools import partial

import numpy as np

from accelc.engines.base import KernelRecord
from accelc.engines.tvm.frontend.network import first_line
from accelc.engines.tvm.search import difference
from accelc.runtime.errors import EngineError, UnavailableError

from . import carried

_ROUNDS, _TURN_SECONDS, _MOST_CALLS = 3, 1e-3, 20
_benches = {}


def try_out(kit, case, provider, device, key, schedules):
    """Gives their records. Raises `UnavailableError` for what is no candidate's fault."""
    launch = next(launch for launch in kit.load(case.file("network")).launches if launch.op.key == key)
    prepare, plain = partial(carried.prepare, kit, case, provider, launch), kit.menus[case, provider][key].plain()
    compiled, failures, right = [], [], []
    for schedule in schedules:
        try:
            prepare(schedule)
            compiled.append(schedule)
        except EngineError as error:
            failures.append(KernelRecord(key, schedule, None, first_line(error)))
    try:
        rig, card = _bench(kit, provider, device)
        prepare(plain)
        reference, *loaded = rig.load(launch, [plain, *compiled])
        if isinstance(reference, BaseException):
            raise reference
        expected = card.result_of(reference)
    except EngineError as error:
        raise UnavailableError(f"Its plain schedule fails: {error}") from error
    for schedule, kernel in zip(compiled, loaded, strict=True):
        if isinstance(kernel, BaseException):
            failures.append(KernelRecord(key, schedule, None, first_line(kernel)))
        elif problem := difference(card.result_of(kernel), expected, launch.op):
            failures.append(KernelRecord(key, schedule, None, problem))
        else:
            right.append((schedule, kernel))
    with card.held(fcntl.LOCK_EX):
        times = _seconds([kernel for _, kernel in right])
    return failures + [KernelRecord(key, schedule, time) for (schedule, _), time in zip(right, times, strict=True)]


def _bench(kit, provider, device):
    if provider not in _benches:
        rig, card = carried.rig_for(kit, provider, device), _Card(kit.folder)
        # Loading a kernel also uploads its inputs, which would disturb another worker's timing.
        rig.launcher.write = card.held(fcntl.LOCK_SH)(rig.launcher.write)
        _benches[provider] = rig, card
    return _benches[provider]


def _seconds(kernels):
    """By the device's clock. The card is this worker's alone, so a few turns are enough."""
    calls = [int(np.clip(_TURN_SECONDS / kernel.seconds(1), 1, _MOST_CALLS)) for kernel in kernels]
    turns = [[kernel.seconds(count) for kernel, count in zip(kernels, calls, strict=True)] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*turns, strict=True)]


class _Card:
    """Workers compile at any time, check side by side, and time alone. One that dies lets go of its locks."""

    def __init__(self, folder):
        self._folder, self._is_held = folder, False

    def result_of(self, kernel):
        with self.held(fcntl.LOCK_SH):
            return kernel.result()

    @contextmanager
    def held(self, how):
        if self._is_held:
            yield
            return
        with (self._folder / "card.lock").open("w") as card:
            with (self._folder / "queue.lock").open("w") as queue:  # or checks could keep a timing waiting for ever
                fcntl.flock(queue, fcntl.LOCK_EX)
                fcntl.flock(card, how)
            self._is_held = True
            try:
                yield
            finally:
                self._is_held = False
