"""Asks GPU drivers for their devices, where an engine does not tell their names and versions."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from typing import Any

from ..devices import Device
from ..errors import UnavailableError

_NVIDIA_HINT = "Install NVIDIA's driver, and check it with nvidia-smi."
_OPENCL_HINT = (
    "Install the GPU's OpenCL driver (on Debian and Ubuntu: apt install mesa-opencl-icd or intel-opencl-icd)."
)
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


def vulkan_devices(versions: dict[str, str]) -> list[Device]:
    """In the order that WebGPU prefers them. It cannot be given an index, so all have index 0."""
    hint = "Install a Vulkan driver."
    vulkan = load_library("Vulkan", ["libvulkan.so.1"], hint)
    call = _caller(vulkan, "Vulkan", hint)
    request = ctypes.create_string_buffer(struct.pack("i", 1), 64)  # a VkInstanceCreateInfo that asks for nothing
    instance, count, handles = ctypes.c_void_p(), ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    call("vkCreateInstance", request, None, ctypes.byref(instance))
    call("vkEnumeratePhysicalDevices", instance, ctypes.byref(count), handles)
    ranked = []
    for handle in handles[: count.value]:
        properties = ctypes.create_string_buffer(1024)
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        _, version, vendor, _, kind, name = struct.unpack_from("5I256s", properties)
        minor = version >> 14 & 0xFF if vendor == 0x10DE else version >> 12 & 0x3FF
        driver = f"{version >> 22}.{minor}.{version >> 6 & 0xFF if vendor == 0x10DE else version & 0xFFF}"
        rank = {2: 0, 1: 1, 4: 3}.get(kind, 2)  # discrete, integrated, any other, CPU
        ranked.append((rank, Device(_text(name), driver=driver, software=kind == 4, versions=versions)))
    vulkan.vkDestroyInstance(instance, None)
    if not ranked:
        raise UnavailableError("Vulkan finds no device.", hint)
    return [device for _, device in sorted(ranked, key=lambda pair: pair[0])]


def opencl_handles() -> list[int]:
    """The devices of every platform, in the order of their indices."""
    library, every_kind = _opencl(), ctypes.c_uint64(0xFFFFFFFF)

    def listed(function: Any, *arguments: Any) -> list[int]:
        """Empty on an error, which is how OpenCL says that there is none."""
        found, count = (ctypes.c_void_p * 64)(), ctypes.c_uint32()
        status = function(*arguments, len(found), found, ctypes.byref(count))
        return [] if status else [handle for handle in found[: count.value] if handle]

    handles = [
        handle
        for platform in listed(library.clGetPlatformIDs)
        for handle in listed(library.clGetDeviceIDs, ctypes.c_void_p(platform), every_kind)
    ]
    if not handles:
        raise UnavailableError("OpenCL finds no device.", _OPENCL_HINT)
    return handles


def opencl_devices(versions: dict[str, str]) -> list[Device]:
    call = _caller(_opencl(), "OpenCL", _OPENCL_HINT)

    def ask(handle: int, question: int) -> bytes:
        answer = ctypes.create_string_buffer(1024)
        call("clGetDeviceInfo", ctypes.c_void_p(handle), question, ctypes.c_size_t(len(answer)), answer, None)
        return answer.raw

    ranked = []
    for index, handle in enumerate(opencl_handles()):
        name, driver = _text(ask(handle, 0x102B)), _text(ask(handle, 0x102D))
        kind, memory, is_integrated = (
            int.from_bytes(ask(handle, key), sys.byteorder) for key in (0x1000, 0x101F, 0x1035)
        )
        software = bool(kind & 2) or "llvmpipe" in name or "Basic Render Driver" in name
        device = Device(name, index, driver, software, versions, memory=0 if software or is_integrated else memory)
        ranked.append(device)
    return sorted(ranked, key=lambda device: (device.software, -device.memory))


def _opencl() -> Any:
    names = {"win32": "OpenCL.dll", "darwin": "/System/Library/Frameworks/OpenCL.framework/OpenCL"}
    return load_library("OpenCL", [names.get(sys.platform, "libOpenCL.so.1")], _OPENCL_HINT)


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
