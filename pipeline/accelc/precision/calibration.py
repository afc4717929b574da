"""Real samples, divided between setting a precision's ranges and judging the result."""

import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from accelc.data.samples import Reader
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.noise import NOISE, new_pool
from accelc.runtime.tensors import Array, Arrays
from accelc.sources.export import Calibration, Export

_FEWEST_ROWS, _ENOUGH_ROWS, _MOST_ROWS = 12, 100, 256
_MOST_FOR_RANKING, _MOST_FOR_RANGES = 6, 64


def read_calibration(path: Path, export: Export, preprocessing: Mapping[str, Any]) -> Calibration:
    data = Reader(export.signature, preprocessing).read(path).arrays
    if len(lengths := {len(array) for array in data.values()}) != 1:
        counts = ", ".join(f"{len(array)} for {name!r}" for name, array in data.items())
        raise InputError(f"{path} must have as many samples for each input, and has {counts}.")
    for name, array in data.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise InputError(f"{path}: input {name!r} has values that are not numbers.")
    rows = _different_rows(data, lengths.pop())
    if len(rows) < _FEWEST_ROWS:
        raise InputError(
            f"Calibration needs at least {_FEWEST_ROWS} different samples, and {path} has {len(rows)}.",
            f"Give {_ENOUGH_ROWS} or more real ones: half of them only judge the result.",
        )
    if len(rows) < _ENOUGH_ROWS:
        message = f"{path} has {len(rows)} different samples, so accuracy is judged on only {len(rows) // 2}."
        warnings.warn(f"{message} {_ENOUGH_ROWS} or more would say more.", AccelcWarning, stacklevel=2)
    half, few = len(rows) // 2, min(_MOST_FOR_RANKING, len(rows) // 6)
    like = export.samples[0].inputs
    return Calibration(
        for_ranges=_batches(data, rows[half + few :][:_MOST_FOR_RANGES], like),
        for_ranking=_batches(data, rows[half : half + few], like),
        held_out=_batches(data, rows[:half], like),
    )


def _different_rows(data: Arrays, count: int) -> list[int]:
    """Shuffled, since files are often sorted by class. A copy of a row that was seen would prove nothing."""
    found: dict[bytes, int] = {}
    for row in np.random.default_rng(0).permutation(count).tolist():
        found.setdefault(hashlib.sha256(b"".join(array[row].tobytes() for array in data.values())).digest(), row)
        if len(found) == _MOST_ROWS:
            break
    return list(found.values())


def _batches(data: Arrays, rows: list[int], like: Arrays) -> list[dict[str, Array]]:
    """Rows left over are dropped, unless there are too few for even one batch."""
    whole = {name for name, array in data.items() if array.ndim > like[name].ndim}
    sizes = {name: 1 if name in whole else len(like[name]) for name in data}
    size = max(1, *sizes.values())

    def taken(name: str, start: int) -> Array:
        if name == NOISE:
            return new_pool(len(like[name]), seed=rows[start])
        array = data[name].take(np.resize(rows[start:], sizes[name]), axis=0)
        return array[0, ...] if name in whole else array

    return [{name: taken(name, start) for name in like} for start in range(0, max(1, len(rows) - size + 1), size)]
