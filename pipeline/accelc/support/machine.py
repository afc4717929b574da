"""The machine that times were taken on."""

import os
import platform
from dataclasses import dataclass

from accelc.runtime.devices import cpu_name, usable_cores
from accelc.support.files import short_hash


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
