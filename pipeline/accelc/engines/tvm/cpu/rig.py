"""Runs single kernels on this processor for the search, on made-up inputs."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from accelc.runtime.runners.tvm_native import ALIGNMENT, Library, NativeCall, Pool, Program, aligned, allocate
from accelc.runtime.tensors import Array

from ..frontend.network import Launch
from ..frontend.views import View
from ..ops import Op
from ..search import LoadedKernel, Schedule
from ..shapes import round_up
from . import Processor
from .code import CpuTemplate
from .codegen import ObjectCode, compile_kernels, directory_code, is_compiled, pool_code
from .templates import template_for

_COLD_BYTES = 96 * 2**20
_EFFORT_PER_SECOND = 4e10
"""For each thread."""
_NOISE = np.random.default_rng(0).standard_normal(100_003, np.float32)


class CpuRig:
    """Holds what all measurements share: the threads, and memory that takes the place of weights."""

    shares_the_processor = True

    def __init__(self, cpu: Processor) -> None:
        self.cpu = cpu
        self.effort_per_second = _EFFORT_PER_SECOND * cpu.threads
        self._cursor = 0

    def template(self, op: Op) -> CpuTemplate[Any]:
        return template_for(op, self.cpu)

    def is_compiled(self, launch: Launch, schedule: Schedule) -> bool:
        return is_compiled(launch.op, schedule, self.cpu)

    def load(self, launch: Launch, schedules: Sequence[Schedule]) -> list[LoadedKernel | BaseException]:
        results = compile_kernels([(launch.op, schedule) for schedule in schedules], self.cpu)
        memory = [_filled(view) for view in launch.tensors]
        return [
            result.exception() or _CpuKernel(self, launch, memory, schedule, result.result())
            for schedule, result in zip(schedules, results, strict=True)
        ]

    @cached_property
    def pool(self) -> Pool:
        return Pool(pool_code(), self.cpu.threads)

    def cold(self, weights: Array) -> Array:
        """In a network each layer finds its weights in main memory. So no timed call reads those of the one before."""
        size = round_up(weights.nbytes, ALIGNMENT)
        if 2 * size > _COLD_BYTES:
            return weights
        start = self._cursor if self._cursor + size <= _COLD_BYTES else 0
        self._cursor = start + size
        return self._cold[start : start + size]

    @cached_property
    def _cold(self) -> Array:
        memory = allocate(_COLD_BYTES)
        memory.view(np.float32).fill(0.01)
        return memory


class _CpuKernel:
    def __init__(self, rig: CpuRig, launch: Launch, memory: list[Array], schedule: Schedule, code: ObjectCode) -> None:
        self._rig, self._views, self._memory, self._tasks = rig, launch.tensors, memory, code.phases.values()
        self._library = Library([*code.objects.values(), directory_code(list(code.phases))], len(code.phases))
        packed = rig.template(launch.op).pack(launch.weights.array(), schedule) if launch.weights else np.empty(0)
        self._weights = aligned(packed)
        self._scratch, self._workspaces = allocate(code.scratch), rig.pool.workspaces(code.workspace)

    def result(self) -> Array:
        self._memory[0].fill(255)  # as floats, NaN
        self._run([self._weights])
        return self._memory[0].view(self._views[0].dtype).astype(np.float32)

    def seconds(self, calls: int) -> float:
        return self._run([self._rig.cold(self._weights) for _ in range(calls)]) / calls

    def _run(self, weights: Sequence[Array]) -> float:
        tensors = [memory.ctypes.data + view.start for memory, view in zip(self._memory, self._views, strict=True)]
        calls = [
            NativeCall(function, tasks, [self._scratch.ctypes.data, packed.ctypes.data, *tensors])
            for packed in weights
            for function, tasks in zip(self._library.addresses, self._tasks, strict=True)
        ]
        program = Program(calls, self._workspaces)
        start = time.perf_counter()
        self._rig.pool.run(program)
        return time.perf_counter() - start


def _filled(view: View) -> Array:
    """Its whole block. Other types may be indices, of which only zero is safe."""
    if view.block.content is not None:
        return aligned(view.block.content)
    if view.dtype in (np.float32, np.uint8):
        return aligned(np.resize(_NOISE.view(np.uint8), view.block.size))
    return aligned(np.zeros(view.block.size, np.uint8))
