"""ONNX Runtime's own kernels for the processor."""

from typing import Any

from ...devices import Device, cpu_device
from ..ort_builds import build_versions
from .base import Attachment, Provider


class Cpu(Provider):
    name = "CPUExecutionProvider"
    title = "ONNX Runtime"
    is_gpu = False

    @classmethod
    def devices(cls) -> list[Device]:
        return [cpu_device(*build_versions())]

    def attach(self, options: Any) -> Attachment:
        return [(self.name, {})]
