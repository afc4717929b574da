"""OpenVINO on the CPU, through its own package: its plugin for ONNX Runtime offers no device on AMD's processors."""

import re
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..devices import Device, allowed_threads, cpu_device, is_confined
from ..errors import UPGRADE, EngineError, UnavailableError, engine_error, engine_errors
from ..forks import at_fork
from ..runner import CACHE, NEXT, Buffer, Plan, Runner, first_rows
from ..tensors import Array, Arrays
from .arguments import checked_settings, native_path, require_32_bits
from .tbb import Scheduler

_CHOICES = {"threads": range(1 << 16), "pinning": (True, False), "bf16": (False, True)}
_LONG_LONG = "qQ"
"""Where C has two names for 64 bits, NumPy takes them for one type, and OpenVINO knows only the other."""
_runners: "weakref.WeakSet[OpenVinoRunner]" = weakref.WeakSet()
_loading = threading.Lock()
_paused = ExitStack()


def _import_without_telemetry() -> Any:
    """The package reports each import to Intel, unless it cannot find the module that does so."""
    if "openvino_telemetry" in sys.modules:  # the application's own choice
        return import_module("openvino")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules["openvino_telemetry"]


ov = _import_without_telemetry()
_scheduler = None if sys.platform == "win32" else Scheduler(ov._pyopenvino.__file__)


class OpenVinoRunner(Runner):
    """OpenVINO's threads serve the whole process, and cannot be made anew in the child of a fork.

    So each runner lets go of what it has compiled before a fork, and on either side compiles again for its next call.
    """

    def __init__(self, root: Path, plan: Plan) -> None:
        self._settings = checked_settings("OpenVINO", _CHOICES, plan.settings)
        self.turn = threading.Lock()
        """Held to start a call, and not for its length."""
        self._returning = threading.Lock()
        self._compiled: Any = None
        self._idle: list[Any] = []
        self._requests = 0
        with _loading, engine_errors("OpenVINO cannot load the graph"):
            _runners.add(self)
            self._model = read_model(ov.Core(), root / plan.graph)
            self._inputs, self._outputs = names_in(self._model)
            self._add_request()
            self._fixed = {
                index: (tuple(port.shape), port.element_type.to_dtype())
                for index, port in enumerate(self._idle[0].model_outputs)
                if port.partial_shape.is_static
            }
            _leave_unless_main()

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        if provider != "openvino":
            raise UnavailableError(f"This release of accelc has no provider {provider!r}.", UPGRADE)
        return [cpu_device("openvino")]

    def run(self, feeds: Arrays) -> dict[str, Array]:
        require_32_bits("OpenVINO", feeds)
        with self.turn:
            if not self._idle:
                self._add_request()
            request = self._idle.pop()
        try:
            return self._infer(request, feeds)
        except RuntimeError as error:  # its traceback would keep the request, and so OpenVINO's threads
            raise engine_error("OpenVINO failed while running", error) from error.with_traceback(None)
        finally:
            _leave_unless_main()
            with self._returning:  # or a fork could find it idle while this frame still holds it
                self._idle.append(request)
                del request

    def release(self) -> None:
        """Waits for the calls under way. The caller holds `turn`."""
        while len(self._idle) < self._requests:
            time.sleep(0.001)
        with self._returning:
            self._compiled, self._idle, self._requests = None, [], 0

    def upload(self, array: Array) -> Buffer:
        return np.array(array, order="C")

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        return self.run(feeds)

    def run_in_place(self, feeds: Mapping[str, Buffer], rows: int) -> dict[str, Buffer]:
        outputs = self.run(used := first_rows(feeds, rows))
        for name in (name for name in used if name.startswith(CACHE)):
            used[name][...] = outputs.pop(NEXT + name)
        return outputs

    def download(self, buffer: Buffer) -> Array:
        return np.array(buffer)

    def close(self) -> None:
        with self.turn:
            self.release()

    def _add_request(self) -> None:
        with engine_errors("OpenVINO cannot load the graph"):
            if self._compiled is None:
                config = {
                    "INFERENCE_PRECISION_HINT": "bf16"
                    if self._settings["bf16"]
                    else "f32",  # unasked, it may be either
                    "PERFORMANCE_HINT": "LATENCY",
                    "INFERENCE_NUM_THREADS": allowed_threads(int(self._settings["threads"])),
                    "ENABLE_CPU_PINNING": self._settings["pinning"] and not is_confined(),
                }
                self._compiled = ov.Core().compile_model(self._model, "CPU", config)
            self._idle.append(self._compiled.create_infer_request())
            self._requests += 1

    def _infer(self, request: Any, feeds: Arrays) -> dict[str, Array]:
        """OpenVINO reads the caller's arrays, and writes straight into new ones wherever their shapes are known."""
        for index, name in enumerate(self._inputs):
            request.set_input_tensor(index, tensor_over(feeds[name]))
        written = {index: np.empty(shape, dtype) for index, (shape, dtype) in self._fixed.items()}
        for index, array in written.items():
            request.set_output_tensor(index, ov.Tensor(array, shared_memory=True))
        request.infer(share_outputs=True)
        return {
            name: unclipped(written[index] if index in written else np.array(request.get_output_tensor(index).data))
            for index, name in enumerate(self._outputs)
        }


def tensor_over(array: Array) -> Any:
    """In the array's own memory, where that will do."""
    given = np.require(array, requirements=("C_CONTIGUOUS", "WRITEABLE"))
    return ov.Tensor(given.view(given.dtype.str) if given.dtype.char in _LONG_LONG else given, shared_memory=True)


def unclipped(result: Array) -> Array:
    """On its way to float64, an infinity becomes the largest float32."""
    if result.dtype == np.float64:
        result[np.abs(result) == np.finfo(np.float32).max] *= np.inf
    return result


def read_model(core: Any, path: Path) -> Any:
    try:
        model = core.read_model(native_path(path))
    except RuntimeError as error:
        if found := re.search(r"No conversion rule found for operations: (.+)", str(error)):
            raise EngineError(f"OpenVINO has no operator {found[1].strip()}.") from error
        raise
    for step in model.get_ops():
        if step.get_type_name() == "TopK":  # ONNX's keeps equal values in their order
            step.set_attribute("stable", True)
    return model


def names_in(model: Any) -> tuple[list[str], list[str]]:
    """Of its inputs and of its outputs. Not the tensors' names, of which one tensor can have several."""
    inputs = [node.friendly_name for node in model.get_parameters()]
    return inputs, [node.friendly_name.rpartition("/sink_port_")[0] for node in model.get_results()]


def _leave_unless_main() -> None:
    """It is the main thread that forks, as a rule, and none can leave for another."""
    if _scheduler and threading.current_thread() is not threading.main_thread():
        _scheduler.leave()


def _pause(scheduler: Scheduler) -> None:
    """Ends OpenVINO's threads, and holds up every call until `_paused` is closed."""
    _paused.enter_context(_loading)
    for runner in _runners:
        _paused.enter_context(runner.turn)
    with scheduler.ending():  # OpenVINO's own FORCE_TBB_TERMINATE does not wait
        for runner in _runners:
            runner.release()


def _resume() -> None:
    _paused.pop_all().close()


if _scheduler:
    at_fork(after_in_child=_scheduler.inherit)
    at_fork(before=partial(_pause, _scheduler), after_in_parent=_resume, after_in_child=_resume)
