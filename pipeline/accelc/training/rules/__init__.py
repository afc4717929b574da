"""One small rule for each operator: either its gradient, or its definition in operators that have one.

docs/gradients.md says how to add one.
"""

# Each enters its rules in the two tables.
from . import activations, arithmetic, dropout, movement, norms, products, recurrent, reductions, windows  # noqa: F401
from .base import DEFINITIONS, GRADIENTS

__all__ = ["DEFINITIONS", "GRADIENTS"]
