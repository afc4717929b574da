"""Has Keras layers trace as the one ONNX operator that they are, where TensorFlow would spell them out.

A GRU would otherwise be a loop, and a layer norm a dozen nodes in which no engine recognises it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from accelc.sources.tensorflow import features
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
    if training or mask is not None or sequences.dtype != tf.float32 or not set(functions) <= set(_ACTIVATIONS):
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


_WRAPPERS: dict[type, tuple[str, Callable[..., Any]]] = {
    keras.layers.BatchNormalization: ("call", _batch_norm),
    keras.layers.CategoryEncoding: ("_encode", features.category_encoding),
    keras.layers.IntegerLookup: ("call", features.integer_lookup),
    keras.layers.LayerNormalization: ("call", _layer_norm),
    keras.layers.MelSpectrogram: ("_spectrogram", features.spectrogram),
    keras.layers.UpSampling2D: ("call", _upsampling),
    **dict.fromkeys(_RECURRENT_OPERATORS, ("inner_loop", _recurrence)),
}
