"""Makes TensorFlow draw the numbers that a graph takes from a pool; see `runtime/noise.py`."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.ops import gen_random_ops

from accelc.runtime import noise
from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array
from accelc.sources.tensorflow.layers import wrapped

_WITHOUT_STATE = {"normal": tf.random.normal, "uniform": tf.random.uniform, "dropout": tf.nn.dropout}
_DRAWS = {"random_standard_normal": noise.normal, "random_uniform": noise.uniform}


@contextmanager
def without_seed_generators() -> Iterator[None]:
    """Keras keeps its seeds in variables, which a graph cannot. TensorFlow's own functions draw alike without."""

    def draw(plain: Callable[..., Any], own: Callable[..., Any], *args: Any, seed: Any = None, **kwargs: Any) -> Any:
        if isinstance(seed, int):
            return own(*args, seed=seed, **kwargs)
        return plain(*args, **{name: value for name, value in kwargs.items() if value is not None})

    with ExitStack() as stack:
        for name, plain in _WITHOUT_STATE.items():
            stack.enter_context(wrapped(keras.src.backend.random, name, partial(draw, plain)))
        yield


@contextmanager
def seeded_by_turn() -> Iterator[None]:
    """The export loses the order of the draws, so each has its place in that order for its seed."""
    turns = itertools.count(1)

    def draw(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return own(*args, **kwargs | dict.fromkeys(("seed", "seed2"), next(turns)))

    with ExitStack() as stack:
        for name in _DRAWS:
            stack.enter_context(wrapped(gen_random_ops, name, draw))
        yield


@contextmanager
def drawing_from(pool: Array) -> Iterator[None]:
    """Functions run as Python meanwhile, so that none keeps these numbers in its trace."""
    draws, was_eager = list(pool), tf.config.functions_run_eagerly()

    def draw(numbers: Callable[..., Array], own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        drawn = own(*args, **kwargs)
        if not draws:
            return drawn
        return tf.cast(numbers(draws.pop(0), math.prod(drawn.shape)).reshape(drawn.shape), drawn.dtype)

    with ExitStack() as stack:
        stack.callback(tf.config.run_functions_eagerly, was_eager)
        tf.config.run_functions_eagerly(True)
        for name, numbers in _DRAWS.items():
            stack.enter_context(wrapped(gen_random_ops, name, partial(draw, numbers)))
        yield
    if draws:
        raise InputError(
            "The model draws random numbers inside a saved graph, where accelc cannot give it the same as the export.",
            "Give the model as Python code, or make the noise an input.",
        )
