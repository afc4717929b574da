"""Refuses, by its size alone, what cannot fit in memory."""

import math
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from .errors import InputError

# Samples are held by the framework, by accelc and by each trial at once.
_COPIES_OF_AN_INPUT = 16
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.is_file()]
    return min([physical_memory(), *(int(limit) for limit in limits if limit.isdigit())])


def require_memory(what: str, needed: int, hint: str | None = None) -> None:
    if needed > memory_bytes():
        raise InputError(f"{what} needs {_size(needed)} of memory, and this machine has {_size(memory_bytes())}.", hint)


def require_room_for_inputs(what: str, shapes: Iterable[tuple[int, ...]]) -> None:
    size = 4 * sum(map(math.prod, shapes))
    require_memory(
        f"{what} is {_size(size)} a sample, so checking it",
        size * _COPIES_OF_AN_INPUT,
        "Give a smaller shape or batch.",
    )


def require_room_for_file(path: Path) -> None:
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    require_memory(f"Loading {path}", sum(file.stat().st_size for file in files))


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count < 10**24 else "over 10^24 bytes"


def physical_memory() -> int:
    if sys.platform == "win32":
        import ctypes

        kilobytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value * 1024 or 8 << 30  # virtual machines may not say
    else:  # noqa: RET505 (mypy reads platform checks only as branches)
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        import ctypes

        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is the peak working set
        this_process = ctypes.c_void_p(-1)
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return counters[1]
    elif sys.platform == "linux":  # noqa: RET505 (mypy reads platform checks only as branches)
        # getrusage would count the parent's memory at the time of the fork.
        found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
        return 1024 * int(found[1]) if found else 0
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def forget_peak_memory() -> bool:
    """Lets `peak_memory` start again from what is resident now. False where the system cannot."""
    try:
        with Path("/proc/self/clear_refs").open("r+b", buffering=0) as control:
            control.write(b"5")
    except OSError:
        return False
    return True
