"""NVIDIA's two providers."""

import io
import os
from contextlib import redirect_stdout, suppress
from functools import cache, cached_property
from importlib import import_module
from typing import Any, ClassVar

import onnxruntime as ort

from ...devices import Device
from ...errors import advice
from ...launchers.cuda import cuda_devices
from ..ort_builds import build_versions
from .base import OUT_OF_MEMORY, Attachment, Memory, Provider, digit

_LIBRARIES = (
    f"It needs CUDA's and cuDNN's libraries{advice(', which `accelc setup cuda` installs', '')}, and a driver to match."
)
_WITHOUT_TF32 = {"use_tf32": "0"}
"""It keeps only 10 bits of each factor."""


class _Nvidia(Provider):
    setup_hint = "With an NVIDIA GPU, run: accelc setup cuda"
    error_hints: ClassVar[dict[str, str]] = {
        "cuDNN is unavailable": _LIBRARIES,
        "out of memory": OUT_OF_MEMORY,
        "Failed to allocate memory": OUT_OF_MEMORY,
    }

    @classmethod
    def devices(cls) -> list[Device]:
        cls.require_built_in()
        devices = cuda_devices(build_versions())
        cls(devices[0].index, {}).start()
        return devices

    @cached_property
    def memory(self) -> Memory:
        return Memory("cuda", self.index)

    def _cuda_options(self) -> dict[str, str]:
        self.require_built_in()
        _preload_cuda()
        return {"device_id": str(self.index)} | _WITHOUT_TF32


class Cuda(_Nvidia):
    name = "CUDAExecutionProvider"
    title = "CUDA"
    choices: ClassVar[dict[str, Any]] = {
        "conv_search": ("exhaustive", "heuristic"),
        "layout": ("nchw", "nhwc"),
        "fuse_conv_bias": (False, True),
        "graph_capture": (False, True),
    }
    start_hint = _LIBRARIES

    def attach(self, options: Any) -> Attachment:
        return [(self.name, self._cuda_options() | self.spelled())]

    def spelled(self) -> dict[str, str]:
        return _WITHOUT_TF32 | {
            "cudnn_conv_algo_search": str(self.settings["conv_search"]).upper(),
            "prefer_nhwc": digit(self.settings["layout"] == "nhwc"),
            "fuse_conv_bias": digit(self.settings["fuse_conv_bias"]),
            "enable_cuda_graph": digit(self.settings["graph_capture"]),
        }


class TensorRt(_Nvidia):
    name = "TensorrtExecutionProvider"
    title = "TensorRT"
    choices: ClassVar[dict[str, Any]] = {
        "build_effort": (3, 0, 1, 2, 4, 5),
        "graph_capture": (False, True),
        "int8": (False, True),
        "round_weights": (False,),  # that would turn biases into int32, which TensorRT refuses
    }
    start_hint = advice("It needs TensorRT 10. Run: accelc setup cuda --tensorrt", "It needs TensorRT 10.")

    def attach(self, options: Any) -> Attachment:
        leftovers = (Cuda.name, self._cuda_options())
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the provider has no option for it
        with suppress(ImportError):
            import_module("tensorrt_libs")  # loads pip's copy of the libraries; the system may have its own
        caches = {
            "trt_engine_cache_enable": "True",
            "trt_engine_cache_path": str(self.cache),
            "trt_timing_cache_enable": "True",
            "trt_timing_cache_path": str(self.cache),
        }
        return [(self.name, {"device_id": str(self.index)} | self.spelled() | caches), leftovers]

    def spelled(self) -> dict[str, str]:
        return {
            "trt_fp16_enable": "False",  # it takes no digits
            "trt_int8_enable": str(self.settings["int8"]),
            "trt_builder_optimization_level": str(self.settings["build_effort"]),
            "trt_cuda_graph_enable": str(self.settings["graph_capture"]),
        }


@cache
def _preload_cuda() -> None:
    """Loads pip's copies of CUDA and cuDNN. If any is missing, the provider will say which."""
    if hasattr(ort, "preload_dlls"):
        with redirect_stdout(io.StringIO()):
            ort.preload_dlls()
