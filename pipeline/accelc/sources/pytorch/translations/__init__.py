"""Spellings in ONNX for the operators that PyTorch's exporter gets wrong, computes naively or lacks."""

from . import layers
from .table import TABLE

__all__ = ["TABLE", "layers"]
