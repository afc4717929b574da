"""Random numbers without random-number operators, which DirectML lacks.

A tensor is seen as a matrix. Each of its rows and columns gets a key, mixed from a fixed table and the step's seed, and
an element is the inner product of its two keys modulo a power of two. All of it is whole numbers that fp32 holds
exactly, so every device draws the same, and NumPy can draw it too for the source framework.
"""

import math

import numpy as np

from accelc.runtime.tensors import Array
from accelc.runtime.training.recipe import SEED_LENGTH, SEED_MODULUS


def key_tables(number: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """For the rows and the columns of a step's `number`th random tensor, what turns a seed into their keys."""
    size = math.prod(shape)
    rows = next(count for count in range(math.isqrt(size), 0, -1) if size % count == 0)
    tables = np.random.default_rng(number).integers(SEED_MODULUS, size=(rows + size // rows, SEED_LENGTH, SEED_LENGTH))
    return tables[:rows], tables[rows:]


def uniform(number: int, shape: tuple[int, ...], seed: Array) -> Array:
    """In [0, 1)."""
    rows, columns = (table @ seed.astype(np.int64) % SEED_MODULUS for table in key_tables(number, shape))
    return np.reshape(rows @ columns.T % SEED_MODULUS / SEED_MODULUS, shape).astype(np.float32)
