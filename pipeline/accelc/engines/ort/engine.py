"""What each of ONNX Runtime's providers can be asked to try. `runtime/runners/providers` spells these settings."""

from collections.abc import Mapping

from accelc.engines.base import Candidate, Space, Tweak
from accelc.runtime.devices import Device

CPU_DEFAULT = Candidate("cpu", "ort", "cpu")
DML_DEFAULT = Candidate("dml", "ort", "dml", rewrites=("for-dml",))
ROCM_DEFAULT = Candidate("rocm", "ort", "rocm", rewrites=("for-rocm",))
CUDA_DEFAULT = Candidate("cuda", "ort", "cuda", rewrites=("for-cuda",))
WEBGPU_DEFAULT = Candidate("webgpu", "ort", "webgpu", rewrites=("for-webgpu",))

_GRAPH_CAPTURE = Tweak({"graph_capture": True})


def cpu_space(device: Device, operators: Mapping[str, int]) -> Space:
    has_attention = "Softmax" in operators and "MatMul" in operators
    tweaks = [
        *([Tweak(rewrites=("fold", "transformer-fusions"))] if has_attention else []),
        # Cancels the transposes round each convolution of a channels-last model.
        *([Tweak(rewrites=("fold",))] if {"Conv", "Transpose"} <= operators.keys() else []),
        *thread_tweaks(device),
        Tweak({"spinning": False}),
        Tweak({"io_binding": True}),
        # Leaves out the blocked layout for convolutions, whose reordering can cost more than it gains.
        *([Tweak({"optimisation": "extended"})] if "Conv" in operators else []),
    ]
    return Space(CPU_DEFAULT, tuple(tweaks))


def dml_space(device: Device, operators: Mapping[str, int]) -> Space:
    tweaks = [
        Tweak({"metacommands": False}),  # the driver's own kernels, which are not always its fastest
        Tweak({"graph_fusion": False}),
        # Python can allocate only on the first adapter, and capture needs buffers on the device.
        *([_GRAPH_CAPTURE] if device.index == 0 else []),
        Tweak({"sync_spinning": True}),
    ]
    return Space(DML_DEFAULT, tuple(tweaks))


def rocm_space(device: Device, operators: Mapping[str, int]) -> Space:
    tweaks = [
        *([Tweak({"tunable_ops": True})] if _has_products(operators) else []),
        *([Tweak({"exhaustive_search": True})] if _has_convolutions(operators) else []),
        _GRAPH_CAPTURE,
    ]
    return Space(ROCM_DEFAULT, tuple(tweaks))


def migraphx_space(device: Device, operators: Mapping[str, int]) -> Space:
    is_plugin = "onnxruntime-ep-migraphx" in device.versions
    tweaks = [*([Tweak({"hip_graph": True})] if is_plugin else []), Tweak({"exhaustive_search": True})]
    return Space(Candidate("rocm", "ort", "migraphx", rewrites=ROCM_DEFAULT.rewrites), tuple(tweaks))


def cuda_space(device: Device, operators: Mapping[str, int]) -> Space:
    convolution_tweaks = [
        Tweak({"layout": "nhwc"}),
        Tweak({"fuse_conv_bias": True}),
        Tweak({"conv_search": "heuristic"}),  # the exhaustive search times each layer alone, with cold caches
    ]
    return Space(CUDA_DEFAULT, (_GRAPH_CAPTURE, *(convolution_tweaks if _has_convolutions(operators) else [])))


def tensorrt_space(device: Device, operators: Mapping[str, int]) -> Space:
    default = Candidate("cuda", "ort", "tensorrt", rewrites=CUDA_DEFAULT.rewrites)
    return Space(default, (_GRAPH_CAPTURE, Tweak({"build_effort": 5})))


def webgpu_space(device: Device, operators: Mapping[str, int]) -> Space:
    tweaks = [
        _GRAPH_CAPTURE,
        *([Tweak({"layout": "nchw"})] if _has_convolutions(operators) else []),
        Tweak({"buffer_cache": "simple"}),
        Tweak({"validation": False}),
        # Sums on indices may be quicker on the CPU than on a GPU that has to emulate their type.
        *([Tweak({"int64": False})] if operators.keys() & {"Cast", "Gather", "Shape"} else []),
    ]
    return Space(WEBGPU_DEFAULT, tuple(tweaks))


def thread_tweaks(device: Device) -> list[Tweak]:
    """Engines count the machine's cores and not a container's, and small graphs run fastest on few."""
    counts = {device.threads, max(1, device.threads // 2), 1}
    return [Tweak({"threads": count}) for count in sorted(counts, reverse=True)]


def _has_convolutions(operators: Mapping[str, int]) -> bool:
    return "Conv" in operators or "ConvTranspose" in operators


def _has_products(operators: Mapping[str, int]) -> bool:
    return "MatMul" in operators or "Gemm" in operators
