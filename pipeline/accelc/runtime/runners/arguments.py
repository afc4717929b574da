"""What goes to an engine: checked where it would ignore or mangle it without a word."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import EngineError, InputError
from ..guards import extremes, out_of_range, too_wide
from ..runner import Settings
from ..tensors import Arrays

Choices = Mapping[str, Sequence[Any]]
"""The values that each setting may take. The first is the default."""
OVERFLOW = 0
"""In the place of an axis's size, it marks the guard of an integer's range."""
_WIDE_INTEGERS = frozenset(map(np.dtype, (np.int64, np.uint32, np.uint64)))


def checked_settings(engine: str, choices: Choices, settings: Settings) -> Settings:
    """The settings, with defaults for those that are not given."""
    for key, value in settings.items():
        if key not in choices:
            raise EngineError(f"{engine} has no setting {key!r}.", f"It has {', '.join(sorted(choices))}.")
        if type(value) is not type(choices[key][0]) or value not in choices[key]:
            raise EngineError(f"The setting {key!r} of {engine} cannot be {value!r}.")
    return {key: values[0] for key, values in choices.items()} | settings


def native_path(path: Path) -> str:
    """Engines pass paths on as UTF-8, whatever the locale has had Python make of their bytes."""
    return os.fsencode(path).decode(errors="surrogateescape")


def require_type(name: str, given: Any, dtype: np.dtype[Any]) -> Any:
    """For an array on the host or on a device, which it gives back."""
    if given.dtype != dtype:
        raise InputError(f"Input {name!r} has the wrong type: expected {dtype}, given {given.dtype}.")
    return given


def index_error(operator: str, index: int, size: int) -> InputError:
    if size == OVERFLOW:
        return too_wide(f"{operator} gave an integer", 32, "a GPU")
    return out_of_range(operator, index, size)


def require_32_bits(engine: str, feeds: Arrays) -> None:
    for name, array in feeds.items():
        if array.dtype in _WIDE_INTEGERS:
            low, high = extremes(array)
            if low < -(1 << 31) or high >= 1 << 31:
                raise too_wide(f"Input {name!r} holds integers" if name else "An input holds integers", 32, engine)
