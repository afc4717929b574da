"""wgpu's C interface. Its Python classes cost too much for each launch, and allow only one instance in a process."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import EngineError, UnavailableError, engine_error, message_of
from ..tensors import Array
from .base import if_driver_lives

try:
    from wgpu.backends.wgpu_native import ffi, lib
except (ImportError, OSError, RuntimeError) as error:
    raise UnavailableError(f"wgpu cannot be loaded ({message_of(error)}).", "Run: pip install wgpu==0.33.0") from error

__all__ = ["Connection", "ffi", "lib", "owned", "text_of", "text_view"]

_PREAMBLE = "Caused by:"


class Connection:
    """An open device.

    wgpu reports an error to a callback and goes on, but aborts the process if what failed is then submitted. So every
    call is checked. It also aborts if it is in a submission or a wait when it learns that the device is lost.
    """

    def __init__(self, name: str, adapter: Any, features: Sequence[int], limits: Any) -> None:
        errors: list[str] = []
        losses: list[str] = []
        mappings: list[int] = []
        opened: list[tuple[Any, str]] = []
        self._name, self._errors, self._losses, self._mappings = name, errors, losses, mappings
        callbacks = on_error, on_loss, on_map, on_open = (
            ffi.callback("WGPUUncapturedErrorCallback", lambda _, kind, text, *data: errors.append(text_of(text))),
            ffi.callback("WGPUDeviceLostCallback", lambda _, reason, text, *data: losses.append(text_of(text))),
            ffi.callback("WGPUBufferMapCallback", lambda status, text, *data: mappings.append(status)),
            ffi.callback("WGPURequestDeviceCallback", lambda _, it, text, *data: opened.append((it, text_of(text)))),
        )
        wanted, at_once = ffi.new("WGPUFeatureName[]", features), lib.WGPUCallbackMode_AllowSpontaneous
        request = {
            "requiredFeatureCount": len(wanted),
            "requiredFeatures": wanted,
            "requiredLimits": limits,
            "deviceLostCallbackInfo": {"mode": at_once, "callback": on_loss},
            "uncapturedErrorCallbackInfo": {"callback": on_error},
        }
        answer = ffi.new("WGPURequestDeviceCallbackInfo *", {"mode": at_once, "callback": on_open})
        lib.wgpuAdapterRequestDevice(adapter, ffi.new("WGPUDeviceDescriptor *", request), answer[0])
        ((device, refusal),) = opened
        if not device:
            cause = " ".join(refusal.split(_PREAMBLE)[-1].split())
            raise UnavailableError(f"{name} cannot be opened: {cause}", "Update the graphics driver.")
        self.device, self.queue = owned("Device", device), owned("Queue", lib.wgpuDeviceGetQueue(device))
        self._on_map = ffi.new("WGPUBufferMapCallbackInfo *", {"mode": at_once, "callback": on_map})
        weakref.finalize(self, if_driver_lives(_settle), self.device, self.queue, losses, callbacks)

    def check(self, failure: str) -> None:
        if self._losses:
            hint = "A faulty driver can cause that, and so can a kernel that takes too long."
            raise EngineError(f"{self._name} {failure}: the device was lost.", hint)
        if self._errors:
            first = self._errors[0].split(_PREAMBLE, 1)[-1]
            self._errors.clear()
            raise engine_error(f"{self._name} {failure}", Exception(first))

    def create(self, kind: str, failure: str, **fields: Any) -> Any:
        descriptor = ffi.new(f"WGPU{kind}Descriptor *", fields)
        made = owned(kind, getattr(lib, f"wgpuDeviceCreate{kind}")(self.device, descriptor))
        self.check(failure)
        return made

    def encoder(self) -> Any:
        return owned("CommandEncoder", lib.wgpuDeviceCreateCommandEncoder(self.device, ffi.NULL))

    def finish(self, encoder: Any, failure: str) -> Any:
        commands = owned("CommandBuffer", lib.wgpuCommandEncoderFinish(encoder, ffi.NULL))
        self.check(failure)
        return commands

    def submit(self, submissions: Iterable[Any]) -> None:
        for commands in submissions:
            lib.wgpuQueueSubmit(self.queue, 1, [commands])

    def wait(self) -> None:
        lib.wgpuDevicePoll(self.device, True, ffi.NULL)

    def copy_out(self, buffer: Any, content: Array, failure: str) -> None:
        """If this is interrupted, the buffer may stay mapped, and must not be used again."""
        self.wait()  # first, since Ctrl-C would be lost in the callback
        self._mappings.clear()
        lib.wgpuBufferMapAsync(buffer, lib.WGPUMapMode_Read, 0, content.size, self._on_map[0])
        self.check(failure)
        self.wait()
        if self._mappings != [lib.WGPUMapAsyncStatus_Success]:
            raise EngineError(f"{self._name} {failure}: its memory could not be mapped.")
        ffi.memmove(content, lib.wgpuBufferGetConstMappedRange(buffer, 0, content.size), content.size)
        lib.wgpuBufferUnmap(buffer)


def _settle(device: Any, queue: Any, losses: list[str], callbacks: object) -> None:
    """Lets the work end, with the callbacks alive. A lost device is never released, since that waits and so aborts."""
    if losses:
        lib.wgpuDeviceAddRef(device)
    else:
        lib.wgpuDevicePoll(device, True, ffi.NULL)


def owned(kind: str, handle: Any) -> Any:
    """Released with its last reference."""
    return ffi.gc(handle, if_driver_lives(getattr(lib, f"wgpu{kind}Release")))


def text_view(text: bytes) -> tuple[Any, int]:
    """A WGPUStringView, which is valid while the tuple lives."""
    return ffi.from_buffer(text), len(text)


def text_of(view: Any) -> str:
    return bytes(ffi.buffer(view.data, view.length)).decode(errors="replace") if view.data else ""
