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
    return Machine(short_hash(f"{platform.node()} {cpu} {cores}"), cpu, cores, system, platform.python_version())


def physical_memory() -> int:
    if sys.platform == "win32":
        import ctypes

        kilobytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value * 1024 or 8 << 30  # virtual machines may not say
    else:  # noqa: RET505 (mypy reads platform checks only as branches)
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
