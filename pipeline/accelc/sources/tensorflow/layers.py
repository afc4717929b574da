"""Has Keras layers trace in a form that ONNX engines run well.

A GRU would otherwise be a loop, and a layer norm a dozen nodes in which no engine recognises it. Preprocessing layers
become plain arithmetic, where TensorFlow has hash tables, complex numbers and counts.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from accelc.sources.tensorflow.operators import onnx_operator

_ACTIVATIONS = {keras.activations.tanh: "Tanh", keras.activations.sigmoid: "Sigmoid", keras.activations.relu: "Relu"}
_RECURRENT_OPERATORS = {keras.layers.GRU: "GRU", keras.layers.LSTM: "LSTM", keras.layers.SimpleRNN: "RNN"}


@contextmanager
def wrapped(layer: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, `wrapper` is called in place of the method, with the method as its first argument."""
    own = vars(layer)  # assigning an attribute would have Keras track it
    before = {method: own[method]} if method in own else {}
    own[method] = partial(wrapper, getattr(layer, method))
    try:
        yield
    finally:
        del own[method]
        own.update(before)


@contextmanager
def as_whole_operators(layers: Iterable[Any]) -> Iterator[None]:
    """Subclasses are left alone, since they may compute something else."""
    with ExitStack() as stack:
        for layer in layers:
            if type(layer) in _WRAPPERS:
                method, wrapper = _WRAPPERS[type(layer)]
                stack.enter_context(wrapped(layer, method, partial(wrapper, layer)))
        yield


def _layer_norm(layer: Any, plain: Callable[..., Any], inputs: Any) -> Any:
    axes = sorted(axis % inputs.shape.rank - inputs.shape.rank for axis in tf.nest.flatten(layer.axis))
    if axes != list(range(-len(axes), 0)) or layer.rms_scaling or layer.gamma is None:
        return plain(inputs)
    operands = [inputs, layer.gamma, layer.beta]
    return onnx_operator("LayerNormalization", operands, [inputs.shape], axis=axes[0], epsilon=layer.epsilon)[0]


def _batch_norm(layer: Any, plain: Callable[..., Any], inputs: Any, training: Any = None, mask: Any = None) -> Any:
    if (training and layer.trainable) or inputs.dtype != tf.float32:
        return plain(inputs, training=training, mask=mask)
    return batch_norm_operator(layer, inputs)


def batch_norm_operator(layer: Any, inputs: Any) -> Any:
    """In its form for inference."""
    order = list(range(inputs.shape.rank))
    order.insert(1, order.pop(layer.axis))
    channels_first, channels = tf.transpose(inputs, order), layer.moving_mean.shape
    gamma, beta = layer.gamma if layer.scale else tf.ones(channels), layer.beta if layer.center else tf.zeros(channels)
    operands = [channels_first, gamma, beta, layer.moving_mean, layer.moving_variance]
    (result,) = onnx_operator("BatchNormalization", operands, [channels_first.shape], epsilon=layer.epsilon)
    return tf.transpose(result, [order.index(axis) for axis in range(len(order))])


def _upsampling(layer: Any, plain: Callable[..., Any], inputs: Any) -> Any:
    if layer.interpolation != "nearest" or layer.data_format != "channels_last":
        return plain(inputs)
    batch, height, width, channels = layer.compute_output_shape(tuple(inputs.shape))
    operands = [tf.transpose(inputs, (0, 3, 1, 2)), None, tf.constant([1, 1, *layer.size], tf.float32)]
    settings = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    (resized,) = onnx_operator("Resize", operands, [(batch, channels, height, width)], **settings)
    return tf.transpose(resized, (0, 2, 3, 1))


def _recurrence(
    layer: Any, plain: Callable[..., Any], sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    cell, op_type = layer.cell, _RECURRENT_OPERATORS[type(layer)]
    functions = [cell.activation] if op_type == "RNN" else [cell.recurrent_activation, cell.activation]
    drops = training and (cell.dropout or cell.recurrent_dropout)
    if drops or mask is not None or sequences.dtype != tf.float32 or not set(functions) <= set(_ACTIVATIONS):
        return plain(sequences, initial_state, mask, training)
    names = [_ACTIVATIONS[function] for function in functions]
    settings: dict[str, Any] = {"hidden_size": cell.units, "activations": names + names[1:] * (op_type == "LSTM")}
    if op_type == "GRU":
        settings["linear_before_reset"] = int(cell.reset_after)
    steps = tf.transpose(tf.reverse(sequences, [1]) if layer.go_backwards else sequences, (1, 0, 2))
    states = [tf.expand_dims(state, 0) for state in tf.nest.flatten(initial_state)]
    length, batch, _ = steps.shape
    shapes = [(length, 1, batch, cell.units), *[(1, batch, cell.units)] * len(states)]
    operands = [steps, *_recurrent_weights(cell, op_type), None, *states]
    outputs, *states = onnx_operator(op_type, operands, shapes, **settings)
    states = [tf.squeeze(state, 0) for state in states]
    return states[0], tf.transpose(tf.squeeze(outputs, 1), (1, 0, 2)), states


def _recurrent_weights(cell: Any, op_type: str) -> list[Any]:
    """ONNX wants the gates in rows, an LSTM's output gate second, and a second bias for the recurrent part."""
    weights = [
        tf.convert_to_tensor(item) for item in (cell.kernel, cell.recurrent_kernel, cell.bias) if item is not None
    ]
    if op_type == "LSTM":
        order = [gate * cell.units + unit for gate in (0, 3, 1, 2) for unit in range(cell.units)]
        weights = [tf.gather(weight, order, axis=-1) for weight in weights]
    kernels = [tf.expand_dims(tf.transpose(kernel), 0) for kernel in weights[:2]]
    if not cell.use_bias:
        return [*kernels, None]
    bias = weights[2] if weights[2].shape.rank == 2 else tf.concat([weights[2], tf.zeros(weights[2].shape)], 0)
    return [*kernels, tf.reshape(bias, (1, -1))]


def _category_encoding(layer: Any, plain: Callable[..., Any], inputs: Any, count_weights: Any = None) -> Any:
    if layer.output_mode == "one_hot" or count_weights is not None or not inputs.shape.rank:
        return plain(inputs, count_weights)
    return _encoded(tf.cast(inputs, tf.int64), layer.num_tokens, layer.output_mode, layer.dtype)


def _integer_lookup(layer: Any, plain: Callable[..., Any], inputs: Any) -> Any:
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


def _spectrogram(layer: Any, plain: Callable[..., Any], inputs: Any) -> Any:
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


_WRAPPERS: dict[type, tuple[str, Callable[..., Any]]] = {
    keras.layers.BatchNormalization: ("call", _batch_norm),
    keras.layers.CategoryEncoding: ("_encode", _category_encoding),
    keras.layers.IntegerLookup: ("call", _integer_lookup),
    keras.layers.LayerNormalization: ("call", _layer_norm),
    keras.layers.MelSpectrogram: ("_spectrogram", _spectrogram),
    keras.layers.UpSampling2D: ("call", _upsampling),
    **dict.fromkeys(_RECURRENT_OPERATORS, ("inner_loop", _recurrence)),
}
