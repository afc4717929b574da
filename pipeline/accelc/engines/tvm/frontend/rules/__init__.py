"""For each ONNX operator that the templates cover, the rule that turns its nodes into operators of `ops`."""

from ..planner import Rule
from . import arithmetic, language, movement, reductions, windows

RULES: dict[str, Rule] = arithmetic.RULES | language.RULES | movement.RULES | reductions.RULES | windows.RULES
