"""Spellings for the operators that PyTorch's exporter gets wrong, computes naively or lacks."""

from importlib import import_module
from pkgutil import iter_modules

from .functions import own_functions
from .table import TABLE, own_decompositions, own_translations_first

for _family in iter_modules(__path__, f"{__name__}."):
    import_module(_family.name)

__all__ = ["TABLE", "own_decompositions", "own_functions", "own_translations_first"]
