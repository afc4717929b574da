"""ONNX Runtime, with any of its providers."""

import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library loads

import numpy as np
import onnxruntime as ort

from ..devices import Device, cpu_device
from ..errors import UnavailableError
from ..faults import engine_error, engine_errors
from ..runner import Buffer, Plan, Runner, Settings
from ..tensors import Array, Arrays

ort.disable_telemetry_events()  # for when the application imported it first

_OPTIMISATION_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


class OrtRunner(Runner):
    def __init__(self, root: Path, plan: Plan) -> None:
        options = _session_options(plan.settings)
        providers = None
        with engine_errors("ONNX Runtime cannot load the graph"):
            if plan.provider == "openvino":
                config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
                if "threads" in plan.settings:
                    config["INFERENCE_NUM_THREADS"] = str(plan.settings["threads"])
                options.add_provider_for_devices([_openvino_cpu()], {"load_config": json.dumps({"CPU": config})})
            else:
                providers = ["CPUExecutionProvider"]
            self._session = ort.InferenceSession(str(root / plan.graph), options, providers, enable_fallback=0)
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._binds = bool(plan.settings.get("io_binding"))

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        if provider == "openvino":
            _openvino_cpu()
            return [cpu_device("onnxruntime", "onnxruntime-ep-openvino")]
        return [cpu_device("onnxruntime")]

    def run(self, feeds: Arrays) -> dict[str, Array]:
        try:
            results = self._run_bound(feeds) if self._binds else self._session.run(self._outputs, feeds)
        except Exception as error:
            raise engine_error("ONNX Runtime failed while running", error) from error
        return dict(zip(self._outputs, results, strict=True))

    def upload(self, array: Array) -> Buffer:
        return ort.OrtValue.ortvalue_from_numpy(np.array(array, order="C"))

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        with engine_errors("ONNX Runtime failed while running"):
            binding = self._new_binding()
            for name, buffer in feeds.items():
                binding.bind_ortvalue_input(name, buffer)
            self._session.run_with_iobinding(binding)
            return dict(zip(self._outputs, binding.get_outputs(), strict=True))

    def download(self, buffer: Buffer) -> Array:
        return np.array(buffer.numpy())

    def _run_bound(self, feeds: Arrays) -> Any:
        binding = self._new_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    def _new_binding(self) -> Any:
        # One for each call: threads cannot share a binding, and OpenVINO gives stale results from a reused one.
        binding = self._session.io_binding()
        for name in self._outputs:
            binding.bind_output(name)
        return binding


def _session_options(settings: Settings) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = int(settings.get("threads", 0))
    options.graph_optimization_level = _OPTIMISATION_LEVELS[str(settings.get("optimisation", "all"))]
    if "spinning" in settings:
        options.add_session_config_entry("session.intra_op.allow_spinning", "1" if settings["spinning"] else "0")
    return options


@cache
def _openvino_cpu() -> Any:
    try:
        import onnxruntime_ep_openvino as plugin
    except ImportError as error:
        raise UnavailableError(
            "The OpenVINO plugin is not installed.", "Run: pip install onnxruntime-ep-openvino"
        ) from error
    ort.register_execution_provider_library("accelc-openvino", plugin.get_library_path())
    for device in ort.get_ep_devices():
        if device.ep_name == "OpenVINOExecutionProvider" and device.ep_metadata.get("ov_device") == "CPU":
            return device
    raise UnavailableError("The OpenVINO plugin offers no CPU device.")
