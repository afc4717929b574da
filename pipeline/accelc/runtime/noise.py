"""The random numbers of a model that samples noise. They come in as an input, so that its source can be given the same.

A tensor of noise may have any size, so the input holds only a pool: a few short cycles of numbers, whose lengths are
primes. Element i is the fractional part of the sum of their i-th numbers. fp32 holds that sum exactly, any two elements
are independent, and the whole repeats after a billion.
"""

import numpy as np

from .tensors import Array

NOISE = "accelc.noise"
CYCLES = (slice(0, 1021), slice(1021, 2052), slice(2052, 3085))
_STEPS = 1 << 22


def pool_shape(draws: int) -> tuple[int, int, int]:
    """For so many random tensors. Each has two rows, since a normal number is made of two uniform ones."""
    return draws, 2, CYCLES[-1].stop


def new_pool(draws: int, seed: int | None = None) -> Array:
    return np.random.default_rng(seed).integers(_STEPS, size=pool_shape(draws)).astype(np.float32) / _STEPS


def uniform(rows: Array, count: int, row: int = 0) -> Array:
    """In [0, 1), from one draw's part of a pool."""
    return np.asarray(sum(np.resize(rows[row, cycle], count) for cycle in CYCLES) % 1)


def normal(rows: Array, count: int) -> Array:
    radius = np.sqrt(-2 * np.log(1 - uniform(rows, count)))
    return np.asarray(radius * np.cos(2 * np.pi * uniform(rows, count, 1)))
