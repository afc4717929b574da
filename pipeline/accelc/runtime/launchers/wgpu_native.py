"""wgpu's C interface. Its Python classes cost too much for each launch, and allow only one instance in a process."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..devices import Device, GpuProperties, package_version
from ..errors import EngineError, UnavailableError, message_of
from ..tensors import Array

try:
    from wgpu.backends.wgpu_native import ffi, lib
except (ImportError, OSError, RuntimeError) as error:
    raise UnavailableError(f"wgpu cannot be loaded ({message_of(error)}).", "Run: pip install wgpu==0.33.0") from error

__all__ = ["Connection", "adapters", "ffi", "lib", "owned", "text_view"]


@dataclass(frozen=True)
class Adapter:
    device: Device
    handle: Any
    limits: Any
    features: tuple[int, ...]


@cache
def adapters(provider: str) -> list[Adapter]:
    if provider != "vulkan":
        raise UnavailableError(f"This system has no {provider}.")
    chain = {"sType": lib.WGPUSType_InstanceExtras}
    extras = ffi.new("WGPUInstanceExtras *", {"chain": chain, "backends": 1})
    instance = lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *", [ffi.addressof(extras.chain)]))
    handles = ffi.new("WGPUAdapter[64]")
    found = []
    for index, handle in enumerate(handles[0 : lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)]):
        info, limits = ffi.new("WGPUAdapterInfo *"), ffi.new("WGPULimits *")
        lib.wgpuAdapterGetInfo(handle, info)
        lib.wgpuAdapterGetLimits(handle, limits)
        wanted = (lib.WGPUFeatureName_ShaderF16, lib.WGPUFeatureName_TimestampQuery)
        features = tuple(feature for feature in wanted if lib.wgpuAdapterHasFeature(handle, feature))
        software = info.adapterType == lib.WGPUAdapterType_CPU
        units = 2 if software else 32 if info.adapterType == lib.WGPUAdapterType_DiscreteGPU else 8
        threads = min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX)
        half = lib.WGPUFeatureName_ShaderF16 in features
        gpu = GpuProperties("wgsl", units, limits.maxComputeWorkgroupStorageSize, threads, half)
        versions = {"wgpu": package_version("wgpu")}
        device = Device(_text(info.device), index, _text(info.description), software, versions, gpu=gpu)
        if not software or os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER") == "1":
            found.append(Adapter(device, handle, limits, features))
    if not found:
        raise UnavailableError("Vulkan finds no device.")
    return found


class Connection:
    """An open device. wgpu reports errors to a callback and goes on, but aborts if what failed is used afterwards."""

    def __init__(self, adapter: Adapter) -> None:
        self._name = adapter.device.name
        self._errors = errors = []
        self._losses = losses = []
        self._mappings = mappings = []
        opened = []
        self._callbacks = on_error, on_loss, on_map, on_open = (
            ffi.callback("WGPUUncapturedErrorCallback", lambda _, kind, message, *data: errors.append(_text(message))),
            ffi.callback("WGPUDeviceLostCallback", lambda _, reason, message, *data: losses.append(_text(message))),
            ffi.callback("WGPUBufferMapCallback", lambda status, message, *data: mappings.append(status)),
            ffi.callback("WGPURequestDeviceCallback", lambda _, it, text, *data: opened.append((it, _text(text)))),
        )
        features, at_once = ffi.new("WGPUFeatureName[]", adapter.features), lib.WGPUCallbackMode_AllowSpontaneous
        request = {
            "requiredFeatureCount": len(features),
            "requiredFeatures": features,
            "requiredLimits": adapter.limits,
            "deviceLostCallbackInfo": {"mode": at_once, "callback": on_loss},
            "uncapturedErrorCallbackInfo": {"callback": on_error},
        }
        answer = ffi.new("WGPURequestDeviceCallbackInfo *", {"mode": at_once, "callback": on_open})
        lib.wgpuAdapterRequestDevice(adapter.handle, ffi.new("WGPUDeviceDescriptor *", request), answer[0])
        ((device, refusal),) = opened
        if not device:
            raise UnavailableError(f"{self._name} cannot be opened: {refusal}", "Update the graphics driver.")
        self.device = owned("Device", device)
        self.queue = owned("Queue", lib.wgpuDeviceGetQueue(device))
        self._on_map = ffi.new("WGPUBufferMapCallbackInfo *", {"mode": at_once, "callback": on_map})

    def check(self, failure: str) -> None:
        if self._losses:
            raise EngineError(f"{self._name} was lost.")
        if self._errors:
            error = EngineError(self._errors[0])
            self._errors.clear()
            raise EngineError(f"{self._name} {failure}: {message_of(error)}")

    def create(self, kind: str, failure: str = "failed", **fields: Any) -> Any:
        descriptor = ffi.new(f"WGPU{kind}Descriptor *", fields)
        made = owned(kind, getattr(lib, f"wgpuDeviceCreate{kind}")(self.device, descriptor))
        self.check(failure)
        return made

    def encoder(self) -> Any:
        return lib.wgpuDeviceCreateCommandEncoder(self.device, ffi.NULL)

    def submit(self, encoder: Any, failure: str) -> None:
        self.submit_all([encoder], failure)

    def submit_all(self, encoders: list[Any], failure: str) -> None:
        lists = [owned("CommandBuffer", lib.wgpuCommandEncoderFinish(encoder, ffi.NULL)) for encoder in encoders]
        for encoder in encoders:
            lib.wgpuCommandEncoderRelease(encoder)
        for commands in lists:
            self.check(failure)
            lib.wgpuQueueSubmit(self.queue, 1, [commands])

    def wait(self) -> None:
        lib.wgpuDevicePoll(self.device, True, ffi.NULL)

    def copy_out(self, buffer: Any, content: Array) -> None:
        self._mappings.clear()
        lib.wgpuBufferMapAsync(buffer, lib.WGPUMapMode_Read, 0, content.size, self._on_map[0])
        self.check("could not be read from")
        self.wait()
        if self._mappings != [lib.WGPUMapAsyncStatus_Success]:
            raise EngineError(f"{self._name} was lost.")
        ffi.memmove(content, lib.wgpuBufferGetConstMappedRange(buffer, 0, content.size), content.size)
        lib.wgpuBufferUnmap(buffer)


def owned(kind: str, handle: Any) -> Any:
    """Released with its last reference, unless Python is ending and may have unloaded the library."""
    release, is_ending = getattr(lib, f"wgpu{kind}Release"), sys.is_finalizing
    return ffi.gc(handle, lambda handle: is_ending() or release(handle))


def text_view(text: bytes) -> tuple[Any, int]:
    return ffi.from_buffer(text), len(text)


def _text(view: Any) -> str:
    return bytes(ffi.buffer(view.data, view.length)).decode(errors="replace") if view.data else ""
