"""One operator's compiled kernels on a device, with made-up inputs. This needs a launcher, and no TVM."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from accelc.runtime.errors import EngineError
from accelc.runtime.kernels.gpu_program import stored_type
from accelc.runtime.launchers.base import Dispatch, Function, Launcher, Recording, Span
from accelc.runtime.launchers.submissions import in_submissions
from accelc.runtime.tensors import Array

from ..frontend.views import View
from ..sizes import usual
from .routines import TOLD, CompiledPhase, as_stored, scratch_bytes, window_of

_NOISE = np.random.default_rng(0).standard_normal(100_003, np.float32)


def functions_of(launcher: Launcher, phases: Sequence[CompiledPhase]) -> list[tuple[CompiledPhase, Function]]:
    """Raises `EngineError` if the driver rejects one, or if one spills."""
    functions = [(phase, launcher.load(phase.kernel)) for phase in phases]
    for phase, function in functions:
        if spilled := phase.binary.spilled_bytes or launcher.spilled_bytes(function):
            raise EngineError(f"it spills {spilled} bytes of registers")
    return functions


class LoadedRoutine:
    def __init__(
        self, launcher: Launcher, phases: Sequence[tuple[CompiledPhase, Function]], spans: Sequence[Span], output: View
    ) -> None:
        """`spans` are the launch's tensors and its packed weights."""
        self._launcher, self._output = launcher, output
        sizes = scratch_bytes([phase for phase, _ in phases])
        scratch = {slot: Span(launcher.allocate(usual(size)), 0, usual(size)) for slot, size in sizes.items()}
        self._written, by_slot = [spans[0], *scratch.values()], dict(enumerate(spans)) | scratch
        self._work = []
        for phase, function in phases:
            if phase.sizes:
                by_slot[TOLD.slot] = uploaded(launcher, as_stored(np.array(usual(phase.sizes), np.int32)))
            own = [by_slot[tensor.slot] for tensor in phase.tensors]
            self._work.append((Dispatch(function, range(usual(phase.groups)), own), usual(phase.effort)))
        self._recordings: dict[int, Recording] = {}

    def result(self) -> Array:
        """All that it writes is NaN at first, so that an element which it skips is noticed."""
        for span in self._written:
            self._launcher.write(span.memory, np.full(span.offset + span.size, 255, np.uint8))
        self._launcher.run(self._recording(1))
        output = self._written[0]
        content = self._launcher.read(output.memory, output.offset + output.size)
        return content.view(stored_type(self._output.dtype)).astype(np.float32)

    def seconds(self, calls: int) -> float:
        return self._launcher.seconds(self._recording(calls)) / calls

    def _recording(self, calls: int) -> Recording:
        if calls not in self._recordings:
            self._recordings[calls] = self._launcher.record(in_submissions(self._work * calls, self._launcher.device))
        return self._recordings[calls]


def made_up(launcher: Launcher, views: Sequence[View]) -> list[Span]:
    """Each with its whole block. Integers may be indices, of which only zero is safe."""
    spans = []
    for view in views:
        content, count, window = view.block.content, usual(view.block.size) // view.dtype.itemsize, window_of(view)
        if content is None:
            noise = {"f": _NOISE, "b": _NOISE > 0}.get(view.dtype.kind, np.zeros_like(_NOISE))
            content = np.resize(noise, count).astype(view.dtype)
        spans.append(replace(uploaded(launcher, as_stored(content)), offset=window.start, size=usual(window.count)))
    return spans


def uploaded(launcher: Launcher, content: Array) -> Span:
    memory = launcher.allocate(content.size)
    launcher.write(memory, content)
    return Span(memory, 0, content.size)
