import numpy as np
import onnx
import onnx_ir as ir
import pytest

from accelc.conformance.cases import Case, ints, on_cpu
from accelc.graph.opsets import lower_opset
from accelc.runtime.errors import EngineError

IMAGE = "float[1, 4, 5, 6] x"


def case(body, opset=20, inputs=IMAGE, outputs="y", **weights):
    return Case.parse(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **weights)


LOWERED = {
    "reduce": case("y = ReduceMean<keepdims = 0>(x, axes)", axes=ints(-1, 1)),
    "reduce all": case("y = ReduceMax(x)"),
    "reduce nothing": case("y = ReduceMin<noop_with_empty_axes = 1>(x)"),
    "uneven split": case("y, z = Split<axis = 2, num_outputs = 2>(x)", outputs="y, z"),
    "pad axes": case('y = Pad(x, pads, "", axes)', pads=ints(1, 2, 3, 0), axes=ints(-1, 1)),
    "pool": case("y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)", 22),
    "grid sample": case('y = GridSample<mode = "cubic">(x, grid)', grid=(1, 2, 2, 2)),
    "dft": case('y = DFT(x, "", axis)', inputs="float[1, 4, 8, 1] x", axis=np.array(1, np.int64)),
    "dft on its default axis": case("y = DFT(x)", inputs="float[1, 4, 8, 1] x"),
    "gelu": case("y = Gelu(x)"),
    "gelu with tanh": case('y = Gelu<approximate = "tanh">(x)'),
    "mish": case("y = Mish(x)", 22),
    "group norm": case("y = GroupNormalization<num_groups = 2>(x, scale, shift)", 21, scale=(4,), shift=(4,)),
    "rms norm": case("y = RMSNormalization(x, scale)", 23, scale=(6,)),
    "attention": case("y = Attention<is_causal = 1>(x, x, x)", 23),
    "cast": case('y = Cast<to = 6, saturate = 1, round_mode = "up">(x)', 24),
    "branches": case(
        """y = If<then_branch = t () => (float[1, 4, 5, 1] a) { a = ReduceMax(x, axes) },
                  else_branch = e () => (float[1, 4, 5, 1] b) { g = Gelu(x) b = ReduceMin(g, axes) }>(flag)""",
        inputs=f"{IMAGE}, bool flag",
        axes=ints(-1),
    ),
}


@pytest.mark.parametrize("name", LOWERED)
def test_a_lowered_graph_is_valid_and_computes_the_same(name):
    model = LOWERED[name].model()
    lower_opset(model, 17)
    proto = ir.to_proto(model)
    assert {(item.domain, item.version) for item in proto.opset_import} == {("", 17)}
    onnx.checker.check_model(proto, full_check=True)
    for seed in range(4):
        feeds = LOWERED[name].feeds(seed)
        LOWERED[name].assert_right(on_cpu(proto, feeds), feeds)


def test_weights_keep_their_names_and_layouts():
    model = case("w = Transpose(weight) z = MatMul(x, w) y = Swish(z)", 24, weight=(3, 6)).model()
    lower_opset(model, 20)
    assert model.graph.initializers["weight"].const_value.shape == (3, 6)


@pytest.mark.parametrize(
    ("refused", "words", "reached"),
    [
        (case('y = Pad<mode = "wrap">(x, pads)', pads=ints(*[1] * 8)), "Pad has no mode 'wrap' before opset 19", 19),
        (case("y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)"), "AveragePool .* 'dilations'", 19),
        (case("y = ReduceMean(x, axes)", inputs=f"{IMAGE}, int64[1] axes"), "ReduceMean needs constant axes", 18),
        (case("y = ReduceMax(x)", inputs="bool[3] x"), "ReduceMax cannot take bool", 20),
        (case("y = BitwiseNot(x)", 22, inputs="int32[3] x"), "BitwiseNot does not exist", 18),
        (case("y, z = Split<num_outputs = 2>(x)", inputs="float[n] x", outputs="y, z"), "Split cannot divide", 18),
        (case('y = Resize<antialias = 1, mode = "linear">(x, "", "", size)', size=ints(1, 4, 2, 2)), "antialias", 18),
        (case('y = ScatterND<reduction = "max">(x, at, x)', at=ints(0).reshape(1, 1)), "ScatterND .* 'max'", 18),
    ],
)
def test_what_cannot_be_lowered_is_named_and_left_valid(refused, words, reached):
    model = refused.model()
    with pytest.raises(EngineError, match=words):
        lower_opset(model, 17)
    assert model.opset_imports[""] == reached
    feeds = refused.feeds() | ({"axes": ints(1)} if "axes" in refused.feeds() else {})
    refused.assert_right(on_cpu(ir.to_proto(model), feeds), feeds)


def test_meanings_that_only_the_newest_opset_has_are_spelled_out_or_refused():
    batched = case("y = Gemm(x, weight)", 29, weight=np.eye(6, dtype=np.float32) * 2)
    model = batched.model()
    lower_opset(model, 20)
    np.testing.assert_allclose(on_cpu(ir.to_proto(model), batched.feeds())["y"], 2 * batched.feeds()["x"])
    with pytest.raises(EngineError, match="reduction 'mean'"):
        lower_opset(case('y = ScatterND<reduction = "mean">(x, at, x)', 29, at=ints(0).reshape(1, 1)).model(), 20)


def test_an_opset_from_the_future_is_refused_with_both_versions():
    model = LOWERED["gelu"].model()
    model.opset_imports[""] = 99
    with pytest.raises(EngineError, match="Opset 99 cannot be lowered to 20"):
        lower_opset(model, 20)
