"""Operators that TVM's importer lacks or gets wrong, spelled out in others."""

import onnx

from ..rules.relax import IMPORTABLE
from ..speller import Spelling, by_definition
from . import elementwise, open_axes, quantised, recurrent, reductions, sampling, signals, windows

_LACKING = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - IMPORTABLE

SPELLINGS: dict[str, Spelling] = dict.fromkeys(_LACKING, by_definition) | elementwise.SPELLINGS | quantised.SPELLINGS
SPELLINGS |= open_axes.SPELLINGS | recurrent.SPELLINGS | reductions.SPELLINGS
SPELLINGS |= sampling.SPELLINGS | signals.SPELLINGS | windows.SPELLINGS
