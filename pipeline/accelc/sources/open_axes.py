"""Names and sizes for the axes that a model file leaves open."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Signature
from accelc.sources.examples import named_tensors, to_numpy
from accelc.sources.layouts import BATCH, Axis, Input

Declared = tuple[str, np.dtype[Any], Sequence[int | str | None]]
"""An input's name, type and axes, each a size, a symbol, or None for an axis with neither."""

_INVENTED = re.compile(r"(unk__|[su]|dim_?|None|p2o.DynamicDimension.)\d*|.*_dynamic_axes_\d+", re.IGNORECASE)
_UNKNOWN = ("?", "-1", "None")  # written by some exporters for every open axis, whether alike or not
_IMAGE_SIDE, _IMAGE_CHANNELS, _TOKENS, _AUDIO_SAMPLES, _OTHER = 224, 3, 128, 16000, 64


def declared_inputs(declared: Sequence[Declared]) -> tuple[Input, ...]:
    names: dict[object, str] = {}
    sizes: dict[str, int] = {}
    inputs = []
    for position, (name, dtype, shape) in enumerate(declared):
        axes = []
        for index, symbol in enumerate(shape):
            if isinstance(symbol, int):
                axes.append(Axis(symbol, kind="fixed"))
                continue
            key = symbol if symbol and symbol not in _UNKNOWN else (position, index)
            if key not in names:
                names[key] = _name(symbol, index, position, list(names.values()))
            size = sizes.setdefault(names[key], _likely_size(names[key], name, dtype, shape, index))
            axes.append(Axis(size, names[key], "open"))
        inputs.append(Input(name, dtype, tuple(axes)))
    return tuple(inputs)


def with_examples(inputs: Sequence[Input], example_inputs: object) -> tuple[Input, ...]:
    """Examples, by name or in order, give open axes their sizes."""
    given = {name: to_numpy(tensor) for name, tensor in named_tensors(example_inputs)}
    names = [item.name for item in inputs]
    if set(given) != set(names) and (isinstance(example_inputs, Mapping) or len(given) != len(names)):
        raise InputError(f"The example inputs do not fit the model, whose inputs are: {', '.join(names)}.")
    arrays = given if set(given) == set(names) else dict(zip(names, given.values(), strict=True))
    signature = Signature(tuple(item.spec for item in inputs), ())
    if misfit := signature.misfit({name: array.shape for name, array in arrays.items()}):
        raise InputError(misfit)
    return tuple(
        replace(
            item,
            axes=tuple(replace(axis, size=size) for axis, size in zip(item.axes, arrays[item.name].shape, strict=True)),
            example=arrays[item.name].astype(item.dtype),
        )
        for item in inputs
    )


def _name(symbol: str | None, index: int, position: int, taken: list[str]) -> str:
    word = "" if symbol is None or _INVENTED.fullmatch(symbol) else re.sub(r"\W+", "_", symbol, flags=re.ASCII)
    word = word.strip("_")
    if "batch" in word.lower() or (index == 0 and (not word or (BATCH not in taken and not _is_length(word)))):
        return BATCH
    word = word if word[:1].isalpha() else f"axis{index}"
    return f"{word}_of_input{position}" if word in taken else word


def _is_length(word: str) -> bool:
    return any(part in word.lower() for part in ("seq", "len", "time"))


def _likely_size(axis: str, name: str, dtype: np.dtype[Any], shape: Sequence[int | str | None], index: int) -> int:
    if axis == BATCH:
        return 1
    if len(shape) == 4:
        channels = 3 if shape[3] in (1, 3, 4) else 1
        return _IMAGE_CHANNELS if index == channels else _IMAGE_SIDE
    if dtype.kind != "f" or "mask" in name:
        return _TOKENS
    is_audio = len(shape) == 2 and re.search("audio|wav|input_values|speech", name, re.IGNORECASE)
    return _AUDIO_SAMPLES if is_audio else _OTHER
