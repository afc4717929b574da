"""Launches cubins through NVIDIA's driver. Needs one of CUDA 12 or later, and no toolkit."""

import ctypes
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_uint, c_void_p
from typing import ClassVar

from ..devices import Device, GpuProperties
from ..errors import EngineError, UnavailableError
from .base import Dispatch, Kernel
from .driver import Driver
from .graphs import GraphLauncher, Graphs, Loaded

# The names are those of cuda.h, less CU_DEVICE_ATTRIBUTE_.
_MAX_THREADS_PER_BLOCK, _MAX_SHARED_MEMORY_PER_BLOCK, _MULTIPROCESSOR_COUNT = 1, 8, 16
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_REVISED = (
    *("CtxPopCurrent", "CtxPushCurrent", "DevicePrimaryCtxRelease", "DeviceTotalMem", "EventDestroy"),
    *("GraphAddKernelNode", "MemAlloc", "MemFree", "MemcpyDtoHAsync", "MemcpyHtoDAsync", "StreamDestroy"),
)
"""The driver has these under their plain names too, with older arguments or rules."""
_OLDEST_CUDA = 12
_TEGRA = {53, 62, 72, 87, 101, 110}


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        *(("function", c_void_p), ("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint)),
        *(("arguments", c_void_p), ("extra", c_void_p), ("kernel", c_void_p), ("context", c_void_p)),
    )


class CudaDriver(Driver):
    title, hint = "NVIDIA's driver", "Install NVIDIA's driver, and check it with nvidia-smi."
    prefix, kernel_node = "cu", _KernelNode
    symbols: ClassVar[Mapping[str, str]] = {name: f"cu{name}_v2" for name in _REVISED}

    @staticmethod
    def libraries() -> list[str]:
        return ["nvcuda.dll"] if sys.platform == "win32" else ["libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1"]

    def version(self) -> tuple[int, int]:
        with self.required():
            major, rest = divmod(self.number("DriverGetVersion"), 1000)
        return major, rest // 10

    def label(self) -> str:
        return "CUDA {}.{}".format(*self.version())

    def properties(self, index: int) -> GpuProperties:
        if self.version()[0] < _OLDEST_CUDA:
            problem = f"it runs {self.label()}, and accelc's kernels need CUDA {_OLDEST_CUDA}"
            raise UnavailableError(f"{self.title} is too old: {problem}.", "Update it to version 525 or later.")
        device = self.number("DeviceGet", index)

        def ask(attribute: int) -> int:
            return self.number("DeviceGetAttribute", attribute, device)

        return GpuProperties(
            f"sm_{ask(_COMPUTE_CAPABILITY_MAJOR)}{ask(_COMPUTE_CAPABILITY_MINOR)}",
            units=ask(_MULTIPROCESSOR_COUNT),
            shared_bytes=ask(_MAX_SHARED_MEMORY_PER_BLOCK),
            threads=ask(_MAX_THREADS_PER_BLOCK),
        )

    def retain(self, index: int) -> c_void_p:
        return self.create("DevicePrimaryCtxRetain", self.number("DeviceGet", index))

    def release(self, index: int) -> None:
        self.call("DevicePrimaryCtxRelease", self.number("DeviceGet", index))

    @contextmanager
    def current(self, context: c_void_p) -> Iterator[None]:
        self.call("CtxPushCurrent", context)
        try:
            yield
        finally:
            self.create("CtxPopCurrent")


class CudaLauncher(GraphLauncher):
    driver_class = CudaDriver

    @classmethod
    def best_architecture(cls, device: Device, offered: Collection[str]) -> str | None:
        """A cubin runs on its own major version, from its own minor one up. NVIDIA promises that for no Tegra."""
        assert device.gpu is not None
        own = int(device.gpu.architecture.removeprefix("sm_"))
        older = [] if own in _TEGRA else [n for n in range(own - 1, own // 10 * 10 - 1, -1) if n not in _TEGRA]
        return next((name for number in (own, *older) if (name := f"sm_{number}") in offered), None)

    def load(self, kernel: Kernel) -> Loaded:
        try:
            return super().load(kernel)
        except EngineError as error:
            # The driver only says that the image is invalid. From CUDA 13 on, every cubin names its compiler.
            made_by = re.search(rb"Cuda compilation tools, release (\d+)\.", kernel.code)
            if made_by and (needed := int(made_by[1])) > cuda_version()[0]:
                raise EngineError(
                    f"NVIDIA's driver is too old for the kernel {kernel.name}: it runs {self.device.driver}, "
                    f"and the kernel needs CUDA {needed}.",
                    "Update the driver, or compile again with --fresh after: pip install nvidia-cuda-nvrtc-cu12",
                ) from error
            raise

    def _image(self, kernel: Kernel) -> bytes:
        return kernel.code

    def _launch_between_events(self, recording: Graphs) -> None:
        """The events are nodes of the graphs, so the time that the host takes to launch them is left out."""
        if recording.timed is None:
            chains: list[list[Dispatch | c_void_p]] = [list(dispatches) for dispatches in recording.submissions]
            chains[0].insert(0, self._events[0])
            chains[-1].append(self._events[1])
            recording.timed = list(map(self._graph, chains))
        self._launch(recording.timed)


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver can run."""
    return CudaDriver().version()


def cuda_devices(versions: dict[str, str]) -> list[Device]:
    """As another engine's packages drive them."""
    return CudaDriver().devices(versions)
