"""How much memory this process has held, and how busy other programs keep the processor."""

import re
import sys
import time
from pathlib import Path

from accelc.measure.machine import usable_processors

_SPINNING_SECONDS = 0.25
"""How long the threads of an engine may stay awake after its last call."""
_WATCH_SECONDS = 0.25
_BUSY_PROCESSORS = 0.5
_BUSY_SHARE = 0.12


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


def busy_processors() -> float:
    """How many processors' worth of work is going on, or zero if too little to disturb a timing.

    The caller's own workers must be idle meanwhile.
    """
    import psutil  # workers import this module, and may lack it

    time.sleep(_SPINNING_SECONDS)
    percents = psutil.cpu_percent(_WATCH_SECONDS, percpu=True)
    ours = [percents[number] for number in usable_processors() if number < len(percents)]
    busy = float(sum(ours) / 100)
    return busy if busy >= max(_BUSY_PROCESSORS, _BUSY_SHARE * len(ours)) else 0.0
