"""Keras's own architectures for `architectures.py`, with seeded weights under which outputs depend on inputs."""

from unittest.mock import patch

import keras
import numpy as np
from keras import applications, layers


def _classifier(application, brightest: float = 1.0, **options) -> tuple[keras.Model, np.ndarray]:
    """Untrained batch norm lets the signal die away, so each is given the power of two nearest its input's variance."""
    model = application(weights=None, classifier_activation=None, **options)
    image = np.random.default_rng(0).uniform(0, brightest, (1, 224, 224, 3)).astype(np.float32)
    normalise = layers.BatchNormalization.call

    def measure(layer, inputs, **how):
        power = 2 ** np.round(np.log2(np.mean(np.square(inputs))))
        layer.moving_variance.assign(np.full(layer.moving_variance.shape, power))
        return normalise(layer, inputs, **how)

    with patch.object(layers.BatchNormalization, "call", measure):
        model(image)
    return model, image


def mobilenet_v2():
    return _classifier(applications.MobileNetV2)


def mobilenet_v3():
    return _classifier(applications.MobileNetV3Small, 255, input_shape=(224, 224, 3))


def efficientnet_v2():
    return _classifier(applications.EfficientNetV2B0, 255)


def bidirectional_lstm():
    """The shape of "Bidirectional LSTM on IMDB" among Keras's examples."""
    first, second = (layers.Bidirectional(layers.LSTM(64, return_sequences=more)) for more in (True, False))
    return keras.Sequential(
        [keras.Input((200,), dtype="int32"), layers.Embedding(20000, 128), first, second, layers.Dense(1)]
    )


def text_transformer():
    """The shape of "Text classification with Transformer" among Keras's examples."""
    tokens = keras.Input((200,), dtype="int32")
    x = layers.Embedding(20000, 32)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 32)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(32, activation="relu")(x)))
    x = layers.Dense(20, activation="relu")(layers.GlobalAveragePooling1D()(x))
    return keras.Model(tokens, layers.Dense(2, activation="softmax")(x))
