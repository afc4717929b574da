import itertools
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from accelc import CheckError, InputError
from accelc.graph.fold import fold

pytestmark = [pytest.mark.xdist_group("sources-tensorflow"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

KERAS2 = Path(__file__).with_name("data") / "keras2.h5"


@pytest.fixture
def tf():
    """Imported on first use, so that only the process that runs these tests pays for it."""
    import tensorflow

    return tensorflow


@pytest.fixture
def keras(tf):
    import keras

    keras.utils.set_random_seed(0)
    return keras


@pytest.fixture
def sequential(keras):
    layers = keras.layers
    return keras.Sequential([keras.Input((5, 4), name="x"), layers.LSTM(3), layers.Dense(2, activation="gelu")])


def randomised(model):
    """Fresh biases are zero and fresh gains one, which would hide a mistake in where they go."""
    for weight in model.weights:
        if weight.ndim == 1 or "bias" in weight.name:
            weight.assign(np.random.uniform(0.2, 1, weight.shape))
    return model


def names(specs):
    return [spec.name for spec in specs]


def folded_operators(source):
    model = source.exports[0].graph.load()
    fold(model)
    return Counter(node.op_type for node in model.graph)


def assert_computes(source, model):
    """An export is checked against its samples, so they say which model was loaded."""
    sample = source.exports[0].samples[0]
    np.testing.assert_allclose(*sample.outputs.values(), model(*sample.inputs.values()), atol=1e-6)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_keras_file_is_found_by_content(opened, sequential, suffix):
    randomised(sequential).save(f"model{suffix}")
    source = opened(Path(f"model{suffix}").rename("download.onnx"), dynamic=("x:0",))
    assert_computes(source, sequential)
    assert source.info.framework == "Keras"
    assert {"LSTM", "Gelu"} <= source.exports[0].graph.operators.keys()


def test_inputs_and_outputs_have_their_layers_names(opened, keras):
    b, a = keras.Input((4,), name="b"), keras.Input((4,), name="a:0")
    keras.Model([b, a], [keras.layers.Subtract(name="z")([b, a]), keras.layers.Dense(2, name="y")(a)]).save("two.keras")
    (export,) = opened("two.keras", shapes=("a:0=3x4",)).exports
    sample = export.samples[0]
    assert (names(export.signature.inputs), names(export.signature.outputs)) == (["b", "a:0"], ["z", "y"])
    np.testing.assert_array_equal(sample.outputs["z"], sample.inputs["b"] - sample.inputs["a:0"])


def test_a_keras_2_file_computes_what_keras_2_did(opened, keras):
    np.save("image.npy", np.linspace(-1, 1, 192, dtype=np.float32).reshape(1, 8, 8, 3))
    source = opened(KERAS2, inputs=Path("image.npy"))
    printed_by_make_keras2 = [[1.4504056, -0.04643062, 0.7726196]]
    np.testing.assert_allclose(source.exports[0].samples[0].outputs["scores"], printed_by_make_keras2, atol=1e-5)


def test_a_keras_2_file_cannot_name_a_function_that_touches_the_system(opened, keras):
    import h5py

    with h5py.File(shutil.copy(KERAS2, "edited.h5"), "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"nn.relu6"', '"io.read_file"')
    with pytest.raises(InputError, match=r"calls tf\.io\.read_file"):
        opened("edited.h5")


def test_a_keras_2_file_cannot_take_its_weights_from_another(opened, keras):
    import h5py

    Path("private").write_bytes(bytes(12))
    with h5py.File(shutil.copy(KERAS2, "edited.h5"), "r+") as file:
        group = file["model_weights/scores/scores"]
        del group["bias:0"]
        group.create_dataset("bias:0", (3,), np.float32, external=[("private", 0, 12)])
    with pytest.raises(InputError, match="points to another file"):
        opened("edited.h5")


def test_tensorflow_stays_in_its_own_process(sequential):
    sequential.save("model.keras")
    code = (
        "import sys, accelc; artifact = accelc.compile('model.keras', target='cpu', engine='ort', budget=0);"
        "print(artifact.variants[0].measurements.framework.engine, 'tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["Keras", "False"]


def test_a_weights_only_file_is_explained_and_then_taken(opened, sequential):
    randomised(sequential).save_weights("model.weights.h5")
    with pytest.raises(InputError, match=r"weights only.*\n.*--weights model\.weights\.h5"):
        opened("model.weights.h5")
    Path("net.py").write_text(
        "from keras import *\nnet = Sequential([Input((5, 4)), layers.LSTM(3), layers.Dense(2, activation='gelu')])"
    )
    assert_computes(opened("net.py:net", weights=Path("model.weights.h5")), sequential)


def test_a_lambda_layer_needs_trust(opened, keras):
    keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: x * 2)]).save("lambda.keras")
    with pytest.raises(InputError, match=r"Lambda layer.*\n.*--trust"):
        opened("lambda.keras")
    assert_computes(opened("lambda.keras", trust=True), lambda x: x * 2)


def test_a_saved_model_of_keras(opened, sequential):
    randomised(sequential).export("saved", verbose=False)
    assert_computes(opened("saved"), sequential)


def test_a_saved_models_signature_is_chosen_by_name(opened, tf):
    module, spec = tf.Module(), [tf.TensorSpec((None, 4), name="x")]
    module.gain = tf.Variable(3.0)
    signatures = {
        "scale": tf.function(lambda x: {"scaled": x * module.gain}, input_signature=spec),
        "shift": tf.function(lambda x: {"shifted": x + module.gain}, input_signature=spec),
    }
    tf.saved_model.save(module, "saved", signatures)
    with pytest.raises(InputError, match=r"several signatures.\nName one as saved:scale"):
        opened("saved")
    source = opened("saved:shift")
    assert names(source.exports[0].signature.outputs) == ["shifted"]
    assert_computes(source, lambda x: x + 3)


def test_a_selection_keeps_out_the_nan_on_its_other_side(opened, tf):
    source = opened(tf.function(lambda x: tf.where(x > 0, tf.math.log(x), -x)), np.linspace(-1, 1, 8))
    assert source.exports[0].graph.operators["Where"] == 1


def test_integers_are_divided_exactly_and_rounded_down(opened, tf):
    numbers = np.array([[-7, 7, -6, 2**40 + 1, -(2**40) - 1]])
    np.save("numbers.npy", numbers)
    source = opened(tf.function(lambda x: (x // 3, x % 3, x // -3, x % -3)), numbers, inputs=Path("numbers.npy"))
    assert source.exports[0].samples[0].outputs.popitem()[1].tolist() == (numbers % -3).tolist()


def test_a_subclassed_model_takes_its_inputs_by_name(opened, keras):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.dropout = keras.layers.Dense(2), keras.layers.Dropout(0.5)

        def call(self, features, gain, training=None):
            return {"scores": self.dropout(self.dense(features), training=training) * gain}

    (export,) = opened(Model(), {"gain": np.ones((3, 1)), "features": np.eye(3)}).exports
    assert (names(export.signature.inputs), names(export.signature.outputs)) == (["features", "gain"], ["scores"])


def test_channels_first_data_is_shown_beside_the_shape_expected(opened, keras):
    np.save("images.npy", np.ones((2, 3, 8, 8)))
    with pytest.raises(InputError, match=r"expected \[batch, 8, 8, 3\], given \[2, 3, 8, 8\].\n.*channels"):
        opened(keras.Sequential([keras.Input((8, 8, 3)), keras.layers.ReLU()]), inputs=Path("images.npy"))


def test_an_operator_that_onnx_lacks_is_named_with_its_layer(opened, keras, tf):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Lambda(tf.math.digamma, name="special")])
    with pytest.raises(InputError, match="Digamma operator, in 'special'"):
        opened(model)


def test_the_first_node_that_diverges_is_named_with_its_layer(opened, keras, tf):
    calls = itertools.count()
    noise = keras.layers.Lambda(lambda x: x + float(next(calls)), name="noise")
    with pytest.raises(CheckError, match=r"first node that diverges is .* from 'noise'"):
        opened(keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), noise, keras.layers.Dense(2)]))


def test_the_first_node_that_diverges_in_a_function_is_named_with_its_scope(opened, tf, monkeypatch):
    def misspelt(model):
        next(node for node in model.graph if node.op_type == "Sin").op_type = "Cos"
        return model

    monkeypatch.setattr("accelc.sources.tensorflow.exporter.complete_operators", misspelt)

    @tf.function
    def function(x):
        x = tf.tanh(x)
        with tf.name_scope("wave"):
            x += tf.sin(x)
        return tf.exp(x)

    with pytest.raises(CheckError, match=r"first node that diverges is .* from 'wave"):
        opened(function, np.linspace(-1, 1, 8))


def test_a_keras_model_that_samples_is_checked_with_the_same_noise(opened, keras, tf):
    class Sampling(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, x):
            drawn = x + keras.random.normal(keras.ops.shape(x), seed=self.seeds)
            return tf.random.uniform(tf.shape(x), -1, 2) * keras.random.dropout(drawn, 0.25)

    (export,) = opened(keras.Sequential([keras.Input((40,)), keras.layers.Dense(50), Sampling()])).exports
    assert export.signature.draws == 3


def test_nan_is_kept_by_recurrent_layers_and_where_keras_drops_it_by_chance(opened, keras):
    layers = keras.layers
    for layer in (layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.GRU(3), layers.MaxPool1D(4)):
        findings = opened(keras.Sequential([keras.Input((8, 2), name="x"), layer])).exports[0].main().findings
        assert "a NaN in 'x'" in findings.agrees_on


def test_a_keras_network_folds_to_the_operators_of_its_pytorch_twin(opened, keras):
    layers = keras.layers
    x = keras.Input((9, 9, 3))
    y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, 2)(layers.ZeroPadding2D(1)(x))))
    y = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(y))
    y = y + layers.ReLU(6)(layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(y)))
    y = layers.Dense(2)(layers.GlobalAveragePooling2D()(layers.UpSampling2D()(y)))
    assert folded_operators(opened(randomised(keras.Model(x, y)))) == {
        "Transpose": 1, "Conv": 2, "Relu": 1, "MaxPool": 1, "Clip": 1, "Add": 1, "Resize": 1,
        "ReduceMean": 1, "Gemm": 1,
    }  # fmt: skip


def recurrent_layers(keras, x):
    layers = keras.layers
    return [
        layers.GRU(3)(x),
        layers.GRU(3, reset_after=False, return_sequences=True, go_backwards=True)(x),
        layers.SimpleRNN(3, activation="relu", use_bias=False)(x),
        *layers.Bidirectional(layers.LSTM(3, return_sequences=True, return_state=True))(x),
    ]


def attention_layers(keras, x):
    layers = keras.layers
    return [
        layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        layers.GroupQueryAttention(3, 4, 2)(x, x),
        layers.LayerNormalization()(x),
        layers.RMSNormalization()(x),
        layers.Conv1D(2, 3, padding="causal", dilation_rate=2)(x),
    ]


def image_layers(keras, x):
    layers = keras.layers
    return [
        *[layers.Resizing(5, 11, way)(x) for way in ("nearest", "bilinear", "bicubic", "lanczos3", "area")],
        layers.Resizing(3, 4, antialias=True)(x),
        layers.Conv2D(4, 3, groups=2)(x),
        layers.Conv2DTranspose(2, 3, 2, padding="same")(x),
        layers.SeparableConv2D(2, 3)(x),
        layers.GroupNormalization(2)(x),
    ]


def activations(keras, x):
    kinds = "celu elu gelu hard_shrink hard_silu log_sigmoid mish selu silu soft_shrink softplus sparsemax squareplus"
    return [keras.layers.Activation(kind)(x) for kind in kinds.split()]


def feature_layers(keras, x):
    buckets = keras.layers.Discretization([-1.0, 0.0, 0.5])(x)
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(4, 2, mask_zero=True)(buckets))
    return [pooled, *(keras.layers.CategoryEncoding(4, mode)(buckets) for mode in ("count", "multi_hot", "one_hot"))]


def sound_layers(keras, x):
    mel = keras.layers.MelSpectrogram
    return [mel(64, 16, num_mel_bins=8)(x), mel(64, 24, 40, "hamming", num_mel_bins=8, mag_exp=1, power_to_db=False)(x)]


@pytest.mark.parametrize(
    ("layers", "shape", "wanted", "unwanted"),
    [
        (recurrent_layers, (5, 4), {"GRU", "LSTM", "RNN"}, {"Loop"}),
        (attention_layers, (5, 4), {"LayerNormalization"}, {"Einsum"}),
        (image_layers, (8, 7, 4), {"Resize", "ConvTranspose"}, set()),
        (activations, (8,), {"Gelu", "Where"}, {"Erf", "Not"}),
        (feature_layers, (9,), {"Gather"}, {"Unique"}),
        (sound_layers, (400,), {"Conv"}, set()),
    ],
)
def test_standard_layers_match_keras_as_the_operators_that_engines_know(opened, keras, layers, shape, wanted, unwanted):
    x = keras.Input(shape)
    operators = opened(randomised(keras.Model(x, layers(keras, x)))).exports[0].graph.operators.keys()
    assert wanted <= operators
    assert not unwanted & operators


def test_integer_lookups_match_keras_on_known_unknown_and_masked_keys(opened, keras):
    known, x = [40, -7, 2**40, 3, 12, 9], keras.Input((4,), dtype="int64")
    lookup = partial(keras.layers.IntegerLookup, vocabulary=known)
    layers = [
        *(lookup(output_mode=mode, mask_token=0) for mode in ("int", "one_hot", "multi_hot", "count")),
        lookup(output_mode="tf_idf", idf_weights=np.linspace(1, 2, 6)),
        lookup(output_mode="count", max_tokens=12, pad_to_max_tokens=True),
        lookup(num_oov_indices=3, mask_token=0),
        lookup(invert=True),
    ]
    keys = np.random.default_rng(0).choice([*known, 0, 1, 5, -8, 41, 2**41], (24, 4))
    np.save("keys.npy", keys)
    model = keras.Model(x, [layer(x) for layer in layers])
    (export,) = opened(model, inputs=Path("keys.npy"), batch=(24,)).exports
    np.testing.assert_array_equal(*export.samples[0].inputs.values(), keys)  # on which it was checked


def test_a_vocabulary_that_was_adapted_again_is_another_model(opened, keras):
    lookup, fingerprints = keras.layers.IntegerLookup(), set()
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup])
    for keys in ([500, 600], [500, 700]):
        lookup.adapt(np.array(keys))
        fingerprints.add(opened(model).info.fingerprint)
    assert len(fingerprints) == 2
