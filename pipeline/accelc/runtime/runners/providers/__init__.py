"""ONNX Runtime's execution providers, each with its own way to be found, configured and cached."""

import onnxruntime as ort

from ...errors import UPGRADE, UnavailableError
from .base import CpuProvider, Provider
from .cuda import Cuda, TensorRt
from .dml import DirectMl
from .rocm import MiGraphX, Rocm
from .webgpu import WebGpu
from .windows_ml import AmdGpu, OpenVino, Qnn, TensorRtRtx

ort.disable_telemetry_events()  # for when the application imported it first

PROVIDERS: dict[str, type[Provider]] = {
    "cpu": CpuProvider,
    "dml": DirectMl,
    "amdgpu": AmdGpu,
    "tensorrt-rtx": TensorRtRtx,
    "openvino": OpenVino,
    "qnn": Qnn,
    "rocm": Rocm,
    "migraphx": MiGraphX,
    "cuda": Cuda,
    "tensorrt": TensorRt,
    "webgpu": WebGpu,
}


def provider_class(name: str) -> type[Provider]:
    if name not in PROVIDERS:
        raise UnavailableError(f"This release of accelc has no provider {name!r}.", UPGRADE)
    return PROVIDERS[name]
