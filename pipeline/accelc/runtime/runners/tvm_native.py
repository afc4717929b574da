"""Loads the TVM engine's object code without a linker, and runs it on a pool of threads."""

import ctypes
import queue
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from ..errors import EngineError, UnavailableError
from ..forks import at_fork
from ..tensors import Array

ALIGNMENT = 64
_PATIENCE = 50_000
"""How often a helper looks for the next call before it sleeps: for a few milliseconds."""
_YIELD, _CLOSED, _SLEEP = 1, 2, 3
"""Words of the pool's state."""
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def import_without_torch(name: str) -> Any:
    """TVM's packages import PyTorch wherever it is installed, which takes seconds, but work as well without it."""
    modules: dict[str, Any] = sys.modules
    hide = name not in modules and "torch" not in modules
    if hide:
        modules["torch"] = None
    try:
        return import_module(name)
    except ImportError as error:
        raise UnavailableError(f"The tvm engine cannot be imported: {error}", "Reinstall its packages.") from error
    finally:
        if hide:
            del modules["torch"]


def allocate(size: int) -> Array:
    """Bytes that start at a cache line."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def aligned(array: Array) -> Array:
    """A copy that starts at a cache line."""
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _load(objects: Sequence[bytes]) -> Any:
    try:
        return import_without_torch("tvm_ffi_orcjit").default_session().load_module(objects)
    except RuntimeError as error:
        raise EngineError(f"TVM's compiled code cannot be loaded: {error}", "Compile the model again.") from error


class Library:
    """Object files in memory. Their functions stay at `addresses` for as long as this lives."""

    def __init__(self, objects: Sequence[bytes], functions: int) -> None:
        self._module = _load(objects)
        addresses = np.zeros(functions, np.int64)
        self._module["locate"](addresses.ctypes.data)
        self.addresses: list[int] = addresses.tolist()


@dataclass(frozen=True)
class NativeCall:
    """A function to call once for each task, on any thread, after the call before it has ended."""

    function: int
    tasks: int
    tensors: Sequence[int]
    """Addresses, like `function`."""


class Program:
    """Calls, laid out as the pool reads them."""

    def __init__(self, calls: Sequence[NativeCall], workspaces: Array) -> None:
        self._workspaces = workspaces
        self.tensors = np.array([address for call in calls for address in call.tensors], np.int64)
        """The addresses of all the calls' tensors, which may be changed between runs."""
        words, table = [len(calls), workspaces.ctypes.data, workspaces.shape[1]], self.tensors.ctypes.data
        for call in calls:
            words += [call.function, call.tasks, table]
            table += len(call.tensors) * self.tensors.itemsize
        self._words = np.array(words, np.int64)
        self.address = self._words.ctypes.data


class Pool:
    """The calling thread and its helpers, which start with the first program. Hold `turn` to run one."""

    def __init__(self, code: bytes, threads: int) -> None:
        module = _load([code])
        self._lead, self._assist = module["lead"], module["assist"]
        self._threads = threads
        self._state = allocate((2 + threads) * ALIGNMENT).view(np.int64)
        self._address = self._state.ctypes.data
        self._helpers: list[_Helper] = []
        self.close = weakref.finalize(self, _stop, self._state, self._helpers)
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        """For a process that has none of the pool's threads: a new one, or the child of a fork."""
        self.turn = threading.RLock()
        self._helpers.clear()
        self._state.fill(0)
        self._state[[_YIELD, _SLEEP]] = _ways_to_give_way()

    def workspaces(self, size: int) -> Array:
        """`size` bytes for each thread."""
        size += -size % ALIGNMENT
        return allocate(self._threads * size).reshape(self._threads, size)

    def run(self, program: Program) -> None:
        if not self._helpers and self.close.alive:
            self._helpers += [_Helper(self._assist, self._state, self._threads, n) for n in range(1, self._threads)]
        for helper in self._helpers:
            if helper.alarm.empty():
                helper.alarm.put(True)
        self._lead(self._address, self._threads, program.address)


def _ways_to_give_way() -> list[int]:
    """The addresses of the system's functions that offer a core to others, and that sleep for microseconds."""
    if sys.platform == "win32":
        functions = ctypes.windll.kernel32.SwitchToThread, None  # its shortest sleep is a millisecond
    else:
        functions = ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


class _Helper(threading.Thread):
    def __init__(self, assist: Any, state: Array, threads: int, number: int) -> None:
        super().__init__(name=f"accelc-tvm-{number}", daemon=True)
        self.alarm: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._state = state  # it must outlive the thread
        self._assist = partial(assist, state.ctypes.data, threads, number, _PATIENCE)
        self.start()

    def run(self) -> None:
        while self.alarm.get():
            self._assist()


def _stop(state: Array, helpers: Sequence[_Helper]) -> None:
    state[_CLOSED] = 1  # at exit, a daemon thread may still be running one program after another
    for helper in helpers:
        helper.alarm.put(False)
    for helper in helpers:
        if helper is not threading.current_thread():  # the garbage collector may call this on any thread
            helper.join()


def _reset_pools() -> None:
    for pool in _pools:
        pool.reset()


at_fork(after_in_child=_reset_pools)
