"""One small rule for each operator: either its gradient, or its definition in operators that have one."""

from . import (  # noqa: F401 (each enters its rules in the two tables)
    activations,
    arithmetic,
    convolution,
    dropout,
    losses,
    movement,
    norms,
    pooling,
    products,
    reductions,
    resize,
)
from .base import DEFINITIONS, GRADIENTS

__all__ = ["DEFINITIONS", "GRADIENTS"]
