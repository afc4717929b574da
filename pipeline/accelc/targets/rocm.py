"""AMD GPUs, through ROCm."""

import os
import sys

from accelc.engines import tinygrad
from accelc.engines.ort import engine as ort
from accelc.targets import hardware
from accelc.targets.base import Route, Target

# Cards for which ROCm's libraries often hold no kernels, and the close relative whose kernels they can run.
_RELATIVES = {
    "gfx1031": ("Radeon RX 6700", "10.3.0"),
    "gfx1032": ("Radeon RX 6600", "10.3.0"),
    "gfx1034": ("Radeon RX 6500", "10.3.0"),
    "gfx1101": ("Radeon RX 7700 or 7800", "11.0.0"),
    "gfx1102": ("Radeon RX 7600", "11.0.0"),
}


def _absence() -> str | None:
    return hardware.no_gpu(hardware.AMD) if sys.platform == "linux" else "ONNX Runtime has ROCm builds only for Linux."


def _advice() -> str | None:
    # Only suggested: the override is unofficial, and applies to every GPU in the process.
    for architecture in hardware.radeon_architectures():
        if architecture in _RELATIVES and "HSA_OVERRIDE_GFX_VERSION" not in os.environ:
            card, version = _RELATIVES[architecture]
            return (
                f"ROCm may hold no kernels for a {card} ({architecture}). "
                f"To have it use a close relative's, run: export HSA_OVERRIDE_GFX_VERSION={version}"
            )
    return None


ROCM = Target(
    name="rocm",
    aliases=("hip",),
    routes=(
        Route("ort", "rocm", ("onnxruntime-rocm",), ort.rocm_space),
        Route("ort", "migraphx", ("onnxruntime-migraphx",), ort.migraphx_space),
        Route("tinygrad", "amd", ("tinygrad",), tinygrad.space_for("rocm", "amd")),
    ),
    untuned=ort.ROCM_DEFAULT,
    absence=_absence,
    advice=_advice,
)
