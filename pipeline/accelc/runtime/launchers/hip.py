"""Launches Radeon code through HIP, which comes with ROCm on Linux and with the driver on Windows. Needs HIP 5.7."""

import ctypes
import os
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_uint, c_void_p
from typing import ClassVar

from ..devices import Device, GpuProperties
from .base import Kernel
from .comgr import ROCM_HINT, link, rocm_libraries
from .driver import Driver, DriverError
from .graphs import GraphLauncher, Graphs

# The names are those of hip_runtime_api.h, less hipDeviceAttribute. Their numbers have not changed since HIP 5.
_INTEGRATED, _MULTIPROCESSOR_COUNT, _MAX_SHARED_MEMORY_PER_BLOCK = 16, 63, 74
_MOST_THREADS = 256
"""LLVM marks each of accelc's kernels for no more."""
_ON = re.compile(r"true$|\s*[+-]?0*[1-9]")
"""HIP takes any other value of a variable for off, even `True`."""


class _KernelNode(ctypes.Structure):
    """hipKernelNodeParams."""

    _fields_ = (
        *(("block", c_uint * 3), ("extra", c_void_p), ("function", c_void_p)),
        *(("grid", c_uint * 3), ("arguments", c_void_p), ("shared_bytes", c_uint)),
    )


class HipDriver(Driver):
    title, hint = "ROCm", ROCM_HINT
    prefix, kernel_node = "hip", _KernelNode
    symbols: ClassVar[Mapping[str, str]] = {
        "DeviceGetCount": "hipGetDeviceCount",
        "EventCreate": "hipEventCreateWithFlags",
        "GetErrorName": "hipDrvGetErrorName",
        "GetErrorString": "hipDrvGetErrorString",
        "MemAlloc": "hipMalloc",
        "MemFree": "hipFree",
        "StreamCreate": "hipStreamCreateWithFlags",
    }

    @staticmethod
    def libraries() -> list[str]:
        return rocm_libraries("amdhip64", (7, 6, 5))

    def label(self) -> str:
        version = self.number("RuntimeGetVersion")
        label = f"HIP {version // 10_000_000}.{version // 100_000 % 100}.{version % 100_000}"
        if override := os.environ.get("HSA_OVERRIDE_GFX_VERSION"):  # it changes which kernels run
            label += f" with HSA_OVERRIDE_GFX_VERSION={override}"
        return label

    def devices(self, versions: dict[str, str]) -> list[Device]:
        """A Ryzen's own graphics may have any name, and claim more memory than the card beside it."""

        def rank(device: Device) -> tuple[bool, int]:
            is_integrated = self.number("DeviceGetAttribute", _INTEGRATED, device.index)  # not every HIP knows
            return bool(is_integrated), -self.properties(device.index).units

        found = super().devices(versions)
        with self.required():
            return sorted(found, key=rank) if len(found) > 1 else found

    def luids(self) -> list[int]:
        """What Windows knows each device by, in the order of their indices."""
        with self.required():
            self.call("Init", 0)
            found = []
            for index in range(self.number("DeviceGetCount")):
                self.call("GetDevicePropertiesR0600", properties := (ctypes.c_uint64 * 256)(), index)
                found.append(struct.unpack_from("272xQ", properties)[0])
        return found

    def properties(self, index: int) -> GpuProperties:
        processor = self._processor(index)
        # From gfx10 on, HIP counts pairs of compute units unless it is told not to use them as pairs.
        counts_pairs = len(processor) > len("gfx90a") and _ON.match(os.environ.get("GPU_ENABLE_WGP_MODE", "1"))
        return GpuProperties(
            processor,
            units=self.number("DeviceGetAttribute", _MULTIPROCESSOR_COUNT, index) * (2 if counts_pairs else 1),
            shared_bytes=self.number("DeviceGetAttribute", _MAX_SHARED_MEMORY_PER_BLOCK, index),
            threads=_MOST_THREADS,
        )

    def retain(self, index: int) -> int:
        """HIP's contexts are deprecated, and popping one does not bring the thread's former device back."""
        return index

    def release(self, index: int) -> None:
        pass

    @contextmanager
    def current(self, context: int) -> Iterator[None]:
        former = self.number("GetDevice")
        self.call("SetDevice", context)
        try:
            yield
        finally:
            self.call("SetDevice", former)

    def _processor(self, index: int) -> str:
        """Without features such as `:xnack-`. Under HSA_OVERRIDE_GFX_VERSION, HIP itself names the one asked for."""
        # HIP 6 gave hipDeviceProp_t a new layout, and so the function a new name.
        is_new = hasattr(self._library, "hipGetDevicePropertiesR0600")
        function, offset = ("GetDevicePropertiesR0600", 1160) if is_new else ("GetDeviceProperties", 396)
        self.call(function, properties := (ctypes.c_uint64 * 256)(), index)
        return ctypes.string_at(ctypes.addressof(properties) + offset).decode().partition(":")[0]

    def _error(self, name: str, status: int) -> DriverError:
        self._function("GetLastError")()  # clears it, or PyTorch would take it for its own next kernel's
        return super()._error(name, status)


class HipLauncher(GraphLauncher):
    driver_class = HipDriver

    def _image(self, kernel: Kernel) -> bytes:
        assert self.device.gpu is not None
        return link(kernel, self.device.gpu.architecture)

    def _launch_between_events(self, recording: Graphs) -> None:
        """The events are the stream's, as HIP's manual times work. So the time includes that of starting one graph."""
        self._driver.call("EventRecord", self._events[0], self._stream.handle)
        self._launch(recording.plain)
        self._driver.call("EventRecord", self._events[1], self._stream.handle)


def hip_devices(versions: dict[str, str]) -> list[Device]:
    """As another engine's packages drive them."""
    return HipDriver().devices(versions)
