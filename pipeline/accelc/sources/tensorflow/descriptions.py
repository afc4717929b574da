"""What a Keras model's own layers say about the images that it takes."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from accelc.runtime.inputs.images import scale_before


def preprocessing(model: Any) -> dict[str, Any]:
    """In the terms of `runtime.inputs.images`. Empty unless the model scales its input before any trained layer."""
    for layer in _innermost(model):
        if isinstance(layer, keras.layers.Rescaling):
            return {"scale": scale_before(np.asarray(layer.scale))}
        if isinstance(layer, keras.layers.Normalization) and layer.built and not layer.invert:
            return {"scale": scale_before(np.maximum(keras.ops.convert_to_numpy(layer.variance), 1e-12) ** -0.5)}
        if isinstance(layer, keras.layers.Lambda) or layer.weights:
            break
    return {}


def _innermost(layer: Any) -> Iterator[Any]:
    """In the order of their making. Keras's own recursion reverses that of a nested model."""
    if not (parts := layer._flatten_layers(include_self=False, recursive=False)):
        yield layer
    for part in parts:
        yield from _innermost(part)
