"""How pixels are scaled: as the model says, as its first operators imply, or as the user asks."""

import pytest


def test_a_keras_model_that_scales_its_pixels_gets_them_unscaled():
    keras = pytest.importorskip("keras")
    from accelc.sources.tensorflow.descriptions import preprocessing

    def scale_of(*first):
        model = keras.Sequential([keras.Input((8, 8, 3)), *first, keras.layers.Conv2D(2, 3), layers.Rescaling(1e-3)])
        return preprocessing(model).get("scale")

    layers = keras.layers
    assert scale_of() is None
    assert scale_of(layers.Rescaling(1 / 255)) == 1
    assert scale_of(layers.RandomFlip(), keras.Sequential([layers.Rescaling(1 / 128, -1), layers.Dense(3)])) == 1
    assert scale_of(layers.Normalization(mean=[124, 116, 104], variance=[58**2] * 3)) == 1
    assert scale_of(layers.Normalization(mean=0.5, variance=0.05)) == 1 / 255
    assert scale_of(layers.Rescaling(2, -1)) == 1 / 255
    assert scale_of(layers.Rescaling(1 / 65535)) == 257
