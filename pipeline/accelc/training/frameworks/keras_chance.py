"""Keras's random layers, drawing from the numbers that a step graph makes. Their own code does all else."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

from accelc.runtime.errors import InputError
from accelc.sources.tensorflow.layers import wrapped
from accelc.training.frameworks.traced import NOISE_LENGTH

Draw = Callable[[Any], Any]
"""Gives uniform random numbers in the shape of a tensor."""

_MIXING = (keras.layers.MixUp, keras.layers.CutMix, keras.layers.Mosaic)
_OF_NO_FIXED_FORM = (keras.layers.AugMix, keras.layers.RandAugment, keras.layers.RandomElasticTransform)
_NOT_DRAWN = ("binomial", "categorical", "gamma", "truncated_normal")
"""The export would draw these once, and every step would get the same numbers."""


def require_drawable(layers: Sequence[Any]) -> None:
    for layer in layers:
        if isinstance(layer, _MIXING + _OF_NO_FIXED_FORM):
            why = (
                "would mix rows without their labels" if isinstance(layer, _MIXING) else "does other work in each step"
            )
            raise InputError(
                f"A compiled step cannot hold the {type(layer).__name__} layer {layer.name!r}, which {why}.",
                "Take it out of the model, and call it on each batch before the step.",
            )


@contextmanager
def drawing(layers: Sequence[Any], draw: Draw) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            if type(layer).call is keras.layers.Dropout.call and layer.rate:
                stack.enter_context(wrapped(layer, "call", partial(_dropout, layer, draw)))
            elif isinstance(layer, keras.layers.RandomPosterization):
                stack.enter_context(wrapped(layer, "transform_images", partial(_within_range, layer)))
        stack.enter_context(patch.object(tf.random, "stateless_uniform", partial(_uniform, draw)))
        stack.enter_context(patch.object(tf.random, "stateless_normal", partial(_normal, draw)))
        stack.enter_context(patch.object(tf.nn.experimental, "stateless_dropout", partial(_dropped, draw)))
        for name in _NOT_DRAWN:
            stack.enter_context(patch.object(tf.random, f"stateless_{name}", partial(_refuse, name)))
        yield


def repeating(like: Any) -> Any:
    """A `Draw` that gives the same on every device."""
    numbers = np.random.default_rng(0).random(NOISE_LENGTH, np.float32)
    count = math.prod(like.shape)
    return tf.reshape(tf.tile(numbers, [count // NOISE_LENGTH + 1])[:count], like.shape)


def _dropout(layer: Any, draw: Draw, _plain: object, inputs: Any, training: Any = False) -> Any:
    if not training:
        return inputs
    sizes = layer.noise_shape or ()
    noise = draw(inputs[(..., *(slice(1 if size == 1 else None) for size in sizes))] if 1 in sizes else inputs)
    return inputs * (tf.cast(noise < 1 - layer.rate, inputs.dtype) / (1 - layer.rate))


def _dropped(draw: Draw, inputs: Any, rate: float, noise_shape: Any, seed: Any) -> Any:
    return inputs * (tf.cast(draw(tf.zeros(noise_shape)) < 1 - rate, inputs.dtype) / (1 - rate))


def _within_range(layer: Any, plain: Callable[..., Any], images: Any, *args: Any, **kwargs: Any) -> Any:
    """It makes bytes of them, and what becomes of a number that does not fit is up to each processor."""
    return plain(tf.clip_by_value(images, *layer.value_range), *args, **kwargs)


def _refuse(name: str, *_: object, **__: object) -> NoReturn:
    raise InputError(
        f"A compiled step cannot draw from a {name.replace('_', ' ')} distribution.",
        "It draws uniform and normal numbers, and dropout's masks. Make any others an input.",
    )


def _uniform(draw: Draw, shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
    dtype = tf.as_dtype(dtype or tf.float32)
    numbers = draw(tf.zeros(shape)) * tf.cast(maxval - minval, tf.float32) + tf.cast(minval, tf.float32)
    return tf.cast(tf.floor(numbers) if dtype.is_integer else numbers, dtype)


def _normal(draw: Draw, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
    """By the method of Box and Muller."""
    radius = tf.sqrt(-2 * tf.math.log(_uniform(draw, shape, 1e-7, 1 - 1e-7)))
    return tf.cast(mean + stddev * radius * tf.cos(_uniform(draw, shape, 0, 2 * math.pi)), dtype or tf.float32)
