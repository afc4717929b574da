"""The TVM engine as the tuner sees it."""

from typing import TYPE_CHECKING

from accelc.engines.base import Candidate, Space, Tweak
from accelc.engines.tvm.compiler import TvmCompiler
from accelc.runtime.devices import Device

if TYPE_CHECKING:
    pass


def cpu_space(device: Device) -> Space:
    """One candidate: its choices are made kernel by kernel, in the compiler's own search."""
    default = Candidate("cpu", "tvm", "llvm", rewrites=("fold",), settings={"threads": device.threads})
    return Space(default, compiler=TvmCompiler(), remedy=Tweak({"largest_winograd": 2}))
