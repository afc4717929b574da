"""NVIDIA GPUs."""

from accelc.engines import tinygrad
from accelc.engines.ort import engine as ort
from accelc.targets import hardware
from accelc.targets.base import Route, Target

CUDA = Target(
    name="cuda",
    routes=(
        Route("ort", "cuda", ("onnxruntime-gpu",), ort.cuda_space),
        Route("ort", "tensorrt", ("onnxruntime-gpu",), ort.tensorrt_space),
        Route("tinygrad", "nvidia", ("tinygrad",), tinygrad.space_for("cuda", "nvidia")),
    ),
    untuned=ort.CUDA_DEFAULT,
    absence=lambda: hardware.no_gpu(hardware.NVIDIA),
)
