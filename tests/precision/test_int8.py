import shutil
from pathlib import Path

import numpy as np
import pytest

import accelc
from accelc.graph.edits import constant, nodes_of
from accelc.graph.symmetric import make_symmetric
from accelc.precision.accuracy import bound_for
from accelc.precision.calibration import read_calibration
from accelc.precision.equalisation import equalise
from accelc.precision.integer import Integer
from accelc.precision.products import join_biases
from accelc.precision.reduce import reduce
from accelc.runtime.compare import compare
from accelc.runtime.devices import cpu_features
from accelc.runtime.runners.providers import provider_class
from toolkit import cli, edit_manifest

RESIDUAL = """g (float[1, 4, 10, 10] x) => (float[1, 6] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, stem, bias)
    b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1], group = 16>(c, depthwise)
    least = Constant<value = float {0}>()
    most = Constant<value = float {1}>()
    e = Clip(d, least, most)
    f = Conv<group = 2>(e, grouped, bias)
    g = Add(f, c)
    h = Relu(g)
    i = Conv(h, last)
    j = Flatten(i)
    y = Gemm<transB = 1>(j, dense)
}"""
TOKENS = """g (float[1, 5, 32] x) => (float[1, 5, 24] y) {
    a = MatMul(x, first)
    b = Add(offset, a)
    c = Tanh(b)
    y = MatMul(c, second)
}"""


def seeded(**shapes):
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape) / np.sqrt(np.prod(shape[1:])) for name, shape in shapes.items()}


def noise(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.fixture
def residual(export_of):
    weights = seeded(
        stem=(16, 4, 3, 3),
        bias=(16,),
        depthwise=(16, 1, 3, 3),
        grouped=(16, 8, 1, 1),
        last=(8, 16, 1, 1),
        dense=(6, 200),
    )
    weights["stem"][0] *= 8  # a loud channel, for equalising to quieten
    np.save("real.npy", noise(120, 4, 10, 10))
    return export_of(RESIDUAL, weights, noise(12, 1, 4, 10, 10, seed=2))


@pytest.fixture
def tokens(export_of):
    return export_of(
        TOKENS, seeded(first=(32, 48), offset=(48,), second=(48, 24)), noise(12, 1, 5, 32) * np.geomspace(0.3, 3, 32)
    )


def error_of(results, export):
    return compare(list(results), [sample.outputs for sample in export.samples], 1e-4).error


@pytest.mark.parametrize("model", ["residual", "tokens"])
def test_the_preparations_change_the_weights_and_no_result(request, probe, model):
    export = request.getfixturevalue(model)
    graph, feeds = export.graph.load(), [sample.inputs for sample in export.samples]
    join_biases(graph)
    equalise(graph, feeds, probe)
    assert not {"stem", "depthwise", "grouped", "last", "first", "second"} & graph.graph.initializers.keys()
    assert error_of(probe.run(graph, feeds), export) < 1e-5


@pytest.mark.parametrize("model", ["residual", "tokens"])
def test_every_product_becomes_an_integer_kernel_and_stays_near(request, probe, tmp_path, model):
    import onnx
    import onnx_ir as ir
    import onnxruntime

    export = request.getfixturevalue(model)
    feeds = [sample.inputs for sample in export.samples]
    integer = Integer(export.graph, feeds, probe, tmp_path)
    integer.largest_weight = 63
    assert 1e-4 < error_of(integer.run(integer.layers, feeds), export) < 0.05
    assert error_of(integer.run([], feeds), export) < 1e-5
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    onnxruntime.InferenceSession(ir.to_proto(integer.narrowed(integer.layers)).SerializeToString(), options)
    assert not {"Conv", "FusedConv", "Gemm", "MatMul"} & {node.op_type for node in onnx.load("fused.onnx").graph.node}


def test_a_layer_that_is_left_in_float_between_others_keeps_its_weights(export_of, probe, tmp_path):
    text = """g (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) {
        a = Conv(x, first) b = Conv(a, second) c = Conv(b, third) y = Tanh(c)
    }"""
    weights = seeded(first=(8, 8, 1, 1), second=(8, 8, 1, 1), third=(8, 8, 1, 1))
    export = export_of(text, weights, noise(12, 1, 8, 4, 4))
    feeds = [sample.inputs for sample in export.samples]
    integer = Integer(export.graph, feeds, probe, tmp_path)
    integer.largest_weight, layers = 63, integer.layers[::2]
    as_written = probe.run(integer.narrowed(layers), feeds, fuse=False)
    pairs = zip(integer.run(layers, feeds), as_written, strict=True)
    assert np.median([compare([fused], [written], 1).error for fused, written in pairs]) < 1e-5


@pytest.mark.parametrize("model", ["residual", "tokens"])
def test_the_form_for_gpus_has_only_signed_bytes_around_zero_and_stays_near(request, probe, tmp_path, model):
    export = request.getfixturevalue(model)
    feeds = [sample.inputs for sample in export.samples]
    integer = Integer(export.graph, feeds, probe, tmp_path)
    make_symmetric(graph := integer.narrowed(integer.layers))
    zeros = [constant(node.inputs[2]) for node in nodes_of(graph, "QuantizeLinear", "DequantizeLinear")]
    assert {(zero.dtype.name, zero.any()) for zero in zeros} == {("int8", False)}
    assert 1e-4 < error_of(probe.run(graph, feeds), export) < 0.08


@pytest.mark.parametrize("provider", ["migraphx", "tensorrt"])
def test_onnx_runtime_hands_that_form_on_and_rounds_nothing_more(residual, probe, tmp_path, provider):
    """Its basic optimisations run before any provider sees the graph."""
    import onnx_ir as ir
    import onnxruntime

    integer = Integer(residual.graph, [sample.inputs for sample in residual.samples], probe, tmp_path)
    make_symmetric(graph := integer.narrowed([integer.layers[0], *integer.layers[2:]]))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "handed.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    for entry in provider_class(provider)(0, {}).configuration().items():
        options.add_session_config_entry(*entry)
    onnxruntime.InferenceSession(ir.to_proto(graph).SerializeToString(), options)

    def floats_of(model):
        return [[value.is_initializer() for value in node.inputs[1:]] for node in nodes_of(model, "Conv")]

    assert floats_of(ir.load("handed.onnx")) == floats_of(graph)
    assert floats_of(graph)[:2] == [[False, True], [True]]


def test_data_somewhat_louder_than_the_calibration_is_not_cut_off(export_of, probe, tmp_path):
    text = """g (float[1, 4, 8, 8] x) => (float[1, 64] y) {
        a = Abs(x)
        b = Conv(a, mean)
        y = Flatten(b)
    }"""
    usual = np.random.default_rng(0).uniform(0.9, 1, (4, 1, 4, 8, 8)).astype(np.float32)
    export = export_of(text, {"mean": np.full((1, 4, 1, 1), 0.25)}, 1.3 * usual)
    integer = Integer(export.graph, [{"x": batch} for batch in usual], probe, tmp_path)
    integer.largest_weight = 63
    assert 1e-4 < error_of(integer.run(integer.layers, [sample.inputs for sample in export.samples]), export) < 0.02


def test_small_scores_beside_large_coordinates_send_their_layer_back_to_float(export_of, tmp_path):
    text = """g (float[1, 8, 6, 6] x) => (float[1, 6, 6, 6] y) {
        [trunk] a = Conv(x, trunk)
        b = Relu(a)
        [head] c = Conv(b, head)
        y = Transpose<perm = [0, 2, 3, 1]>(c)
    }"""
    weights = seeded(trunk=(32, 8, 1, 1), head=(6, 32, 1, 1))
    weights["head"] *= np.reshape([640] * 4 + [1] * 2, (6, 1, 1, 1))
    export = export_of(text, weights, noise(2, 1, 8, 6, 6))
    np.save("real.npy", noise(100, 8, 6, 6))
    reduction = reduce(
        export, "int8", bound_for("int8", None), read_calibration(Path("real.npy"), export, {}), tmp_path, 60
    )
    assert (reduction.narrowing.float_layers, reduction.narrowing.narrow_layers) == (("head",), 1)


def test_no_held_out_row_was_seen_even_if_the_file_repeats_it(residual):
    np.savez("twice.npz", x=np.tile(noise(30, 4, 10, 10), (2, 1, 1, 1)))
    with pytest.warns(accelc.AccelcWarning, match="judged on only 15"):
        parts = vars(read_calibration(Path("twice.npz"), residual, {})).values()
    rows = [batch["x"].tobytes() for part in parts for batch in part]
    assert len(rows) == len(set(rows)) == 30


def test_an_input_without_a_batch_axis_is_calibrated_on_whole_samples(export_of):
    export = export_of("g (float[3, 8] x) => (float[3, 4] y) { y = MatMul(x, w) }", seeded(w=(8, 4)), noise(2, 3, 8))
    np.save("real.npy", real := noise(100, 3, 8))
    held_out = read_calibration(Path("real.npy"), export, {}).held_out
    assert len(held_out) == 50
    assert {batch["x"].tobytes() for batch in held_out} <= {sample.tobytes() for sample in real.astype(np.float32)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "int8"}, "needs real data"),
        ({"precision": "int4"}, "Did you mean 'int8'"),
        ({"calibration": "real.npy"}, "for use with --precision"),
        ({"metric": "kl"}, "--metric is for use with --precision"),
        ({"precision": "int8", "calibration": "absent.npz"}, "does not exist"),
        ({"precision": "int8", "calibration": "zeros.npy"}, "at least 12 different samples, and zeros.npy has 1"),
        ({"precision": "w8", "train": True}, "is in fp32, fp16 or bf16"),
    ],
)
def test_bad_requests_are_refused(residual, options, words):
    np.save("zeros.npy", np.zeros((50, 4, 10, 10), np.float32))
    with pytest.raises(accelc.InputError, match=words):
        accelc.compile("model.onnx", target="cpu", **options)
    assert not Path("artifacts").exists()


def test_an_int8_variant_lives_beside_fp32_and_is_loaded_only_if_it_won(residual):
    done = cli(
        "compile",
        "model.onnx",
        "-t",
        "cpu",
        "--precision",
        "int8",
        "--calibration",
        "real.npy",
        "--budget",
        "0",
        "-o",
        "net",
    )
    assert "top-1 agrees with fp32 on" in done.stdout, done.stderr
    sample = residual.samples[0]
    with accelc.load("net", precision="int8") as session:
        assert 1e-4 < compare([session.run(sample.inputs)], [sample.outputs], 0.25).error < 0.25

    for low, precision in ((0.9, "fp32"), (1.1, "int8")):
        ratio = {"value": 1.2, "low": low, "high": 1.5}
        edit_manifest(
            "net", lambda manifest, ratio=ratio: manifest["variants"][1]["measurements"].update(over_fp32=ratio)
        )
        assert accelc.load("net").precision == precision

    Path("real.npy").unlink()
    shutil.rmtree("tuning_logs")
    tuned = accelc.tune("net", engine="ort", budget=0)
    assert [(variant.precision, variant.tolerance) for variant in tuned.variants] == [("fp32", 1e-4), ("int8", 0.25)]
    accelc.compile("model.onnx", target="cpu", engine="ort", budget=0, out="net")
    assert accelc.load("net").precision == "fp32"  # int8's lead was over the variant that has been replaced
    done = cli("verify", "net")
    assert (done.returncode, "int8" in done.stdout) == (0, True)


def test_a_bound_that_int8_cannot_meet_leaves_fp32(residual):
    with pytest.warns(accelc.AccelcWarning, match="int8 is left out, and fp32 stands"):
        artifact = accelc.compile(
            "model.onnx", target="cpu", engine="ort", precision="int8", calibration="real.npy", tolerance=1e-4, budget=0
        )
    assert [variant.precision for variant in artifact.variants] == ["fp32"]


@pytest.mark.skipif("avx2" not in cpu_features(), reason="integer kernels need AVX2")
def test_tvm_builds_int8_beside_fp32_and_profiles_it(residual):
    options = {"engine": "tvm", "precision": "int8", "calibration": "real.npy", "budget": 0}
    artifact = accelc.compile("model.onnx", target="cpu", out="net", **options)
    assert [(variant.engine, variant.precision) for variant in artifact.variants] == [("tvm", "fp32"), ("tvm", "int8")]
    sample = residual.samples[0]
    with accelc.load("net", precision="int8") as session:
        assert (session.engine, session.precision) == ("tvm", "int8")
        assert 1e-4 < compare([session.run(sample.inputs)], [sample.outputs], 0.25).error < 0.25
    assert "QuantizeLinear" in cli("inspect", "net", "--profile", "--json").stdout
