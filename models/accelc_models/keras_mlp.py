"""The dense network of a much-quoted GPU benchmark, in Keras as it was published: 7,132,760 parameters."""

import keras


def keras_mlp() -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(units, activation="relu") for units in (2500, 2500, 250)]
    return keras.Sequential([keras.Input((100,), name="x"), *hidden, keras.layers.Dense(10)])
