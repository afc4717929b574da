"""OpenVINO on the CPU, through its own package: its plugin for ONNX Runtime offers no device on AMD's processors."""

import re
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..devices import Device, cpu_device
from ..errors import EngineError, UnavailableError, engine_error, engine_errors
from ..runner import Buffer, Plan, Runner
from ..tensors import Array, Arrays
from .arguments import checked_settings, native_path, require_32_bits

_CHOICES = {"threads": range(1 << 16), "pinning": (True, False)}
_LONG_LONG = "qQ"
"""Where C has two names for 64 bits, NumPy takes them for one type, and OpenVINO knows only the other."""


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


class OpenVinoRunner(Runner):
    def __init__(self, root: Path, plan: Plan) -> None:
        settings = checked_settings("OpenVINO", _CHOICES, plan.settings)
        config = {
            "INFERENCE_PRECISION_HINT": "f32",  # left alone, it computes in bf16 on CPUs that have it
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": settings["threads"],
            "ENABLE_CPU_PINNING": settings["pinning"],
        }
        with engine_errors("OpenVINO cannot load the graph"):
            core = ov.Core()
            model = _read_model(core, root / plan.graph)
            # Not the tensors' names, of which one tensor can have several.
            self._inputs = [node.friendly_name for node in model.get_parameters()]
            self._outputs = [node.friendly_name.rpartition("/sink_port_")[0] for node in model.get_results()]
            self._compiled = core.compile_model(model, "CPU", config)
            self._fixed = {
                index: (tuple(port.shape), port.element_type.to_dtype())
                for index, port in enumerate(self._compiled.outputs)
                if port.partial_shape.is_static
            }
            self._idle = [self._compiled.create_infer_request()]

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        if provider != "openvino":
            raise UnavailableError(f"This release of accelc has no provider {provider!r}.", "Upgrade accelc.")
        return [cpu_device("openvino")]

    def run(self, feeds: Arrays) -> dict[str, Array]:
        require_32_bits("OpenVINO", feeds)
        try:
            request = self._idle.pop()
        except IndexError:  # other threads have them all
            request = self._compiled.create_infer_request()
        try:
            outputs = self._infer(request, feeds)
        except RuntimeError as error:
            raise engine_error("OpenVINO failed while running", error) from error
        self._idle.append(request)
        return outputs

    def upload(self, array: Array) -> Buffer:
        return np.array(array, order="C")

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        return self.run(feeds)

    def download(self, buffer: Buffer) -> Array:
        return np.array(buffer)

    def _infer(self, request: Any, feeds: Arrays) -> dict[str, Array]:
        """OpenVINO reads the caller's arrays, and writes straight into new ones wherever their shapes are known."""
        for index, name in enumerate(self._inputs):
            given = np.require(feeds[name], requirements=("C_CONTIGUOUS", "WRITEABLE"))
            if given.dtype.char in _LONG_LONG:
                given = given.view(given.dtype.str)
            request.set_input_tensor(index, ov.Tensor(given, shared_memory=True))
        written = {index: np.empty(shape, dtype) for index, (shape, dtype) in self._fixed.items()}
        for index, array in written.items():
            request.set_output_tensor(index, ov.Tensor(array, shared_memory=True))
        request.infer(share_outputs=True)
        return {
            name: written[index] if index in written else np.array(request.get_output_tensor(index).data)
            for index, name in enumerate(self._outputs)
        }


def _read_model(core: Any, path: Path) -> Any:
    try:
        return core.read_model(native_path(path))
    except RuntimeError as error:
        if found := re.search(r"No conversion rule found for operations: (.+)", str(error)):
            raise EngineError(f"OpenVINO has no operator {found[1].strip()}.") from error
        raise
