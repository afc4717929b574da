"""Any GPU with a Vulkan, Direct3D 12 or Metal driver, through ONNX Runtime's WebGPU plugin."""

from accelc.engines.ort import engine as ort
from accelc.targets import hardware
from accelc.targets.base import Route, Target

WEBGPU = Target(
    name="webgpu",
    routes=(Route("ort", "webgpu", ("onnxruntime", "onnxruntime-ep-webgpu"), ort.webgpu_space),),
    untuned=ort.WEBGPU_DEFAULT,
    absence=hardware.no_gpu,
)
