"""Makes the kernels' machine code callable. The same bytes serve Linux, Windows and macOS."""

import ctypes
import mmap
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import UnavailableError
from .cpu_program import Symbols

FOR_WINDOWS = "_for_windows"
"""Ends the names of the entries that take their arguments as Windows passes them on x86."""
ON_WINDOWS = re.compile(
    r"mem(set|cpy|move)|(a?(sin|cos|tan)h?|atan2|ceil|erf|exp2?|floor|fmod|log(2|10|1p)?"
    r"|nearbyint|pow|rint|round|trunc)f?"
)
"""The functions that take only integers or only floats, and so can be called across the two conventions."""
GIVING_WAY = ("sched_yield", "usleep")


@dataclass(frozen=True)
class MachineCode:
    addresses: Mapping[str, int]
    lead: Callable[[int, int, int], object]
    assist: Callable[[int, int, int, int], object]
    """With `lead`, the thread pool. Both let go of the interpreter."""
    memory: object
    """Holds the code where it is."""


def load_code(code: bytes, symbols: Symbols) -> MachineCode:
    memory = mmap.mmap(-1, len(code)) if sys.platform != "win32" else _WindowsMemory(len(code))
    start = memory.address if isinstance(memory, _WindowsMemory) else np.frombuffer(memory, np.uint8).ctypes.data
    words = np.array([*map(_address_of, symbols.imports), sys.platform == "win32"], np.uint64)
    ctypes.memmove(start, code[: -words.nbytes] + words.tobytes(), len(code))
    _make_executable(start, len(code))
    addresses = {name: start + offset for name, offset in symbols.offsets.items()}
    ending = FOR_WINDOWS * (sys.platform == "win32" and f"lead{FOR_WINDOWS}" in addresses)
    lead, assist = (
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(addresses[name + ending])
        for name, count in (("lead", 3), ("assist", 4))
    )
    return MachineCode(addresses, lead, assist, memory)


def _address_of(name: str) -> int:
    if sys.platform != "win32":
        function = getattr(ctypes.CDLL(None), name, None) or getattr(_maths(), name, None)
    elif name in GIVING_WAY:  # its shortest sleep is a millisecond
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ON_WINDOWS.fullmatch(name) and getattr(ctypes.cdll.ucrtbase, name, None)
    if not function:
        raise UnavailableError(f"The kernels call {name}, which this system's C library does not offer them.")
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _maths() -> ctypes.CDLL:
    """Only glibc keeps it apart."""
    return ctypes.CDLL("libm.so.6" if platform.libc_ver()[0] == "glibc" else None)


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
