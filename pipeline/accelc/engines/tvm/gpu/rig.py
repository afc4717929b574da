"""Runs single operators on a GPU for the search, on made-up inputs, and times them by the device's own clock."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from accelc.runtime.errors import EngineError
from accelc.runtime.launchers import launcher_class
from accelc.runtime.launchers.base import Launcher, Span

from ..frontend.network import Launch
from ..ops import Op
from ..search import LoadedKernel, Schedule
from . import Gpu
from .code import GpuTemplate
from .codegen import compile_kernels, is_compiled
from .loaded import LoadedRoutine, functions_of, made_up, uploaded
from .routines import CompiledPhase, as_stored
from .templates import template_for

_EFFORT_PER_SECOND = 4e10
"""For each unit."""


class GpuRig:
    """Opens its device only when a kernel is to run, so it also serves a build for one that is absent."""

    def __init__(self, gpu: Gpu, provider: str = "", index: int = 0) -> None:
        self.gpu, self._provider, self._index = gpu, provider, index
        self.effort_per_second = _EFFORT_PER_SECOND * gpu.units

    @cached_property
    def launcher(self) -> Launcher:
        return launcher_class(self._provider)(self._provider, self._index)

    @property
    def shares_the_processor(self) -> bool:
        return self.launcher.device.software

    def template(self, op: Op) -> GpuTemplate[Any]:
        return template_for(op, self.gpu)

    def is_compiled(self, launch: Launch, schedule: Schedule) -> bool:
        return is_compiled(launch, schedule, self.gpu)

    def load(self, launch: Launch, schedules: Sequence[Schedule]) -> list[LoadedKernel | BaseException]:
        results = compile_kernels([(launch, schedule) for schedule in schedules], self.gpu)
        spans = made_up(self.launcher, launch.tensors)
        return [
            result.exception() or self._loaded(launch, schedule, result.result(), spans)
            for schedule, result in zip(schedules, results, strict=True)
        ]

    def _loaded(
        self, launch: Launch, schedule: Schedule, phases: Sequence[CompiledPhase], spans: list[Span]
    ) -> LoadedKernel | BaseException:
        """A lack of memory is raised, since it may pass, and so must not stand in the logs against a schedule."""
        try:
            functions = functions_of(self.launcher, phases)
        except EngineError as error:
            return error
        if launch.weights:
            packed = self.template(launch.op).packed(launch.weights, schedule)
            spans = [*spans, uploaded(self.launcher, as_stored(packed))]
        return LoadedRoutine(self.launcher, functions, spans, launch.tensors[0])
