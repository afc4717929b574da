"""Launches OpenCL C through the system's loader. Needs OpenCL 1.2."""

import ctypes
import platform
import sys
import weakref
from ctypes import byref, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ..devices import Device, GpuProperties
from ..errors import EngineError, UnavailableError, message_of
from ..tensors import Array
from .base import ALIGNMENT, Dispatch, Kernel, Launcher, Submissions, device_at, if_driver_lives, load_library

_HINT = "Install the GPU's OpenCL driver (on Debian and Ubuntu: apt install mesa-opencl-icd or intel-opencl-icd)."

# The names are those of cl.h, less CL_.
_DEVICE_TYPE, _DEVICE_MAX_COMPUTE_UNITS, _DEVICE_MAX_WORK_GROUP_SIZE = 0x1000, 0x1002, 0x1004
_DEVICE_MAX_WORK_ITEM_SIZES, _DEVICE_MAX_MEM_ALLOC_SIZE, _DEVICE_GLOBAL_MEM_SIZE = 0x1005, 0x1010, 0x101F
_DEVICE_LOCAL_MEM_SIZE, _DEVICE_NAME, _DRIVER_VERSION, _DEVICE_HOST_UNIFIED_MEMORY = 0x1023, 0x102B, 0x102D, 0x1035
_DEVICE_EXTENSIONS, _DEVICE_UUID_KHR, _DEVICE_BOARD_NAME_AMD = 0x1030, 0x106A, 0x4038
_PROGRAM_BUILD_LOG, _KERNEL_WORK_GROUP_SIZE, _KERNEL_LOCAL_MEM_SIZE = 0x1183, 0x11B0, 0x11B2
_PROFILING_COMMAND_START, _PROFILING_COMMAND_END = 0x1282, 0x1283
_DEVICE_TYPE_CPU, _DEVICE_TYPE_ALL, _QUEUE_PROFILING_ENABLE, _MEM_READ_WRITE = 2, 0xFFFFFFFF, 2, 1
_TICK = 1 / 24e6 if (sys.platform, platform.machine()) == ("darwin", "arm64") else 1e-9
"""In seconds. Apple's chips count with the system's timer, and not in nanoseconds."""

_CAUSES = {
    -2: "the device was lost",
    -4: "the device is out of memory",
    -5: "the device is out of resources, or was lost",
    -6: "the host is out of memory",
    -14: "a kernel failed, or the device was lost",
    -36: "the device was lost",
    -46: "the code has no function of that name",
    -54: "a group has too many threads",
    -61: "the device has no memory of that size in one piece",
}


class _Object(c_void_p):
    """One of the driver's, which is released with its last reference."""

    def owned(self, kind: str) -> "_Object":
        release = if_driver_lives(getattr(_library(), f"clRelease{kind}"))
        weakref.finalize(self, release, c_void_p(self.value)).atexit = False
        return self


@dataclass(frozen=True)
class _Function:
    program: _Object
    name: str
    threads: int


@dataclass(frozen=True)
class _Step:
    arguments: tuple[Any, ...]
    """Of clEnqueueNDRangeKernel, less the event. The kernel is this step's own, and has its tensors."""
    dispatch: Dispatch
    """A kernel does not keep its buffers alive."""


class OpenClLauncher(Launcher):
    def __init__(self, provider: str, index: int) -> None:
        self.device = device_at(index, self.devices(provider), provider)
        self._handle = handle = c_void_p(handles()[index])
        self.largest_memory = _device_number(handle, _DEVICE_MAX_MEM_ALLOC_SIZE) // ALIGNMENT * ALIGNMENT
        try:
            self._context = self._create("Context", "cannot be opened", None, 1, byref(handle), None, None)
            profiling = c_uint64(_QUEUE_PROFILING_ENABLE)
            self._queue = self._create("CommandQueue", "cannot be opened", self._context, handle, profiling)
        except EngineError as error:
            raise UnavailableError(error.message, _HINT) from error
        # A driver may crash if Python ends amid its work.
        weakref.finalize(self, if_driver_lives(_library().clFinish), self._queue)

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        found = [_describe(c_void_p(handle), index) for index, handle in enumerate(handles())]
        return sorted(found, key=lambda device: (device.software, -device.memory))

    def allocate(self, size: int) -> _Object:
        failure = f"has no memory for {size >> 20} MiB more"
        return self._create("Buffer", failure, self._context, c_uint64(_MEM_READ_WRITE), c_size_t(size), None)

    def write(self, memory: _Object, content: Array) -> None:
        self._copy("clEnqueueWriteBuffer", "could not be written to", memory, content)

    def read(self, memory: _Object, size: int) -> Array:
        self._copy("clEnqueueReadBuffer", "could not be read from", memory, content := np.empty(size, np.uint8))
        return content

    def load(self, kernel: Kernel) -> _Function:
        failure, source = f"rejected the kernel {kernel.name}", ctypes.c_char_p(kernel.code)
        program = self._create("ProgramWithSource", failure, self._context, 1, byref(source), None)
        if status := _library().clBuildProgram(program, 1, byref(self._handle), b"", None, None):
            log = _text(_ask("clGetProgramBuildInfo", program, self._handle, _PROGRAM_BUILD_LOG))
            raise self._error(failure, message_of(Exception(log)) if log.strip() else _cause(status))
        built = self._create("Kernel", failure, program, kernel.name.encode())
        threads, shared = (
            _number(_ask("clGetKernelWorkGroupInfo", built, self._handle, question))
            for question in (_KERNEL_WORK_GROUP_SIZE, _KERNEL_LOCAL_MEM_SIZE)
        )
        assert self.device.gpu is not None
        if kernel.threads > threads:
            raise self._error(failure, f"it has {kernel.threads} threads in a group, and the limit is {threads}.")
        if shared > (limit := self.device.gpu.shared_bytes):
            raise self._error(failure, f"it has {shared} bytes of shared memory, and the limit is {limit}.")
        return _Function(program, kernel.name, kernel.threads)

    def record(self, submissions: Submissions) -> list[list[_Step]]:
        return [[self._step(dispatch) for dispatch in dispatches if dispatch.groups] for dispatches in submissions]

    def run(self, recording: list[list[_Step]]) -> None:
        self._enqueue(recording, {})

    def seconds(self, recording: list[list[_Step]]) -> float:
        steps = [step for steps in recording for step in steps]
        if not steps:
            return 0.0
        events = {id(step): _Object() for step in (steps[0], steps[-1])}
        self._enqueue(recording, {step: byref(event) for step, event in events.items()})
        first, last = events[id(steps[0])], events[id(steps[-1])]
        for event in events.values():
            event.owned("Event")
        self._call("clWaitForEvents", "could not run the kernels", 1, byref(last))
        began = _number(_ask("clGetEventProfilingInfo", first, _PROFILING_COMMAND_START))
        return (_number(_ask("clGetEventProfilingInfo", last, _PROFILING_COMMAND_END)) - began) * _TICK

    def _step(self, dispatch: Dispatch) -> _Step:
        function = dispatch.function
        failure = f"cannot run the kernel {function.name}"
        kernel = self._create("Kernel", failure, function.program, function.name.encode())
        values = [value for span in dispatch.tensors for value in (span.memory, c_uint64(span.offset))]
        for number, value in enumerate([*values, c_int32(dispatch.groups.start)]):
            self._call("clSetKernelArg", failure, kernel, number, c_size_t(ctypes.sizeof(value)), byref(value))
        sizes = (byref(c_size_t(size)) for size in (len(dispatch.groups) * function.threads, function.threads))
        return _Step((self._queue, kernel, 1, None, *sizes, 0, None), dispatch)

    def _enqueue(self, recording: list[list[_Step]], events: dict[int, Any]) -> None:
        enqueue = _library().clEnqueueNDRangeKernel
        for steps in recording:
            for step in steps:
                if status := enqueue(*step.arguments, events.get(id(step))):
                    raise self._error(f"could not run the kernel {step.dispatch.function.name}", _cause(status))
            self._call("clFlush", "could not run the kernels", self._queue)

    def _copy(self, function: str, failure: str, memory: _Object, content: Array) -> None:
        if not content.size:  # OpenCL refuses to copy nothing
            self._call("clFinish", failure, self._queue)
            return
        span = c_size_t(0), c_size_t(content.nbytes), c_void_p(content.ctypes.data)
        self._call(function, failure, self._queue, memory, True, *span, 0, None, None)

    def _call(self, function: str, failure: str, *arguments: Any) -> None:
        if status := getattr(_library(), function)(*arguments):
            raise self._error(failure, _cause(status))

    def _create(self, kind: str, failure: str, *arguments: Any) -> _Object:
        function, status = getattr(_library(), f"clCreate{kind}"), c_int32()
        function.restype = _Object
        made: _Object = function(*arguments, byref(status))
        if status.value:
            raise self._error(failure, _cause(status.value))
        return made.owned({"Buffer": "MemObject", "ProgramWithSource": "Program"}.get(kind, kind))

    def _error(self, failure: str, cause: str) -> EngineError:
        return EngineError(f"{self.device.name} {failure}: {cause}")


def handles() -> list[int]:
    """The devices of every platform, in the order of their indices."""

    def listed(function: Any, *arguments: Any) -> list[int]:
        """Empty on an error, which is how OpenCL says that there is none."""
        found, count = (c_void_p * 64)(), c_uint32()
        status = function(*arguments, len(found), found, byref(count))
        return [] if status else [handle for handle in found[: count.value] if handle]

    found = [
        handle
        for driver in listed(_library().clGetPlatformIDs)
        for handle in listed(_library().clGetDeviceIDs, c_void_p(driver), c_uint64(_DEVICE_TYPE_ALL))
    ]
    if not found:
        raise UnavailableError("OpenCL finds no device.", _HINT)
    return found


def opencl_devices(versions: dict[str, str]) -> list[Device]:
    """As another engine's packages drive them."""
    return [replace(device, versions=versions, gpu=None) for device in OpenClLauncher.devices("opencl")]


def identities() -> list[tuple[str, bytes]]:
    """Each device's own name and its UUID, which is zeros if it has none, in the order of their indices."""
    return [
        (_device_text(handle, _DEVICE_NAME), _extra(handle, "cl_khr_device_uuid", _DEVICE_UUID_KHR) or bytes(16))
        for handle in map(c_void_p, handles())
    ]


def _describe(handle: c_void_p, index: int) -> Device:
    # AMD's drivers name a card by its chip.
    board = _text(_extra(handle, "cl_amd_device_attribute_query", _DEVICE_BOARD_NAME_AMD))
    name, driver = board or _device_text(handle, _DEVICE_NAME), _device_text(handle, _DRIVER_VERSION)
    is_cpu = bool(_device_number(handle, _DEVICE_TYPE) & _DEVICE_TYPE_CPU)
    software = is_cpu or "llvmpipe" in name or "Basic Render Driver" in name
    borrows_memory = software or _device_number(handle, _DEVICE_HOST_UNIFIED_MEMORY)
    gpu = GpuProperties(
        "opencl",
        units=_device_number(handle, _DEVICE_MAX_COMPUTE_UNITS),
        shared_bytes=_device_number(handle, _DEVICE_LOCAL_MEM_SIZE),
        threads=min(_device_number(handle, key) for key in (_DEVICE_MAX_WORK_GROUP_SIZE, _DEVICE_MAX_WORK_ITEM_SIZES)),
    )
    memory = 0 if borrows_memory else _device_number(handle, _DEVICE_GLOBAL_MEM_SIZE)
    return Device(name, index, driver, software, memory=memory, gpu=gpu)


@cache
def _library() -> Any:
    names = {"win32": "OpenCL.dll", "darwin": "/System/Library/Frameworks/OpenCL.framework/OpenCL"}
    return load_library("OpenCL", [names.get(sys.platform, "libOpenCL.so.1")], _HINT)


def _ask(function: str, *arguments: Any) -> bytes:
    ask, size = getattr(_library(), function), c_size_t()
    status = ask(*arguments, c_size_t(0), None, byref(size))
    answer = ctypes.create_string_buffer(size.value)
    if status := status or ask(*arguments, size, answer, None):
        raise EngineError(f"OpenCL's {function} failed: {_cause(status)}")
    return answer.raw


def _extra(handle: c_void_p, extension: str, question: int) -> bytes:
    """Empty unless the device has the extension that answers it."""
    has_it = extension in _device_text(handle, _DEVICE_EXTENSIONS).split()
    return _ask("clGetDeviceInfo", handle, question) if has_it else b""


def _device_text(handle: c_void_p, question: int) -> str:
    return _text(_ask("clGetDeviceInfo", handle, question))


def _device_number(handle: c_void_p, question: int) -> int:
    return _number(_ask("clGetDeviceInfo", handle, question))


def _number(answer: bytes) -> int:
    """The first, if there are several."""
    return int.from_bytes(answer[:8], sys.byteorder)


def _text(answer: bytes) -> str:
    return answer.partition(b"\0")[0].decode(errors="replace")


def _cause(status: int) -> str:
    return f"{_CAUSES[status]} (OpenCL's error {status})." if status in _CAUSES else f"OpenCL's error {status}."
