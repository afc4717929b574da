"""Any GPU with an OpenCL driver, through tinygrad."""

from accelc.engines import tinygrad
from accelc.targets import hardware
from accelc.targets.base import Route, Target

OPENCL = Target(
    name="opencl",
    aliases=("cl",),
    routes=(Route("tinygrad", "opencl", ("tinygrad",), tinygrad.space_for("opencl", "opencl")),),
    untuned=tinygrad.default_for("opencl", "opencl"),
    absence=hardware.no_gpu,
)
