"""Writes keras2.h5, and prints what Keras 2 itself computes with it. Needs `pip install --no-deps tf-keras`."""

from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

keras.utils.set_random_seed(0)
x = keras.Input((8, 8, 3))
y = layers.SeparableConv2D(4, 3, padding="same", activation="relu", name="conv/1", trainable=False)(x)
base = keras.Model(x, layers.DepthwiseConv2D(3)(layers.BatchNormalization()(y)), name="base")

x = keras.Input((8, 8, 3), name="image")
y = base(x)
y = layers.Reshape((6, 12))((y * tf.nn.relu6(y + 3.0) / 6.0)[..., :2])
y = layers.LayerNormalization(axis=[1, 2])(y)
y = layers.MultiHeadAttention(1, 2)(y, y)
y = layers.Bidirectional(layers.LSTM(2, recurrent_activation="hard_sigmoid"))(y)
model = keras.Model(x, layers.Dense(3, name="scores")(y))
for weight in model.weights:
    if weight.shape.rank == 1:
        weight.assign(np.random.uniform(0.2, 1, weight.shape))

model.save(Path(__file__).with_name("keras2.h5"))
print(model(np.linspace(-1, 1, 192, dtype=np.float32).reshape(1, 8, 8, 3)))
