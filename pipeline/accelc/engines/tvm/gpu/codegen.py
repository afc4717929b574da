"""Compiles operators' kernels, each only once."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from accelc.runtime.devices import usable_cores
from accelc.runtime.errors import EngineError
from accelc.runtime.launchers.base import Kernel

from ..frontend.network import Launch
from ..ops import Op
from ..search import Schedule
from . import Gpu
from .code import Phase
from .dialects import generate
from .routines import Binary, CompiledPhase, Tensor, tensors_of
from .templates import template_for

_Generator = Callable[[Phase, str, Gpu], Binary]
_Key = tuple[Op, tuple[Tensor, ...], str, Gpu]
_compiled: dict[_Key, Future[list[CompiledPhase]]] = {}
"""Kept for the life of the worker, so that a build reuses what the search compiled."""


def is_compiled(launch: Launch, schedule: Schedule, gpu: Gpu) -> bool:
    return _key(launch, schedule, gpu) in _compiled


def compile_kernels(kernels: Sequence[tuple[Launch, Schedule]], gpu: Gpu) -> list[Future[list[CompiledPhase]]]:
    """Gives finished futures, so that each operator fails alone.

    This thread writes the TIR, which needs the interpreter, while the others run the compilers, which do not.
    """
    keys = [_key(launch, schedule, gpu) for launch, schedule in kernels]
    with ThreadPoolExecutor(usable_cores()) as executor:
        for key, (launch, schedule) in zip(keys, kernels, strict=True):
            if key in _compiled:
                continue
            try:
                _compiled[key] = executor.submit(_compile, *_written(launch, schedule, gpu), gpu, generate)
            except (EngineError, RuntimeError, TypeError, ValueError) as error:
                _compiled[key] = Future()
                _compiled[key].set_exception(error)
    return [_compiled[key] for key in keys]


def compile_with(generator: _Generator, launch: Launch, schedule: Schedule, gpu: Gpu) -> list[CompiledPhase]:
    """With a generator that stops short, this leaves the rest to a machine without TVM, which will `adopt` it."""
    return _compile(*_written(launch, schedule, gpu), gpu, generator)


def adopt(phases: list[CompiledPhase], launch: Launch, schedule: Schedule, gpu: Gpu) -> None:
    """Makes searches and builds take these as if they had been compiled here."""
    _compiled[key := _key(launch, schedule, gpu)] = Future()
    _compiled[key].set_result(phases)


def _key(launch: Launch, schedule: Schedule, gpu: Gpu) -> _Key:
    return launch.op, tensors_of(launch.tensors, launch.weights), json.dumps(schedule, sort_keys=True), gpu


def _written(launch: Launch, schedule: Schedule, gpu: Gpu) -> tuple[list[Phase], str]:
    """Its phases, and the stem of their names."""
    key = _key(launch, schedule, gpu)
    stem = f"{type(launch.op).__name__.lower()}_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    return template_for(launch.op, gpu).phases(schedule, key[1]), stem


def _compile(phases: Sequence[Phase], stem: str, gpu: Gpu, generator: _Generator) -> list[CompiledPhase]:
    compiled = []
    for number, phase in enumerate(phases):
        if phase.threads > gpu.threads or phase.shared_bytes > gpu.shared_bytes:
            needs = f"{phase.threads} threads and {phase.shared_bytes} bytes of shared memory"
            raise EngineError(f"it needs {needs}, and a group may have {gpu.threads} and {gpu.shared_bytes}")
        binary, tensors = (
            generator(phase, name := f"{stem}_{number}", gpu),
            tuple(tensor for tensor, _ in phase.bindings),
        )
        kernel = Kernel(name, binary.code, phase.threads, tuple(not tensor.is_constant for tensor in tensors))
        compiled.append(
            CompiledPhase(kernel, binary, phase.groups, tensors, phase.shared_bytes, phase.effort, phase.sizes)
        )
    return compiled
