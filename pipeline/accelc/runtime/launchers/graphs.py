"""The launcher of both CUDA and HIP: one stream, and a graph for each submission.

Graphs are built node by node. Capturing a stream would fail whenever another thread waits for the whole device.
"""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import addressof, byref, c_float, c_int32, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ..devices import Device
from ..errors import EngineError
from ..tensors import Array
from .base import ALIGNMENT, Dispatch, Kernel, Launcher, Submissions, device_at, if_driver_lives
from .driver import Driver, DriverError

_STREAM_NON_BLOCKING = 1
_FUNCTION_MAX_THREADS, _FUNCTION_LOCAL_BYTES = 0, 3
_OUT_OF_MEMORY = 2
_LOST = frozenset({214, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
"""Errors after which a context does no more work: illegal addresses and instructions, time-outs and their like."""


@dataclass(frozen=True)
class Loaded:
    handle: c_void_p
    threads: int
    module: c_void_p


@dataclass
class Graphs:
    submissions: Submissions
    plain: list[c_void_p]
    timed: list[c_void_p] | None = None
    """The same, beginning and ending with an event."""


class _Stream:
    """A stream in the device's shared context. What it owns keeps it alive, and goes with its last reference."""

    def __init__(self, driver: Driver, index: int) -> None:
        self._driver = driver
        self.context = context = driver.retain(index)
        try:
            with driver.current(context):
                self.handle = handle = driver.create("StreamCreate", _STREAM_NON_BLOCKING)
        except DriverError:
            driver.release(index)
            raise

        def close() -> None:
            with suppress(DriverError), driver.current(context):
                driver.call("StreamDestroy", handle)
            driver.release(index)

        _on_last_reference(self, close)

    def own(self, handle: c_void_p, destroyer: str, needs: object = None) -> c_void_p:
        _on_last_reference(handle, self._destroy, destroyer, c_void_p(handle.value), needs)
        return handle

    def wait(self) -> None:
        self._driver.call("StreamSynchronize", self.handle)

    def _destroy(self, destroyer: str, handle: c_void_p, needs: object) -> None:
        with self._driver.current(self.context):
            with suppress(DriverError):
                self.wait()  # for the work that may still use it
            self._driver.call(destroyer, handle)


def _on_last_reference(owner: object, free: Callable[..., None], *arguments: Any) -> None:
    """Not at exit, when the driver frees everything by itself."""

    def finalize() -> None:
        try:
            free(*arguments)
        except DriverError as error:
            if error.status not in _LOST:  # which every call repeats, and the next one with a caller will report
                raise

    weakref.finalize(owner, if_driver_lives(finalize)).atexit = False


class GraphLauncher(Launcher):
    driver_class: ClassVar[type[Driver]]

    def __init__(self, provider: str, index: int) -> None:
        self.device = device_at(index, self.devices(provider), provider)
        self.largest_memory = self.device.memory // ALIGNMENT * ALIGNMENT
        self._driver = driver = self.driver_class()
        with driver.required():
            self._stream = _Stream(driver, index)
            with driver.current(self._stream.context):
                self._events = [self._stream.own(driver.create("EventCreate", 0), "EventDestroy") for _ in range(2)]

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        driver = cls.driver_class()
        with driver.required():
            return [replace(device, gpu=driver.properties(device.index)) for device in driver.devices({})]

    def allocate(self, size: int) -> c_void_p:
        with self._working(f"has no memory for {size >> 20} MiB more"):
            return self._stream.own(self._driver.create("MemAlloc", c_size_t(size)), "MemFree")

    def write(self, memory: c_void_p, content: Array) -> None:
        self._copy("MemcpyHtoDAsync", "could not be written to", memory, c_void_p(content.ctypes.data), content.nbytes)

    def read(self, memory: c_void_p, size: int) -> Array:
        content = np.empty(size, np.uint8)
        self._copy("MemcpyDtoHAsync", "could not be read from", c_void_p(content.ctypes.data), memory, size)
        return content

    def load(self, kernel: Kernel) -> Loaded:
        driver, image, failure = self._driver, self._image(kernel), f"rejected the kernel {kernel.name}"
        with self._working(failure):
            # HIP goes on reading the image where it lies.
            module = self._stream.own(driver.create("ModuleLoadData", image), "ModuleUnload", needs=image)
            handle = driver.create("ModuleGetFunction", module, kernel.name.encode())
            limit = driver.number("FuncGetAttribute", _FUNCTION_MAX_THREADS, handle)
        if kernel.threads > limit:
            cause = f"it has {kernel.threads} threads in a group, and the limit is {limit}."
            raise EngineError(f"{self.device.name} {failure}: {cause}")
        return Loaded(handle, kernel.threads, module)

    def spilled_bytes(self, function: Loaded) -> int:
        with self._working("cannot describe a kernel"):
            return self._driver.number("FuncGetAttribute", _FUNCTION_LOCAL_BYTES, function.handle)

    def record(self, submissions: Submissions) -> Graphs:
        lists = ([dispatch for dispatch in dispatches if dispatch.groups] for dispatches in submissions)
        submissions = list(filter(None, lists))  # drivers refuse an empty grid
        with self._working("cannot record the kernels"):
            return Graphs(submissions, list(map(self._graph, submissions)))

    def run(self, recording: Graphs) -> None:
        with self._working("could not run the kernels"):
            self._launch(recording.plain)

    def seconds(self, recording: Graphs) -> float:
        if not recording.submissions:
            return 0.0
        with self._working("could not run the kernels"):
            self._launch_between_events(recording)
            self._stream.wait()
            self._driver.call("EventElapsedTime", byref(milliseconds := c_float()), *self._events)
        return milliseconds.value / 1000

    @abstractmethod
    def _image(self, kernel: Kernel) -> bytes:
        """Its code, as the driver loads it."""

    @abstractmethod
    def _launch_between_events(self, recording: Graphs) -> None: ...

    def _launch(self, graphs: Sequence[c_void_p]) -> None:
        for graph in graphs:
            self._driver.call("GraphLaunch", graph, self._stream.handle)

    def _graph(self, steps: Sequence[Dispatch | c_void_p]) -> c_void_p:
        """A chain of dispatches and events, ready to launch."""
        driver, stream = self._driver, self._stream
        graph = stream.own(driver.create("GraphCreate", 0), "GraphDestroy", needs=steps)
        after: tuple[Any, c_size_t] = None, c_size_t(0)
        for step in steps:
            if isinstance(step, Dispatch):
                node = self._add_kernel(graph, after, step)
            else:
                node = driver.create("GraphAddEventRecordNode", graph, *after, step)
            after = byref(node), c_size_t(1)
        ready = stream.own(driver.create("GraphInstantiateWithFlags", graph, c_uint64(0)), "GraphExecDestroy", graph)
        driver.call("GraphUpload", ready, stream.handle)
        return ready

    def _add_kernel(self, graph: c_void_p, after: tuple[Any, c_size_t], dispatch: Dispatch) -> c_void_p:
        addresses = [c_uint64(span.memory.value + span.offset) for span in dispatch.tensors]
        values = [*addresses, c_int32(dispatch.groups.start)]
        arguments = (c_void_p * len(values))(*map(addressof, values))  # the driver copies the values
        node = self._driver.kernel_node(
            function=dispatch.function.handle,
            grid=(len(dispatch.groups), 1, 1),
            block=(dispatch.function.threads, 1, 1),
            arguments=addressof(arguments),
        )
        return self._driver.create("GraphAddKernelNode", graph, *after, byref(node))

    def _copy(self, function: str, failure: str, to: c_void_p, source: c_void_p, size: int) -> None:
        with self._working(failure):
            if size:
                self._driver.call(function, to, source, c_size_t(size), self._stream.handle)
            self._stream.wait()

    @contextmanager
    def _working(self, failure: str) -> Iterator[None]:
        try:
            with self._driver.current(self._stream.context):
                yield
        except DriverError as error:
            if error.status in _LOST:
                raise EngineError(f"{self.device.name} was lost: {error}.") from error
            hint = "Try a smaller batch, or end other programs that use it." if error.status == _OUT_OF_MEMORY else None
            raise EngineError(f"{self.device.name} {failure}: {error}.", hint) from error
