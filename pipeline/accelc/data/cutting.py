"""Cuts a file's arrays into samples, for a model whose inputs share no batch axis."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, Arrays, TensorSpec


def are_rows(arrays: Arrays, inputs: Sequence[TensorSpec]) -> bool:
    """Whether all run along one batch axis, apart from single numbers that hold for every row."""
    if any(spec.shape and arrays[spec.name].ndim > len(spec.shape) for spec in inputs):
        return False
    lengths = {len(arrays[spec.name]) for spec in inputs if spec.shape or arrays[spec.name].size > 1}
    return len(lengths) <= 1 and len({spec.shape[0] for spec in inputs if spec.shape}) <= 1


def whole_samples(path: Path, arrays: Arrays, inputs: Sequence[TensorSpec]) -> list[dict[str, Array]]:
    """An array in its input's own shape is one sample, and holds for all if other inputs have several.

    Those are stacked on a further axis, or joined along the first, where the last may fall short.
    """
    pieces = {spec.name: _pieces(arrays[spec.name], spec) for spec in inputs}
    count = max(map(len, pieces.values()))
    for spec in inputs:
        array = arrays[spec.name]
        if array.ndim == len(spec.shape) and isinstance(spec.shape[0], str) and len(array) % count == 0:
            pieces[spec.name] = np.split(array, count)
    if {*map(len, pieces.values())} - {1, count}:
        counts = ", ".join(f"{len(own)} for {name!r}" for name, own in pieces.items())
        raise InputError(f"{path} must have as many samples for each input, and has {counts}.")
    return [{name: own[index % len(own)] for name, own in pieces.items()} for index in range(count)]


def _pieces(array: Array, spec: TensorSpec) -> list[Array]:
    if array.ndim > len(spec.shape):
        return [array[index, ...] for index in range(len(array))]
    size = spec.shape[0]
    return [array] if isinstance(size, str) else [array[at : at + size] for at in range(0, len(array), size)]
