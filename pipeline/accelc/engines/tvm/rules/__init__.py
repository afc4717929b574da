"""How each ONNX operator that has a template becomes kernels."""

from accelc.engines.tvm.planner import Rule

from . import arithmetic, indexing, movement, reductions, windows

RULES: dict[str, Rule] = arithmetic.RULES | indexing.RULES | movement.RULES | reductions.RULES | windows.RULES
