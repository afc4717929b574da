"""This machine's own processor."""

from accelc.engines import openvino
from accelc.engines.ort import engine as ort
from accelc.engines.tvm.engine import cpu_space
from accelc.targets.base import Route, Target

CPU = Target(
    name="cpu",
    routes=(
        Route("ort", "cpu", ("onnxruntime",), ort.cpu_space),
        Route("openvino", "openvino", ("openvino",), openvino.cpu_space),
        Route("tvm", "llvm", ("apache-tvm-ffi", "apache-tvm-ffi-orcjit"), lambda device, _: cpu_space(device)),
    ),
    untuned=ort.CPU_DEFAULT,
)
