"""Any DirectX 12 GPU, through DirectML."""

import sys

from accelc.engines.ort import engine as ort
from accelc.targets import hardware
from accelc.targets.base import Route, Target


def _absence() -> str | None:
    return hardware.no_gpu() if sys.platform == "win32" or hardware.is_wsl() else "DirectML needs Windows."


DML = Target(
    name="dml",
    aliases=("directml",),
    routes=(Route("ort", "dml", ("onnxruntime-directml",), ort.dml_space),),
    untuned=ort.DML_DEFAULT,
    absence=_absence,
)
