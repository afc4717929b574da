"""How pixels are scaled: as the model says, as its first operators imply, or as the user asks."""

import numpy as np
import pytest
from PIL import Image

import accelc
from accelc import InputError
from accelc.conformance.cases import Case
from accelc.data.scaling import Scaling
from accelc.runtime.tensors import TensorSpec
from toolkit import in_process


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


def test_a_graph_that_scales_its_pixels_gets_them_unscaled_unless_the_user_says_otherwise():
    model = Case.parse("(float[1, 2, 2, 3] x) => (y) { y = Div(x, white) }", white=np.float32([255])).save("own.onnx")
    Image.new("RGB", (2, 2), (255, 0, 51)).save("red.png")

    def seen(compiled, *options):
        in_process("run", compiled.path, "--inputs", "red.png", "-o", "out.npz", *options)
        with np.load("out.npz") as outputs:
            return outputs["y"][0, 0, 0].tolist()

    compiled = accelc.compile(model, target="cpu", engine="ort", budget=0, inputs="red.png")
    assert seen(compiled) == pytest.approx([1, 0, 0.2])
    with np.load(compiled.path / compiled.manifest.exports[0].samples) as samples:
        assert max(array.max() for array in samples.values()) == 255
    assert seen(compiled, "--mean", "255,0,0", "--std", 0.5) == pytest.approx([0, 0, 0.4])
    assert seen(accelc.compile(model, target="cpu", engine="ort", budget=0, scale=5)) == pytest.approx([5, 0, 1])


@pytest.mark.parametrize(
    ("given", "shape", "words"),
    [
        (("0", None, None), (1, 3, 4, 4), "--scale cannot be '0'"),
        ((None, "0,5,1,2", None), (1, 3, 4, 4), "--mean cannot be"),
        ((None, [124, 116, 104], None), (1, 3, 4, 4), "brighter than white.*\n.*--scale 1"),
        ((None, None, "1,2,3"), (1, 1, 4, 4), "--std has 3 numbers, and the model's images have 1 channels"),
        ((1, None, None), (1, 4), "--scale is for a model that takes images"),
    ],
)
def test_a_scaling_that_cannot_be_meant_is_refused(given, shape, words):
    with pytest.raises(InputError, match=words):
        Scaling.of(*given).applied_to({}, [TensorSpec("x", shape, np.dtype(np.float32))])
