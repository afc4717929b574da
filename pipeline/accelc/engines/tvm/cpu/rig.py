"""Runs single kernels on this processor for the search, on made-up inputs."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from accelc.runtime.kernels.machine_code import load_code
from accelc.runtime.kernels.pool import ALIGNMENT, Phases, Pool, aligned, allocate
from accelc.runtime.tensors import Array

from ..frontend.network import Launch
from ..frontend.views import View
from ..ops import MatrixProduct, Op
from ..search import LoadedKernel, Schedule
from ..shapes import round_up
from ..sizes import evaluated, usual
from . import Processor
from .code import CpuTemplate
from .codegen import ObjectCode, compile_kernels, is_compiled, joined
from .templates import template_for

_COLD_BYTES = 96 * 2**20
_EFFORT_PER_SECOND = 4e10
"""For each thread."""
_NOISE = np.random.default_rng(0).standard_normal(2 * 100_003, np.float32).view(np.uint16)[1::2].copy()
"""Ordinary numbers in bf16, and so, two at a time, in fp32 too."""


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
        return Pool(load_code(*joined((), self.cpu)), self.cpu.threads)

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
        self._rig, self._views, self._memory, self._entries = rig, launch.tensors, memory, code.entries
        self._code = load_code(*joined([code], rig.cpu))
        weights, self._is_warm = launch.weights, isinstance(launch.op, MatrixProduct) and launch.op.warm
        self._weights = aligned(rig.template(launch.op).packed(weights, schedule) if weights else np.empty(0))
        scratch, self._workspace = evaluated([code.scratch, code.workspace], rig.cpu.threads)
        self._scratch = allocate(scratch)
        self._numbers = [evaluated([entry.tasks, *entry.sizes], rig.cpu.threads) for entry in code.entries]

    def result(self) -> Array:
        self._memory[0].fill(255)  # as floats, NaN
        self._run([self._weights])
        return self._memory[0].view(self._views[0].dtype).astype(np.float32)

    def seconds(self, calls: int) -> float:
        if self._is_warm:
            self._run([self._weights])
            return self._run([self._weights] * calls) / calls
        return self._run([self._rig.cold(self._weights) for _ in range(calls)]) / calls

    def _run(self, weights: Sequence[Array]) -> float:
        pairs = zip(self._memory, self._views, strict=True)
        tensors = [memory.ctypes.data + usual(view.start) for memory, view in pairs]
        table, starts = list[int](), []
        for packed in weights:
            for _, *sizes in self._numbers:
                starts.append(len(table) + len(sizes))
                table += [*reversed(sizes), self._scratch.ctypes.data, packed.ctypes.data, *tensors]
        functions = [self._code.addresses[entry.symbol] for entry in self._entries]
        phases = Phases(functions * len(weights), starts, len(table))
        phases.table[:], phases.tasks[:] = table, [tasks for tasks, *_ in self._numbers] * len(weights)
        start = time.perf_counter()
        self._rig.pool.run(phases, self._workspace)
        return time.perf_counter() - start


def _filled(view: View) -> Array:
    """Its whole block. Other types may be indices, of which only zero is safe."""
    if view.block.content is not None:
        return aligned(view.block.content)
    if view.dtype in (np.float32, np.uint8):
        return aligned(np.resize(_NOISE.view(np.uint8), usual(view.block.size)))
    return aligned(np.zeros(usual(view.block.size), np.uint8))
