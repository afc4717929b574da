"""Keras's random layers, drawing from the numbers that a step graph makes. Their own code does all else."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf

from accelc.sources.tensorflow.layers import wrapped

Draw = Callable[[Any], Any]
"""Gives uniform random numbers in the shape of a tensor."""


@contextmanager
def drawing(layers: Sequence[Any], draw: Draw) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            if type(layer).call is keras.layers.Dropout.call and layer.rate:
                stack.enter_context(wrapped(layer, "call", partial(_dropout, layer, draw)))
        stack.enter_context(patch.object(tf.random, "stateless_uniform", partial(_uniform, draw)))
        stack.enter_context(patch.object(tf.random, "stateless_normal", partial(_normal, draw)))
        yield


@contextmanager
def warping_in_plain_operators() -> Iterator[None]:
    """TensorFlow turns, zooms and shifts images with an operator that ONNX lacks."""
    with patch.object(tf.raw_ops, "ImageProjectiveTransformV3", _warped):
        yield


def _dropout(layer: Any, draw: Draw, _plain: object, inputs: Any, training: Any = False) -> Any:
    if not training:
        return inputs
    sizes = layer.noise_shape or ()
    noise = draw(inputs[(..., *(slice(1 if size == 1 else None) for size in sizes))] if 1 in sizes else inputs)
    return inputs * (tf.cast(noise < 1 - layer.rate, inputs.dtype) / (1 - layer.rate))


def _uniform(draw: Draw, shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
    dtype = tf.as_dtype(dtype or tf.float32)
    numbers = draw(tf.zeros(shape)) * tf.cast(maxval - minval, tf.float32) + tf.cast(minval, tf.float32)
    return tf.cast(tf.floor(numbers) if dtype.is_integer else numbers, dtype)


def _normal(draw: Draw, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
    """By the method of Box and Muller."""
    radius = tf.sqrt(-2 * tf.math.log(_uniform(draw, shape, 1e-7, 1 - 1e-7)))
    return tf.cast(mean + stddev * radius * tf.cos(_uniform(draw, shape, 0, 2 * math.pi)), dtype or tf.float32)


def _warped(
    *, images: Any, transforms: Any, output_shape: Any, fill_value: Any, interpolation: str, fill_mode: str = "CONSTANT"
) -> Any:
    """Each row of `transforms` is a projection from a pixel of the result to the place that it is read from."""
    count, height, width, channels = images.shape
    terms = tf.split(tf.reshape(transforms, (-1, 1, 8)), 8, axis=2)
    rows, columns = tf.range(float(height))[:, None], tf.range(float(width))
    depth = terms[6] * columns + terms[7] * rows + 1
    x = _within((terms[0] * columns + terms[1] * rows + terms[2]) / depth, width, fill_mode)
    y = _within((terms[3] * columns + terms[4] * rows + terms[5]) / depth, height, fill_mode)

    def pixels(y: Any, x: Any) -> Any:
        row, column = tf.clip_by_value(y, 0, height - 1), tf.clip_by_value(x, 0, width - 1)
        places = tf.cast(row * width + column, tf.int32) + tf.range(count)[:, None, None] * (height * width)
        found = tf.gather(tf.reshape(images, (-1, channels)), places)
        return tf.where((tf.equal(row, y) & tf.equal(column, x))[..., None], found, tf.cast(fill_value, images.dtype))

    if interpolation == "NEAREST":
        return pixels(tf.floor(y + 0.5), tf.floor(x + 0.5))
    top, left = tf.floor(y), tf.floor(x)
    down, right = (y - top)[..., None], (x - left)[..., None]
    upper, lower = (pixels(row, left) * (1 - right) + pixels(row, left + 1) * right for row in (top, top + 1))
    return upper * (1 - down) + lower * down


def _within(place: Any, size: int, fill_mode: str) -> Any:
    if fill_mode == "CONSTANT":
        return place
    if fill_mode == "REFLECT":
        phase = (place + 0.5) / (2 * size)
        place = size - 0.5 - tf.abs(phase - tf.floor(phase) - 0.5) * (2 * size)
    elif fill_mode == "WRAP":
        place -= size * tf.floor(place / max(1, size - 1))
    return tf.clip_by_value(place, 0, size - 1)
