"""What Keras's augmentation layers do to images, in operators that ONNX has and with sizes that are fixed.

Only the graph is made with these. It is checked against TensorFlow's own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.ops import image as keras_image

from accelc.sources.tensorflow.layers import wrapped


@contextmanager
def augmenting_in_plain_operators(layers: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(tf.raw_ops, "ImageProjectiveTransformV3", _warped))
        stack.enter_context(patch.multiple(tf.image, rgb_to_hsv=_to_hsv, hsv_to_rgb=_to_rgb))
        stack.enter_context(patch.object(keras_image, "compute_homography_matrix", _projection))
        for layer in layers:
            if isinstance(layer, keras.layers.RandomCrop):
                stack.enter_context(wrapped(layer, "_random_crop", partial(_cropped, layer)))
        yield


def _cropped(layer: Any, plain: Callable[..., Any], images: Any, corner: Sequence[Any], **settings: Any) -> Any:
    """A slice from a random corner has no known size."""
    if not any(map(tf.is_tensor, corner)):
        return plain(images, corner, **settings)
    for start, size, axis in zip(
        corner, (layer.height, layer.width), (layer.height_axis, layer.width_axis), strict=True
    ):
        images = tf.gather(images, start + tf.range(size), axis=axis % len(images.shape))
    return images


def _to_hsv(images: Any) -> Any:
    red, green, blue = tf.unstack(images, axis=-1)
    value = tf.maximum(tf.maximum(red, green), blue)
    spread = value - tf.minimum(tf.minimum(red, green), blue)
    sixth = 1 / (6 * tf.where(spread > 0, spread, 1.0))
    others = tf.where(tf.equal(green, value), (blue - red) * sixth + 2 / 6, (red - green) * sixth + 4 / 6)
    hue = tf.where(tf.equal(red, value), (green - blue) * sixth, others)
    saturation = tf.where(value > 0, spread / tf.where(value > 0, value, 1.0), 0.0)
    return tf.stack([tf.where(hue < 0, hue + 1, hue), saturation, value], axis=-1)


def _to_rgb(images: Any) -> Any:
    hue, saturation, value = tf.split(images, 3, axis=-1)
    shares = tf.abs(hue * 6 - [3.0, 2.0, 4.0]) * [1.0, -1.0, -1.0] + [-1.0, 2.0, 2.0]
    return (1 - saturation + saturation * tf.clip_by_value(shares, 0, 1)) * value


def _projection(starts: Any, ends: Any) -> Any:
    """The one that takes four `ends` to four `starts`, by way of the unit square, with no system to solve."""
    there, back = _from_square(starts), _from_square(ends)
    adjugate = [
        [back[(j + 1) % 3][(i + 1) % 3] * back[(j + 2) % 3][(i + 2) % 3]
         - back[(j + 1) % 3][(i + 2) % 3] * back[(j + 2) % 3][(i + 1) % 3] for j in range(3)]
        for i in range(3)
    ]  # fmt: skip
    *terms, last = (sum(row[k] * adjugate[k][j] for k in range(3)) for row in there for j in range(3))
    return tf.stack([term / last for term in terms], axis=-1)


def _from_square(points: Any) -> list[list[Any]]:
    """The rows of the matrix that takes (0, 0), (1, 0), (0, 1) and (1, 1) to these."""
    x, y = (tf.unstack(points[:, :, axis], axis=1) for axis in (0, 1))
    (x1, x2, x3), (y1, y2, y3) = ((p[1] - p[3], p[2] - p[3], p[0] - p[1] - p[2] + p[3]) for p in (x, y))
    area = x1 * y2 - x2 * y1
    g, h = (x3 * y2 - x2 * y3) / area, (x1 * y3 - x3 * y1) / area
    return [*([p[1] - p[0] + g * p[1], p[2] - p[0] + h * p[2], p[0]] for p in (x, y)), [g, h, 1.0]]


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
