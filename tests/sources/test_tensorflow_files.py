"""Frozen graphs and TensorFlow Lite files."""

from pathlib import Path

import numpy as np
import pytest

from accelc import AccelcWarning, InputError

pytestmark = [pytest.mark.xdist_group("sources-tensorflow"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

RANDOM = np.random.default_rng(0)
FILTERS, MATRIX = RANDOM.normal(0, 0.2, (3, 3, 3, 48)).astype("f"), RANDOM.normal(0, 0.2, (48, 32)).astype("f")


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


def network(tf, image):
    features = tf.reduce_mean(tf.nn.relu6(tf.nn.conv2d(image, FILTERS, 2, "SAME")), (1, 2), name="features")
    return tf.identity(tf.nn.gelu(features @ MATRIX), name="scores")


def assert_computes(tf, source, atol=1e-5):
    for sample in source.exports[0].samples:
        np.testing.assert_allclose(sample.outputs["scores"], network(tf, sample.inputs["image"]), atol=atol)


def ends(source):
    signature = source.exports[0].signature
    return {spec.name: spec.shape for spec in (*signature.inputs, *signature.outputs)}


def write_graph(tf, name, shape):
    with tf.Graph().as_default() as graph, tf.device("/GPU:0"):
        tf.compat.v1.summary.histogram("seen", network(tf, tf.compat.v1.placeholder(tf.float32, shape, "image")) * 1)
        tf.identity(graph.get_tensor_by_name("scores:0"), name="head/out")
        tf.compat.v1.placeholder(tf.int64, None, "labels")
    tf.io.write_graph(graph, ".", name, as_text=name.endswith("txt"))


def test_a_frozen_graph_gives_what_nothing_else_reads(opened, tf):
    write_graph(tf, "frozen.pb", [None, 8, 8, 3])
    assert ends(opened("frozen.pb", batch=(2,))) == {"image": (2, 8, 8, 3), "head/out": (2, 32)}


def test_a_frozen_graph_takes_its_outputs_and_its_shape_from_the_user(opened, tf):
    write_graph(tf, "frozen.pbtxt", None)
    with pytest.raises(InputError, match=r"what shape 'image' has.*\n.*--shape image="):
        opened("frozen.pbtxt")
    with pytest.raises(InputError, match=r"no tensor 'score'.*\n.*scores"):
        opened("frozen.pbtxt:score")
    source = opened("frozen.pbtxt:scores:0,features", shapes=("1x6x6x3",))
    assert ends(source) == {"image": (1, 6, 6, 3), "scores": (1, 32), "features": (1, 48)}
    assert_computes(tf, source)


def test_a_frozen_graph_keeps_the_loops_and_conditions_of_tensorflow_1(opened, tf, monkeypatch):
    from tensorflow.python.ops import control_flow_util

    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
    with tf.Graph().as_default() as graph:
        x, trains = (
            tf.compat.v1.placeholder(tf.float32, [5], "x"),
            tf.compat.v1.placeholder_with_default(False, ()),
        )
        tf.identity(tf.scan(tf.add, tf.cond(trains, lambda: x * 2, lambda: x + 1), 0.0), name="sums")
    assert {"Enter", "Switch"} <= {operator.type for operator in graph.get_operations()}
    tf.io.write_graph(graph, ".", "frozen.pb", as_text=False)
    sample = opened("frozen.pb").exports[0].samples[-1]
    assert list(sample.outputs) == ["sums"]
    np.testing.assert_allclose(sample.outputs["sums"], (sample.inputs["x"] + 1).cumsum(), atol=1e-5)


def test_a_graph_that_is_not_frozen_or_not_whole_is_refused(opened, tf):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder(tf.float32, [2]) * tf.Variable([1.0, 2.0], name="gain")
    Path("graph.pb").write_bytes(content := graph.as_graph_def().SerializeToString())
    with pytest.raises(InputError, match=r"not frozen.*'gain'"):
        opened("graph.pb")
    for damaged in (content[:30], b"\x1c\0\0\0TFL3"):
        Path("graph.pb").write_bytes(damaged)
        with pytest.raises(InputError, match="cut off or damaged"):
            opened("graph.pb")


def write_lite(tf, signatures=None, **settings):
    module = tf.Module()
    signatures = signatures or {"serving_default": lambda image: {"scores": network(tf, image)}}
    spec = tf.TensorSpec([None, 8, 8, 3], name="image")
    traced = {key: tf.function(item, autograph=False).get_concrete_function(spec) for key, item in signatures.items()}
    module.kept = settings.pop("variable", None)
    tf.saved_model.save(module, "saved", traced)
    converter = tf.lite.TFLiteConverter.from_saved_model("saved")
    converter.target_spec.supported_types = settings.pop("types", [])
    vars(converter).update(settings)
    Path("model.tflite").write_bytes(converter.convert())
    return "model.tflite"


def test_a_lite_file_keeps_its_signatures_and_its_open_batch(opened, tf):
    file = write_lite(tf, {"a": lambda image: {"twice": image * 2}, "b": lambda image: {"scores": network(tf, image)}})
    with pytest.raises(InputError, match=r"several signatures.*\n.*model\.tflite:a"):
        opened(file)
    assert ends(opened(f"{file}:a")) == {"image": (1, 8, 8, 3), "twice": (1, 8, 8, 3)}
    source = opened(f"{file}:b", dynamic=("image:0",))
    assert ends(source) == {"image": ("batch", 8, 8, 3), "scores": ("batch", 32)}
    assert_computes(tf, source)


def test_a_lite_file_with_small_weights_is_computed_in_fp32(opened, tf):
    smaller = [tf.lite.Optimize.DEFAULT]
    assert_computes(tf, opened(write_lite(tf, optimizations=smaller, types=[tf.float16])), atol=0.01)
    with pytest.warns(AccelcWarning, match="8-bit weights"):
        assert_computes(tf, opened(write_lite(tf, optimizations=smaller)), atol=0.05)


@pytest.mark.parametrize("ends_type", ["float32", "uint8"])
@pytest.mark.filterwarnings("ignore:Output 'scores' of model.tflite is quantised")
def test_a_lite_file_of_integers_stays_quantised(opened, tf, ends_type):
    file = write_lite(
        tf, optimizations=[tf.lite.Optimize.DEFAULT], inference_input_type=tf.as_dtype(ends_type),
        inference_output_type=tf.as_dtype(ends_type),
        representative_dataset=lambda: ([RANDOM.normal(size=(4, 8, 8, 3)).astype("f")] for _ in range(8)),
    )  # fmt: skip
    (export,) = opened(file).exports
    assert "QuantizeLinear" in export.graph.operators
    assert (export.signature.inputs[0].dtype, export.signature.outputs[0].dtype) == (ends_type, "float32")


def test_a_lite_file_that_keeps_state_is_refused(opened, tf):
    total = tf.Variable(0.0)
    file = write_lite(tf, {"sum": lambda image: total.assign_add(tf.reduce_sum(image)) + 0}, variable=total)
    with pytest.raises(InputError, match="keeps state between calls, in its ASSIGN_VARIABLE"):
        opened(file)


@pytest.mark.parametrize("name", ["saved", "frozen.pb"])
def test_a_bench_can_give_tensorflows_own_files_to_another_build(opened, tf, name):
    from accelc.training.frameworks.tensorflow_devices import OnDevice

    module, spec = tf.Module(), [tf.TensorSpec((2, 8, 8, 3), name="image")]
    module.gain = tf.Variable(3.0)
    tf.saved_model.save(module, "saved", tf.function(lambda image: network(tf, image * module.gain), spec))
    write_graph(tf, "frozen.pb", [2, 8, 8, 3])
    source = opened(name)
    sample = source.exports[0].samples[0]
    assert OnDevice("cpu", ["CPU"], 0, xla=False).load(source.saved(sample.inputs), sample.outputs, 0.0, False) == {}
