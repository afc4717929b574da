import numpy as np
import onnx_ir as ir
import pytest

import accelc
from accelc.precision.accuracy import bound_for
from accelc.precision.half import Half
from accelc.precision.reduce import reduce
from accelc.runtime.compare import compare

random = np.random.default_rng(0)

LAYER_NORM = """g (float[4, 64] x) => (float[4, 32] y) <int64[1] axes = {-1}> {
    mean = ReduceMean(x, axes)
    centred = Sub(x, mean)
    squares = Mul(centred, centred)
    variance = ReduceMean(squares, axes)
    guarded = Add(variance, epsilon)
    deviation = Sqrt(guarded)
    normal = Div(centred, deviation)
    y = MatMul(normal, w)
}"""


def types_by_operator(model):
    return {node.op_type: node.outputs[0].dtype for node in model.graph if node.op_type != "Cast"}


def error_of(half, export):
    results = half.run(half.layers, [sample.inputs for sample in export.samples])
    return compare(results, [sample.outputs for sample in export.samples], 0.03).error


def test_a_product_that_passes_the_largest_half_stays_in_float(export_of, probe):
    text = """g (float[4, 64] x) => (float[4, 8] y) {
        large = MatMul(x, a)
        scaled = Mul(large, k)
        calm = Tanh(scaled)
        y = Gemm(calm, b)
    }"""
    weights = {"a": 4000 * random.normal(size=(64, 64)), "k": 1e-5, "b": random.normal(size=(64, 8))}
    export = export_of(text, weights, 3 * random.normal(size=(3, 4, 64)))
    half = Half(export.graph, [sample.inputs for sample in export.samples], probe)
    model = half.narrowed(half.layers)
    wide, narrow = ir.DataType.FLOAT, ir.DataType.FLOAT16
    assert types_by_operator(model) == {"MatMul": wide, "Mul": wide, "Tanh": narrow, "Gemm": narrow}
    assert [(value.name, value.dtype) for value in (*model.graph.inputs, *model.graph.outputs)] == [
        ("x", wide),
        ("y", wide),
    ]
    assert 1e-5 < error_of(half, export) < 0.01  # the rounding is really there, and small


def test_squares_that_overflow_and_an_epsilon_that_vanishes_stay_in_float(export_of, probe):
    export = export_of(
        LAYER_NORM, {"epsilon": 1e-12, "w": random.normal(size=(64, 32))}, 800 * random.normal(size=(3, 4, 64))
    )
    half = Half(export.graph, [sample.inputs for sample in export.samples], probe)
    types = types_by_operator(half.narrowed(half.layers))
    assert [name for name in ("Mul", "Add", "Sqrt", "MatMul") if types[name] == ir.DataType.FLOAT16] == ["MatMul"]
    assert error_of(half, export) < 0.01


def test_a_finite_wrong_result_is_caught_and_its_cause_returned_to_float(export_of, probe, tmp_path):
    """Near 800 the halves are 0.5 apart, which is all the signal that there is here."""
    export = export_of(
        LAYER_NORM, {"epsilon": 1e-3, "w": random.normal(size=(64, 32))}, random.normal(800, 0.5, (3, 4, 64))
    )
    assert 0.1 < error_of(Half(export.graph, [sample.inputs for sample in export.samples], probe), export) < np.inf
    reduction = reduce(export, "fp16", bound_for("fp16", None), None, tmp_path, 60)
    types = types_by_operator(reduction.graph.load())
    assert (types["Sub"], types["MatMul"]) == (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def test_a_gpu_target_gets_an_fp16_variant_beside_fp32_and_the_cpu_does_not(export_of):
    text = "g (float[1, 8, 12, 12] x) => (float[1, 16, 10, 10] y) { a = Conv(x, w) y = Relu(a) }"
    export_of(text, {"w": random.normal(size=(16, 8, 3, 3))}, random.normal(size=(1, 1, 8, 12, 12)))
    with pytest.warns(accelc.AccelcWarning) as notices:
        artifact = accelc.compile("model.onnx", target=["cpu", "dml"], engine="ort", precision="FP16", budget=0)
    variants = {(variant.target, variant.precision): variant for variant in artifact.variants}
    is_arm = "asimdhp" in variants["cpu", "fp32"].tuned_on.features
    assert is_arm or any("No competing engine of cpu gains from fp16" in str(notice.message) for notice in notices)
    assert {key for key in variants if key[0] == "dml"} == {("dml", "fp32"), ("dml", "fp16")}
    assert variants["dml", "fp16"].cpu_nodes == ()
    assert types_by_operator(ir.load(artifact.path / variants["dml", "fp16"].graph))["Conv"] == ir.DataType.FLOAT16
