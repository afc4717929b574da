"""Steps of Keras models and of ONNX files."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from accelc.runtime.errors import AccelcWarning, CheckError, InputError
from accelc.runtime.training.recipe import WEIGHT
from accelc.runtime.training.step import out_of_range
from accelc.sources.options import SourceOptions
from accelc.sources.origins import locate
from accelc.training.options import TrainingOptions
from accelc.training.rules import GRADIENTS
from accelc.training.source import TrainingHost
from accelc.training.weights_files import weights_writer


@pytest.fixture
def keras():
    module = pytest.importorskip("keras")
    module.utils.set_random_seed(0)
    return module


def keras_dense(keras):
    layers = keras.layers
    hidden = layers.Dense(6, use_bias=False, kernel_regularizer="l2")
    return keras.Sequential(
        [keras.Input((5,), name="x"), hidden, layers.BatchNormalization(), layers.ELU(), layers.Dense(3, "softmax")]
    )


@pytest.mark.xdist_group("sources-tensorflow")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("Adam", {}), ("SGD", {"momentum": 0.8}), ("RMSprop", {"momentum": 0.5, "weight_decay": 0.1})],
)
def test_ten_steps_follow_keras_and_the_weights_load_back(stepper_of, keras, tmp_path, kind, settings):
    model, random = keras_dense(keras), np.random.default_rng(0)
    stepper = stepper_of(model, options=SourceOptions(batch=(6,)), optimizer=kind, lr=0.02, **settings)
    model.compile(
        getattr(keras.optimizers, kind)(0.02, **settings), "sparse_categorical_crossentropy", run_eagerly=True
    )
    for number in range(1, 11):
        rows = 6 - (number % 3 == 0)
        x, labels = random.standard_normal((rows, 5), np.float32), random.integers(3, size=rows)
        model.optimizer.learning_rate = lr = 0.02 / number
        model.reset_metrics()
        expected = float(model.train_on_batch(x, labels))
        assert stepper.step({"x": x, "labels": labels}, number, lr) == pytest.approx(expected, rel=1e-4)
    weights = stepper.read(WEIGHT, [variable.path for variable in model.weights])
    weights_writer(tmp_path / "trained.weights.h5", stepper.training)(weights)
    twin = keras_dense(keras)  # whose layers Keras names otherwise
    twin.load_weights(tmp_path / "trained.weights.h5")
    for ours, theirs in zip(twin.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.xdist_group("sources-tensorflow")
def test_a_convolutional_keras_model_with_dropout_passes_its_check_and_is_left_as_it_was(stepper_of, keras):
    layers = keras.layers
    model = keras.Sequential([
        keras.Input((9, 9, 2), name="x"), layers.Conv2D(4, 3, 2, "same"), layers.BatchNormalization(), layers.ReLU(),
        layers.SpatialDropout2D(0.2), layers.MaxPooling2D(), layers.DepthwiseConv2D(2, padding="same", trainable=False),
        layers.Conv2DTranspose(3, 3, 2, "same", activation="gelu"), layers.UpSampling2D(), layers.Dropout(0.3),
        layers.GlobalAveragePooling2D(), layers.Dense(1, "sigmoid"),
    ])  # fmt: skip
    before = model.get_weights()
    training = stepper_of(model, options=SourceOptions(batch=(4,)), loss="bce", optimizer="adamw").training
    assert set(training.trained) == {variable.path for variable in model.trainable_weights}
    assert (len(training.statistics), training.smallest_batch) == (2, 1)
    assert "step/seed" in training.step_inputs
    assert all(map(np.array_equal, model.get_weights(), before))


def save_onnx(path):
    random = np.random.default_rng(0)
    weights = {"w": random.standard_normal((5, 3), np.float32), "b": random.standard_normal(3, np.float32)}
    weights["mask"] = np.tri(5, 3, dtype=np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Mul", ["w", "mask"], ["masked"]),
            helper.make_node("Gemm", ["x", "masked", "b"], ["h"]),
            helper.make_node("Tanh", ["h"], ["y"]),
        ],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 5])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 3])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path)
    return weights


def test_an_onnx_file_descends_as_worked_out_by_hand(stepper_of, tmp_path):
    (w, b, mask), random = save_onnx(tmp_path / "net.onnx").values(), np.random.default_rng(1)
    with pytest.warns(AccelcWarning, match="These will be trained: w. If one is a constant"):
        stepper = stepper_of(tmp_path / "net.onnx", loss="mse", optimizer="sgd")
    for number, rows in enumerate([32, 7, 32], 1):
        x, labels = (random.standard_normal((rows, size), np.float32) for size in (5, 3))
        y = np.tanh(x @ (w * mask) + b)
        assert stepper.step({"x": x, "labels": labels}, number, 0.5) == pytest.approx(np.mean((y - labels) ** 2), 1e-5)
        slope = 2 * (y - labels) * (1 - y * y) / y.size
        w, b = w - 0.5 * x.T @ slope * mask, b - 0.5 * slope.sum(0)
    np.testing.assert_allclose(stepper.read(WEIGHT, ["w"])["w"], w, atol=1e-5)


def test_an_onnx_files_own_operators_find_a_wrong_gradient_out(tmp_path, monkeypatch):
    save_onnx(tmp_path / "net.onnx")
    monkeypatch.setitem(GRADIENTS, "Tanh", lambda y, g: [g * (1 - y)])
    host = TrainingHost(locate(tmp_path / "net.onnx", SourceOptions()), None, SourceOptions(), TrainingOptions())
    with pytest.raises(CheckError, match="the file's own loss changes"):
        host.export_step(0)


@pytest.mark.xdist_group("sources-tensorflow")
@pytest.mark.parametrize(
    ("optimizer", "loss"),
    [
        (lambda kinds: kinds.AdamW(0.02, beta_2=0.9, global_clipnorm=0.3), "sparse_categorical_crossentropy"),
        (lambda kinds: kinds.SGD(0.2, 0.8, nesterov=True, gradient_accumulation_steps=2), "huber"),
    ],
    ids=["adamw", "sgd"],
)
def test_a_keras_model_trains_with_what_it_was_compiled_with(stepper_of, keras, tmp_path, optimizer, loss):
    model, random = keras_dense(keras), np.random.default_rng(0)
    model.compile(optimizer(keras.optimizers), loss, metrics=["mae"] * (loss == "huber"), run_eagerly=True)
    stepper = stepper_of(model, options=SourceOptions(batch=(6,)), optimizer="model")
    for number in range(1, 7):
        x = random.standard_normal((6, 5), np.float32)
        labels = random.random((6, 3), np.float32) if loss == "huber" else random.integers(3, size=6)
        model.reset_metrics()
        expected = float(np.ravel(model.train_on_batch(x, labels))[0])
        assert stepper.step({"x": x, "labels": labels}, number, stepper.training.recipe.lr) == pytest.approx(
            expected, rel=1e-4
        )
    with pytest.warns(AccelcWarning, match="--optimizer model uses them"):  # and it has been fitted by now
        plain = stepper_of(model, options=SourceOptions(batch=(6,)))
    weights = {name: 0 * array for name, array in plain.read(WEIGHT, [each.path for each in model.weights]).items()}
    weights_writer(tmp_path / "trained.weights.h5", plain.training)(weights)
    model.load_weights(tmp_path / "trained.weights.h5")
    assert not any(map(np.any, model.get_weights()))


@pytest.mark.xdist_group("sources-tensorflow")
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_keras_loss_learns_from_rows_on_which_a_softmax_is_sure_and_wrong(stepper_of, keras, is_sparse):
    model = keras.Sequential([keras.Input((5,), name="x"), keras.layers.Dense(3, "softmax")])
    sparse = keras.losses.SparseCategoricalCrossentropy(ignore_class=-1, name="main")
    model.compile("sgd", [sparse if is_sparse else "categorical_crossentropy"], run_eagerly=True)
    stepper = stepper_of(model, options=SourceOptions(batch=(4,)), optimizer="model")
    x, classes = np.tile(np.float32([300, -200, 100, 0, 50]), (4, 1)), np.array([0, 1, 2, -1])
    labels = classes if is_sparse else np.eye(3, dtype=np.float32)[classes]
    assert out_of_range("labels", labels, stepper.training) is None
    assert stepper.step({"x": x, "labels": labels}, 1, 0.01) == pytest.approx(model.train_on_batch(x, labels), rel=1e-4)


@pytest.mark.xdist_group("sources-tensorflow")
def test_a_sequential_with_no_input_and_a_loss_object_takes_any_batch(stepper_of, keras):
    model, x = keras.Sequential([keras.layers.Dense(3)]), np.eye(4, dtype=np.float32)
    labels = np.eye(3, dtype=np.float32)[[0, 1, 2, 0]]
    model.compile("sgd", keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1), run_eagerly=True)
    model(x[:2])
    stepper = stepper_of(model, options=SourceOptions(batch=(6,)), optimizer="model")
    assert (stepper.training.smallest_batch, stepper.training.batch) == (1, 6)
    batch = {next(name for name in stepper.training.step_inputs if name.startswith("input")): x, "labels": labels}
    assert stepper.step(batch, 1, 0.01) == pytest.approx(model.train_on_batch(x, labels), rel=1e-4)


@pytest.mark.xdist_group("sources-tensorflow")
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_a_recurrent_keras_model_with_class_weights_passes_its_check(stepper_of, keras, kind):
    model = keras.Sequential([keras.Input((4, 5)), getattr(keras.layers, kind)(6), keras.layers.Dense(3)])
    stepper = stepper_of(model, options=SourceOptions(batch=(4,)), class_weights=[1, 2, 3], label_smoothing=0.1)
    assert len(stepper.training.trained) == len(model.weights)


@pytest.mark.xdist_group("sources-tensorflow")
@pytest.mark.parametrize("fill_mode", ["constant", "nearest", "reflect", "wrap"])
@pytest.mark.parametrize("interpolation", ["bilinear", "nearest"])
def test_images_are_warped_as_tensorflow_warps_them(keras, fill_mode, interpolation):
    from accelc.training.frameworks.keras_images import augmenting_in_plain_operators

    random = np.random.default_rng(0)
    images = keras.ops.array(random.random((4, 7, 9, 2), np.float32))
    spread = random.standard_normal((4, 8)) * [0.3, 0.3, 4, 0.3, 0.3, 4, 0.01, 0.01]
    arguments = images, keras.ops.array(spread + np.eye(3).ravel()[:8], "float32"), interpolation, fill_mode, 0.5
    with augmenting_in_plain_operators([]):
        found = keras.ops.image.affine_transform(*arguments)
    np.testing.assert_allclose(found, keras.ops.image.affine_transform(*arguments), atol=1e-4)


@pytest.mark.xdist_group("sources-tensorflow")
@pytest.mark.parametrize("kind", ["usual", "crop and colours"])
def test_augmentation_layers_vary_each_step_and_follow_keras(stepper_of, keras, kind):
    layers = keras.layers
    varying = [
        layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomZoom(0.2), layers.RandomTranslation(0.1, 0.1),
        layers.RandomContrast(0.2), layers.RandomBrightness(0.1, (0, 1)), layers.GaussianNoise(0.1),
    ] if kind == "usual" else [
        layers.RandomPosterization(4, (0, 1)), layers.RandomCrop(5, 4), layers.CenterCrop(5, 4),
        layers.RandomHue(0.3, (0, 1)), layers.RandomPerspective(scale=0.3),
    ]  # fmt: skip
    learning = layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(3)
    model = keras.Sequential([keras.Input((6, 6, 3), name="x"), keras.Sequential(varying), *learning])
    stepper = stepper_of(model, options=SourceOptions(batch=(4,)), optimizer="sgd")
    batch = {"x": np.random.default_rng(0).random((4, 6, 6, 3), np.float32), "labels": np.arange(4) % 3}
    first, second, first_again = (stepper.step(batch, number, 0.0) for number in (1, 2, 1))
    assert first == first_again != second
    assert stepper.training.smallest_batch == 1


@pytest.mark.xdist_group("sources-tensorflow")
def test_a_crop_alone_moves_from_step_to_step_and_one_that_keras_cannot_evaluate_is_explained(stepper_of, keras):
    def cropping(flatten):
        layers = keras.layers.RandomCrop(3, 4), flatten, keras.layers.Dense(3)
        return keras.Sequential([keras.Input((6, 6, 3), name="x"), *layers])

    stepper = stepper_of(cropping(keras.layers.GlobalAveragePooling2D()), options=SourceOptions(batch=(4,)))
    batch = {"x": np.random.default_rng(0).random((4, 6, 6, 3), np.float32), "labels": np.arange(4) % 3}
    assert 3 < len({stepper.step(batch, number, 0.0) for number in range(1, 40)}) <= 4 * 3  # its corners
    with pytest.raises(InputError, match=r"put CenterCrop\(3, 4\) after"):
        stepper_of(cropping(keras.layers.Flatten()), options=SourceOptions(batch=(4,)))


@pytest.mark.xdist_group("sources-tensorflow")
def test_what_a_step_cannot_draw_anew_each_time_is_refused_by_name(stepper_of, keras):
    class Scaled(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x, training=False):
            return x * keras.random.gamma((3,), 2.0, seed=self.seeds) if training else x

    for layer, words in (
        (keras.layers.MixUp(), r"MixUp layer.*without their labels"),
        (Scaled(), "gamma distribution"),
    ):
        model = keras.Sequential([keras.Input((2, 2, 3)), layer, keras.layers.Flatten(), keras.layers.Dense(3)])
        with pytest.raises(InputError, match=words):
            stepper_of(model, options=SourceOptions(batch=(4,)))
