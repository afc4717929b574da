"""Asks GPU drivers for their devices, where an engine does not tell their names and versions."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

from ..devices import Device
from ..errors import UnavailableError

_NVIDIA_HINT = "Install NVIDIA's driver, and check it with nvidia-smi."
_ROCM_HINT = "Install ROCm, join the groups render and video, and check it with rocminfo."


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver can run."""
    major, rest = divmod(_number(_cuda(), "cuDriverGetVersion"), 1000)
    return major, rest // 10


def cuda_devices(versions: dict[str, str]) -> list[Device]:
    call = _cuda()
    call("cuInit", 0)
    driver = "CUDA {}.{}".format(*cuda_version())
    return _list(call, ("cuDeviceGetCount", "cuDeviceGetName", "cuDeviceTotalMem_v2"), driver, versions)


def hip_devices(versions: dict[str, str]) -> list[Device]:
    names = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"]
    call = _caller(load_library("ROCm", names, _ROCM_HINT), "ROCm", _ROCM_HINT)
    call("hipInit", 0)
    version = _number(call, "hipRuntimeGetVersion")
    driver = f"HIP {version // 10_000_000}.{version // 100_000 % 100}.{version % 100_000}"
    if override := os.environ.get("HSA_OVERRIDE_GFX_VERSION"):  # it changes which kernels run
        driver += f" with HSA_OVERRIDE_GFX_VERSION={override}"
    devices = _list(call, ("hipGetDeviceCount", "hipDeviceGetName", "hipDeviceTotalMem"), driver, versions)
    # A Ryzen's own graphics may claim more memory than the card beside it, since it borrows the system's.
    return sorted(devices, key=lambda device: device.name.endswith("Graphics"))


def load_library(what: str, names: list[str], hint: str) -> Any:
    errors = []
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            errors.append(error)
    raise UnavailableError(f"{what} is not installed ({errors[0]}).", hint)


def _cuda() -> Callable[..., None]:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    return _caller(load_library("NVIDIA's driver", [name], _NVIDIA_HINT), "NVIDIA's driver", _NVIDIA_HINT)


def _caller(library: Any, what: str, hint: str) -> Callable[..., None]:
    def call(function: str, *arguments: Any) -> None:
        if status := getattr(library, function)(*arguments):
            problem = "finds no GPU" if status == 100 else f"does not work ({function} gave error {status})"
            raise UnavailableError(f"{what} {problem}.", hint)

    return call


def _number(call: Callable[..., None], function: str) -> int:
    number = ctypes.c_int()
    call(function, ctypes.byref(number))
    return number.value


def _list(
    call: Callable[..., None], functions: tuple[str, str, str], driver: str, versions: dict[str, str]
) -> list[Device]:
    """CUDA and HIP differ here only in their functions' names."""
    get_count, get_name, get_memory = functions
    devices = []
    for index in range(_number(call, get_count)):
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        call(get_name, name, len(name), index)
        call(get_memory, ctypes.byref(memory), index)
        devices.append(Device(_text(name.raw), index, driver, versions=versions, memory=memory.value))
    if not devices:
        raise UnavailableError(f"{driver} finds no GPU.")
    return sorted(devices, key=lambda device: -device.memory)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")
