"""Checks and times schedules for one kernel, on made-up inputs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from accelc.runtime.runners.tvm_native import ALIGNMENT, Call, Library, Pool, Program, allocate
from accelc.runtime.tensors import Array

from .codegen import Compiled, directory_code, pool_code
from .cpu import Cpu
from .kernels.base import Schedule, round_up
from .network import Step
from .views import View

_COLD_BYTES = 96 * 2**20
_TURN_SECONDS = 1e-3
_RANDOM = np.random.default_rng(0)
_NOISE = _RANDOM.standard_normal(100_003, np.float32)


class Rig:
    """What all measurements share: the threads, and memory that stands in for weights.

    In a network each layer finds its weights in main memory. So a timed kernel never reads the same ones twice running.
    """

    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.pool = Pool(pool_code(), cpu.threads)
        self._cold = allocate(_COLD_BYTES)
        self._cold.view(np.float32).fill(0.01)
        self._cursor = 0

    def cold(self, weights: Array) -> Array:
        size = round_up(weights.nbytes, ALIGNMENT)
        if 2 * size > _COLD_BYTES:
            return weights
        start = self._cursor if self._cursor + size <= _COLD_BYTES else 0
        self._cursor = start + size
        return self._cold[start : start + size]


@dataclass(frozen=True)
class Entrant:
    """A schedule, ready to run."""

    compiled: Compiled
    library: Library
    weights: Array
    scratch: Array
    workspaces: Array


class Bench:
    def __init__(self, step: Step, rig: Rig) -> None:
        self._step, self._rig = step, rig
        self._memory = [_filled(view) for view in step.tensors]
        self._addresses = [
            memory.ctypes.data + view.offset * view.dtype.itemsize
            for memory, view in zip(self._memory, step.tensors, strict=True)
        ]

    def enter(self, schedule: Schedule, compiled: Compiled) -> Entrant:
        step, rig = self._step, self._rig
        library = Library([*compiled.objects.values(), directory_code(list(compiled.phases))], len(compiled.phases))
        weights = _aligned(np.empty(0) if step.weights is None else step.kernel.pack(step.weights, schedule, rig.cpu))
        return Entrant(compiled, library, weights, allocate(compiled.scratch), rig.pool.workspaces(compiled.workspace))

    def result(self, entrant: Entrant) -> Array:
        self._memory[0].fill(255)  # as floats, NaN
        self._run(entrant, [entrant.weights])
        return self._memory[0].view(self._step.tensors[0].dtype).astype(np.float32)

    def once(self, entrants: Sequence[Entrant]) -> Array:
        return np.array([self._time(entrant, 1) for entrant in entrants])

    def times(self, entrants: Sequence[Entrant], rounds: int, about: float) -> Array:
        """Each one's seconds for a call: the lower quartile of short turns, in an order that changes by the round."""
        repeats = max(1, min(50, int(_TURN_SECONDS / about)))
        turns = np.empty((rounds, len(entrants)))
        for seconds in turns:
            for number in _RANDOM.permutation(len(entrants)):
                seconds[number] = self._time(entrants[number], repeats)
        return np.asarray(np.quantile(turns, 0.25, axis=0))

    def _time(self, entrant: Entrant, repeats: int) -> float:
        return self._run(entrant, [self._rig.cold(entrant.weights) for _ in range(repeats)]) / repeats

    def _run(self, entrant: Entrant, weights: Sequence[Array]) -> float:
        phases = list(zip(entrant.library.addresses, entrant.compiled.phases.values(), strict=True))
        calls = [
            Call(function, tasks, [entrant.scratch.ctypes.data, packed.ctypes.data, *self._addresses])
            for packed in weights
            for function, tasks in phases
        ]
        program = Program(calls, entrant.workspaces)
        start = time.perf_counter()
        self._rig.pool.run(program)
        return time.perf_counter() - start


def _filled(view: View) -> Array:
    """Other types may be indices, of which only zero is safe."""
    if view.block.content is not None:
        return _aligned(view.block.content)
    if view.dtype in (np.float32, np.uint8):
        return _aligned(np.resize(_NOISE.view(np.uint8), view.block.size))
    return _aligned(np.zeros(view.block.size, np.uint8))


def _aligned(array: Array) -> Array:
    memory = allocate(array.nbytes)
    memory.view(array.dtype).reshape(array.shape)[...] = array
    return memory
