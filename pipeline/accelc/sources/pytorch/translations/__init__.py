"""Spellings in ONNX for the operators that PyTorch's exporter gets wrong, computes naively or lacks."""

from . import exponentials, layers
from .table import TABLE, own_decompositions

__all__ = ["TABLE", "exponentials", "layers", "own_decompositions"]
