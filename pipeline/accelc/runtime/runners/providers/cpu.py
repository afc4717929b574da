"""The providers that compute on the processor."""

import json
from typing import Any

from ...devices import Device, cpu_device
from ...errors import UnavailableError
from ..ort_builds import build_versions
from .base import Attachment, Provider, plugin_devices


class Cpu(Provider):
    name = "CPUExecutionProvider"
    title = "ONNX Runtime"
    is_gpu = False

    @classmethod
    def devices(cls) -> list[Device]:
        return [cpu_device(*build_versions())]

    def attach(self, options: Any) -> Attachment:
        return [(self.name, {})]


class OpenVino(Provider):
    name = "OpenVINOExecutionProvider"
    title = "OpenVINO"
    is_gpu = False

    @classmethod
    def devices(cls) -> list[Device]:
        cls._cpu()
        return [cpu_device(*build_versions(), "onnxruntime-ep-openvino")]

    def attach(self, options: Any) -> Attachment:
        # Left alone, it computes in bf16 on CPUs that have it.
        config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        if self.settings["threads"]:
            config["INFERENCE_NUM_THREADS"] = str(self.settings["threads"])
        options.add_provider_for_devices([self._cpu()], {"load_config": json.dumps({"CPU": config})})
        return None

    @classmethod
    def _cpu(cls) -> Any:
        for device in plugin_devices("onnxruntime_ep_openvino", cls.title):
            if device.ep_name == cls.name and device.ep_metadata.get("ov_device") == "CPU":
                return device
        raise UnavailableError("The OpenVINO plugin offers no CPU device.")
