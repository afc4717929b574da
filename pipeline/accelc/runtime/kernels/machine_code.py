"""Makes the kernels' machine code callable. The same bytes serve Linux, Windows and macOS."""

import ctypes
import platform
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..devices import cpu_features
from ..errors import UnavailableError
from ..executable import executable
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
    cpu_features()  # obtains the system's leave to use AMX
    words = np.array([*map(_address_of, symbols.imports), sys.platform == "win32"], np.uint64)
    start, memory = executable(code[: -words.nbytes] + words.tobytes())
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
