"""Keras's preprocessing layers in plain arithmetic, where TensorFlow has hash tables, complex numbers and counts."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def category_encoding(layer: Any, plain: Callable[..., Any], inputs: Any, count_weights: Any = None) -> Any:
    if layer.output_mode == "one_hot" or count_weights is not None or not inputs.shape.rank:
        return plain(inputs, count_weights)
    return _encoded(tf.cast(inputs, tf.int64), layer.num_tokens, layer.output_mode, layer.dtype)


def integer_lookup(layer: Any, plain: Callable[..., Any], inputs: Any) -> Any:
    """A layer that hashes unknown keys, or fails on them, is left as it is."""
    buckets = layer.num_oov_indices
    is_hashed = buckets > 1 and getattr(layer, "oov_method", None) == "farmhash"
    if is_hashed or not (buckets or layer.invert) or layer.sparse or not inputs.shape.rank:
        return plain(inputs)
    keys = tf.cast(inputs, tf.int64)
    spreads = buckets > 1 and not layer.invert
    unknown = tf.math.floormod(keys, buckets) + layer._oov_start_index() if spreads else layer._default_value
    found = _looked_up(layer.lookup_table, keys, tf.cast(unknown, tf.int64))
    if layer.mask_token is not None:
        with tf.init_scope():
            key, value = int(layer._mask_key), int(layer._mask_value)
        found = tf.where(tf.equal(keys, key), tf.constant(value if layer.output_mode == "int" else -1, tf.int64), found)
    if layer.output_mode == "int":
        return found
    depth = layer.max_tokens if layer.pad_to_max_tokens else layer._frozen_vocab_size
    if layer.output_mode != "tf_idf":
        return _encoded(found, depth, layer.output_mode, layer._value_dtype)
    return _encoded(found, depth, "count", layer.idf_weights_const.dtype) * layer.idf_weights_const


def spectrogram(layer: Any, plain: Callable[..., Any], inputs: Any) -> Any:
    """The transform is linear, so it is a convolution with what Keras makes of each unit impulse."""
    if inputs.shape.rank not in (1, 2):
        return plain(inputs)
    length = layer.fft_length
    with tf.init_scope():
        impulses = np.eye(length, dtype=inputs.dtype.as_numpy_dtype)
        parts = keras.ops.stft(impulses, layer.sequence_length, length, length, layer.window, center=False)
        filters = np.concatenate(parts, axis=-1)
    signals = inputs if inputs.shape.rank == 2 else inputs[None]
    padded = tf.pad(signals, [[0, 0], [length // 2] * 2], "REFLECT")
    real, imaginary = tf.split(tf.nn.conv1d(padded[..., None], filters, layer.sequence_stride, "VALID"), 2, axis=-1)
    powers = tf.sqrt(real * real + imaginary * imaginary) ** layer.mag_exp
    return powers if inputs.shape.rank == 2 else powers[0]


def _looked_up(table: Any, wanted: Any, otherwise: Any) -> Any:
    """By a binary search, so that a large vocabulary costs little."""
    with tf.init_scope():
        keys, values = (tensor.numpy().astype(np.int64) for tensor in table.export())
    order = np.argsort(keys)
    keys, values, last = tf.constant(keys[order]), tf.constant(values[order]), len(order) - 1
    place = wanted * 0
    for bit in reversed(range(last.bit_length())):
        further = tf.where(place + 2**bit < last, place + 2**bit, tf.constant(last, tf.int64))
        place = tf.where(tf.gather(keys, further) > wanted, place, further)
    return tf.where(tf.equal(tf.gather(keys, place), wanted), tf.gather(values, place), otherwise)


def _encoded(indices: Any, depth: int, mode: str, dtype: Any) -> Any:
    """TensorFlow counts with operators whose sizes depend on the data."""
    matches = tf.cast(tf.equal(indices[..., None], tf.range(depth, dtype=tf.int64)), tf.float32)
    if mode != "one_hot":
        matches = (tf.reduce_max if mode == "multi_hot" else tf.reduce_sum)(matches, axis=int(indices.shape.rank > 1))
    elif indices.shape.rank > 1 and indices.shape[-1] == 1:
        matches = matches[..., 0, :]
    return tf.cast(matches, dtype)
