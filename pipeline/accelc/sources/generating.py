"""Seeded inputs that resemble a model's example, and that it can take."""

from collections.abc import Mapping

import numpy as np

from accelc.runtime.tensors import Array
from accelc.sources.layouts import Input, Layout


def plain_inputs(layout: Layout) -> dict[str, Array]:
    """The inputs least likely to be refused: the example's values, repeated to fill the shapes."""
    return {item.name: _plain(item, np.random.default_rng([0, index])) for index, item in enumerate(layout.inputs)}


def varied_inputs(layout: Layout, seed: int, index_limits: Mapping[str, int]) -> dict[str, Array]:
    """`index_limits` gives, for an input that picks rows of a table, how many rows that has."""
    return {
        item.name: _varied(item, np.random.default_rng([seed, index]), index_limits.get(item.name))
        for index, item in enumerate(layout.inputs)
    }


def repeated_to(array: Array, sizes: tuple[int, ...]) -> Array:
    for axis, size in enumerate(sizes):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array.copy(order="C")


def _plain(item: Input, random: np.random.Generator) -> Array:
    example = item.example
    if example is not None and example.size:
        if example.shape == item.sizes or not _is_continuous(example):
            return repeated_to(example, item.sizes)
        return _varied(item, random, None)
    if item.dtype.kind == "f" and not _is_mask(item):
        return np.asarray(random.random(item.sizes, np.float32), item.dtype)
    return np.full(item.sizes, int(_is_mask(item) or item.dtype.kind == "b"), item.dtype)


def _varied(item: Input, random: np.random.Generator, limit: int | None) -> Array:
    example = item.example if item.example is not None and item.example.size else None
    is_constant = example is None or bool((example == example.flat[0]).all())
    values: Array
    if _is_mask(item):
        if not is_constant or (example is not None and example.flat[0] != 1) or not item.axes:
            return _plain(item, random) if example is None else repeated_to(example, item.sizes)
        # Padding at the end, as tokenizers make it. A row that is masked whole would give NaN.
        length = item.sizes[-1]
        values = np.arange(length) < random.integers(length // 2 + 1, max(length, 1) + 1, (*item.sizes[:-1], 1))
    elif limit and is_constant:
        values = random.integers(0, limit, item.sizes)
    elif example is not None and not is_constant:
        if _is_continuous(example):
            noise = random.standard_normal(item.sizes, np.float32)
            values = np.clip(noise * example.std(dtype=float) + example.mean(dtype=float), example.min(), example.max())
        else:
            values = random.choice(example.ravel(), item.sizes)
    elif item.dtype.kind == "f":
        values = random.standard_normal(item.sizes, np.float32)
    elif item.dtype == np.uint8:
        values = random.integers(0, 256, item.sizes)
    elif example is not None and item.dtype.kind != "b" and example.flat[0] > 1:
        values = repeated_to(example, item.sizes)  # a length or a count, most likely
    else:
        values = random.integers(0, 2, item.sizes)
    return np.asarray(values, item.dtype)


def _is_mask(item: Input) -> bool:
    return "mask" in item.name.lower()


def _is_continuous(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isfinite(array).all() and (array != np.round(array)).any())
