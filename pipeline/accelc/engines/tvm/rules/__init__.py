"""How each ONNX operator that has a template becomes kernels."""

from accelc.engines.tvm.planner import Rule

from . import arithmetic, movement, windows

RULES: dict[str, Rule] = arithmetic.RULES | movement.RULES | windows.RULES
