"""Memory whose bytes the processor may run."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable

import numpy as np

from .errors import UnavailableError


def executable(code: bytes) -> tuple[int, object]:
    """The address of a copy, and what holds it there."""
    # Private, since macOS does not let shared memory be executed.
    memory = mmap.mmap(-1, len(code), access=mmap.ACCESS_COPY) if sys.platform != "win32" else _WindowsMemory(len(code))
    start = memory.address if isinstance(memory, _WindowsMemory) else np.frombuffer(memory, np.uint8).ctypes.data
    ctypes.memmove(start, code, len(code))
    _make_executable(start, len(code))
    return start, memory


class _WindowsMemory:
    """A mapping that Python makes there can never be executed."""

    def __init__(self, size: int) -> None:
        if sys.platform == "win32":
            kernel = ctypes.WinDLL("kernel32")
            kernel.VirtualAlloc.restype, self._free = ctypes.c_void_p, kernel.VirtualFree
            commit_and_reserve, read_and_write = 0x3000, 0x04
            self.address = kernel.VirtualAlloc(None, ctypes.c_size_t(size), commit_and_reserve, read_and_write)
            self._release = ctypes.c_void_p(self.address), ctypes.c_size_t(0), 0x8000
        if not self.address:
            raise MemoryError

    def __del__(self) -> None:
        self._free(*self._release)

    address: int
    _free: Callable[..., int]
    _release: tuple[object, ...]


def _make_executable(start: int, size: int) -> None:
    span = ctypes.c_void_p(start), ctypes.c_size_t(size)
    if sys.platform == "win32":
        kernel, read_and_execute = ctypes.WinDLL("kernel32", use_last_error=True), 0x20
        is_done = kernel.VirtualProtect(*span, read_and_execute, ctypes.byref(ctypes.c_ulong()))
        cause = ctypes.FormatError(ctypes.get_last_error())
        kernel.FlushInstructionCache(ctypes.c_void_p(-1), *span)
    else:
        library = ctypes.CDLL(None, use_errno=True)
        is_done = library.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC) == 0
        cause = os.strerror(ctypes.get_errno())
        if sys.platform == "darwin":  # Linux does this by itself
            library.sys_icache_invalidate(*span)
    if not is_done:
        raise UnavailableError(f"This system does not let the process run the kernels' code: {cause}.")
