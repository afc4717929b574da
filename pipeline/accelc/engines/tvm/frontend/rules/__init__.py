"""For each ONNX operator that the templates cover, the rule that turns its nodes into operators of `ops`."""

from ..planner import Rule
from . import arithmetic, movement, reductions, windows

RULES: dict[str, Rule] = arithmetic.RULES | movement.RULES | reductions.RULES | windows.RULES
