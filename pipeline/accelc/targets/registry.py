"""Every target, and the names that users give them."""

from accelc.runtime.errors import InputError, did_you_mean
from accelc.targets import hardware
from accelc.targets.base import Target
from accelc.targets.cpu import CPU
from accelc.targets.cuda import CUDA
from accelc.targets.dml import DML
from accelc.targets.opencl import OPENCL
from accelc.targets.rocm import ROCM
from accelc.targets.webgpu import WEBGPU

TARGETS: tuple[Target, ...] = (CPU, DML, ROCM, CUDA, WEBGPU, OPENCL)

_BY_NAME = {name: target for target in TARGETS for name in (target.name, *target.aliases)}

# Makers and interfaces that are not targets, and the targets that reach them, the likeliest to be fast first.
_REACHED_BY = {
    word: targets
    for words, targets in {
        "amd radeon amdgpu": (ROCM, DML, WEBGPU),
        "migraphx": (ROCM,),
        "nvidia geforce": (CUDA, DML, WEBGPU),
        "tensorrt trt": (CUDA,),
        "intel arc xpu": (DML, WEBGPU, OPENCL),
        "vulkan metal mps apple": (WEBGPU,),
        "directx dx12 d3d12 winml": (DML,),
        "openvino llvm x86": (CPU,),
        "gpu": (CUDA, ROCM, DML, WEBGPU),
    }.items()
    for word in words.split()
}

_MAKERS = {
    **dict.fromkeys(("amd", "radeon", "amdgpu"), hardware.AMD),
    **dict.fromkeys(("nvidia", "geforce"), hardware.NVIDIA),
    **dict.fromkeys(("intel", "arc", "xpu"), hardware.INTEL),
}


def parse_target(text: str) -> tuple[Target, int | None]:
    """The target that `text` names, and the device's index if it gives one, as in `dml:1`."""
    name, colon, index = text.strip().lower().partition(":")
    if name not in _BY_NAME:
        raise InputError(f"There is no target {name!r}.", _suggestion(name))
    if colon and not (index.isascii() and index.isdigit()):
        raise InputError(f"The device index in {text!r} is not a whole number.", f"Write {name}, or {name}:0.")
    return _BY_NAME[name], int(index) if colon else None


def _suggestion(name: str) -> str:
    if name not in _REACHED_BY:
        return did_you_mean(name, _BY_NAME)
    targets = _REACHED_BY[name]
    is_made_here = name not in _MAKERS or hardware.no_gpu(_MAKERS[name]) is None
    if fitting := [target for target in targets if is_made_here and target.absence() is None]:
        return f"On this machine, use {_options(fitting)}."
    return f"This machine has no such device. To prepare a model for one that has, use {_options(list(targets))}."


def _options(targets: list[Target]) -> str:
    return " or ".join(f"--target {target.name}" for target in targets)
