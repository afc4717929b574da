"""Weights and inputs, drawn alike on every machine, so that a kit need carry none."""

import zlib
from functools import cache
from math import prod, sqrt

import numpy as np

_FIRST_WORD, _WORDS = 100, 900


def _noise(name, shape):
    """Uniform, with a variance of one. NumPy promises that only a generator's raw bits stay the same."""
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw((prod(shape) + 1) // 2).view(np.int32)
    return bits[: prod(shape)].reshape(shape).astype(np.float32) * np.float32(sqrt(3) / 2**31)


@cache
def weight(name, shape):
    """Of a size that keeps the signal's from layer to layer. Batch norm only shifts, so folding it changes nothing."""
    noise = _noise(name, shape)
    if len(shape) > 1:
        return noise / np.float32(sqrt(prod(shape[1:])))
    if name.endswith("bias"):
        return noise / 10
    return 1 + noise / 10 if "norm" in name.lower() else np.ones(shape, np.float32)


@cache
def constant(name, shape, transposed, dtype, size):
    """The first elements of a weight, as a graph may hold it."""
    array = weight(name, shape)
    return (array.T if transposed else array).reshape(-1)[:size].astype(dtype, copy=False)


def feeds(shapes):
    """The rows of a batch differ in size or in length, so that one which takes another's place is noticed."""
    return {name: _input(name, shape) for name, shape in shapes.items()}


def _input(name, shape):
    noise, rows = _noise(name, shape), np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    if name == "input_ids":
        return _FIRST_WORD + (np.abs(noise) * _WORDS / 2).astype(np.int64)
    if name == "attention_mask":
        return (np.arange(shape[1]) < shape[1] - 1 - rows % (shape[1] // 2)).astype(np.int64)
    return noise * (1 + rows / shape[0]).astype(np.float32)
