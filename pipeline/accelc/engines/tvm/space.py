"""What the TVM engine can be asked to try."""

from accelc.engines.base import Candidate, Space, Tweak
from accelc.runtime.devices import Device

from .compiler import TvmCompiler


def cpu_space(device: Device) -> Space:
    """One candidate: its choices are made kernel by kernel, in the compiler's own search."""
    default = Candidate("cpu", "tvm", "llvm", rewrites=("fold",), settings={"threads": device.threads})
    return Space(default, compiler=TvmCompiler(), remedy=Tweak({"largest_winograd": 2}))
