"""The machine that times were taken on."""

import os
import platform
import sys
from dataclasses import dataclass

from accelc.files import short_hash
from accelc.runtime.devices import cpu_name, usable_cores


@dataclass(frozen=True)
class Machine:
    id: str
    """Tells machines apart without giving away their names."""
    cpu: str
    cores: int
    system: str
    python: str


def this_machine() -> Machine:
    cpu, cores = cpu_name(), usable_cores()
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    identity = short_hash(f"{platform.node()} {cpu} {usable_processors()}")
    return Machine(identity, cpu, cores, system, platform.python_version())


def usable_processors() -> list[int]:
    """Processes pinned to different cores of one computer count as different machines."""
    pinned = getattr(os, "sched_getaffinity", None)
    return sorted(pinned(0) if pinned else range(os.cpu_count() or 1))


def physical_memory() -> int:
    if sys.platform == "win32":
        import ctypes

        kilobytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value * 1024 or 8 << 30  # virtual machines may not say
    else:  # noqa: RET505 (mypy reads platform checks only as branches)
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
