from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accelc.conformance.cases import Case, ints, on_cpu
from accelc.graph.canonical import make_canonical
from accelc.graph.fold import fold

TO_FIRST, TO_LAST = "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>"
POSITIVE = np.linspace(0.5, 2, 4, dtype=np.float32)


def folded(case):
    """The operators that are left, once the result is known to be valid and the same."""
    model = case.model()
    fold(model)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    for size in (1, 3):
        feeds = case.feeds(size=size)
        case.assert_right(on_cpu(proto, feeds), feeds)
    return Counter(node.op_type for node in model.graph)


def image_case(body, outputs="y", **weights):
    return Case.parse(f"(float[batch, 4, 6, 6] x) => ({outputs}) {{ {body} }}", kernel=(4, 4, 3, 3), **weights)


def test_a_residual_block_as_keras_writes_it_keeps_only_its_first_transpose():
    case = Case.parse(
        f"""(float[batch, 8, 8, 3] x) => (y) {{
            padded = Pad(x, pads)  a0 = {TO_FIRST}(padded)  a1 = Conv(a0, first)  a2 = {TO_LAST}(a1)
            a3 = Mul(a2, scale)  a4 = Add(a3, shift)  a = Relu(a4)
            b0 = {TO_FIRST}(a)  b1 = Conv(b0, second)  b2 = {TO_LAST}(b1)  b3 = Mul(b2, scale)
            joined = Add(a, b3)  y = ReduceMean<keepdims = 0>(joined, axes)
        }}""",
        pads=ints(0, 1, 1, 0, 0, 1, 1, 0), first=(4, 3, 3, 3), second=(4, 4, 1, 1), scale=(4,), shift=(4,),
        axes=ints(1, 2),
    )  # fmt: skip
    assert folded(case) == {"Transpose": 1, "Conv": 2, "Relu": 1, "Add": 1, "ReduceMean": 1}


@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose"])
def test_batch_norm_goes_into_the_layer_before_it(layer):
    body = f"c = {layer}(x, kernel)  y = BatchNormalization(c, gamma, beta, mean, variance)"
    assert folded(image_case(body, gamma=(4,), beta=(4,), mean=(4,), variance=POSITIVE)) == {layer: 1}


def test_attention_spelled_as_einsum_becomes_products():
    body = (
        """scores = Einsum<equation = "aecd,abcd->acbe">(x, x)  y = Einsum<equation = "acbe,aecd->abcd">(scores, x)"""
    )
    assert folded(image_case(body)).keys() == {"Transpose", "MatMul"}


PADS = ints(0, 0, 1, 1, 0, 0, 1, 1)
UNSAFE = {
    "a result wanted unscaled too": ("Mul", image_case("c = Conv(x, kernel) y = Mul(c, k)", "y, c", k=(4, 1, 1))),
    "a scale along the width": ("Mul", image_case("c = Conv(x, kernel) y = Mul(c, k)", k=(4,))),
    "a shift, then padding": ("Add", image_case("s = Add(x, k) y = Conv<pads = [1, 1, 1, 1]>(s, kernel)", k=(4, 1, 1))),
    "a constant divided by the result": ("Div", image_case("c = Conv(x, kernel) y = Div(k, c)", k=(4, 1, 1))),
    "a tiny shift": ("Add", image_case("y = Add(x, k)", k=np.array(1e-12, np.float32))),
    "zeros around negative values": (
        "Pad", image_case("p = Pad(x, pads) y = MaxPool<kernel_shape = [2, 2]>(p)", pads=PADS),
    ),
    "reflected padding": ("Pad", image_case('p = Pad<mode = "reflect">(x, pads) y = Conv(p, kernel)', pads=PADS)),
    "padding with ones": (
        "Pad", image_case("p = Pad(x, pads, one) y = Conv(p, kernel)", pads=PADS, one=np.array(1, np.float32)),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", UNSAFE)
def test_what_would_change_the_result_is_left(name):
    operator, case = UNSAFE[name]
    assert operator in folded(case)


# Each keeps a channels-last image at 4 channels. {x} is the latest value, {z} any of its size, {y} the result.
STEPS = [
    f"{{y}}0 = {TO_FIRST}({{x}}) {{y}}1 = {layer} {{y}} = {TO_LAST}({{y}}1)"
    for layer in (
        "Conv<pads = [1, 1, 1, 1]>({y}0, kernel)",
        "Conv<pads = [1, 1, 1, 1], group = 2>({y}0, grouped, shift)",
        "ConvTranspose<pads = [1, 1, 1, 1], group = 2>({y}0, grouped)",
        "BatchNormalization({y}0, scale, shift, shift, positive)",
    )
] + [
    f"{{y}}p = Pad({{x}}, pads) {{y}}0 = {TO_FIRST}({{y}}p) {{y}}1 = {layer} {{y}} = {TO_LAST}({{y}}1)"
    for layer in ("Conv({y}0, kernel)", *(kind + "Pool<kernel_shape = [3, 3]>({y}0)" for kind in ("Max", "Average")))
] + [
    "{y} = Mul({x}, scale)", "{y} = Add(shift, {x})", "{y} = Sub(shift, {x})", "{y} = Div({x}, positive)",
    "{y} = Mul({x}, half)", "{y} = Mul({x}, by_row)", "{y} = Relu({x})", "{y} = Tanh({x})", "{y} = Add({x}, {z})",
    "{y} = PRelu({x}, scale)", "{y} = Softmax({x})", "{y} = Transpose<perm = [0, 2, 1, 3]>({x})",
    "{y}0 = ReduceMean({x}, space) {y}1 = Sigmoid({y}0) {y} = Mul({x}, {y}1)",
    "{y}0 = ReduceMax({x}, last) {y} = Sub({x}, {y}0)",
    "{y}0, {y}1 = Split<axis = -1, num_outputs = 2>({x}) {y} = Concat<axis = 3>({y}1, {y}0)",
    "{y}0 = Concat<axis = -1>({x}, {z}) {y} = Slice({y}0, two, six, last)",
]  # fmt: skip
WEIGHTS = {
    "kernel": (4, 4, 3, 3), "grouped": (4, 2, 3, 3), "scale": (4,), "shift": (4,), "by_row": (4, 1, 1),
    "positive": POSITIVE, "half": np.array(0.5, np.float32), "pads": ints(0, 2, 0, 0, 0, 0, 2, 0),
    "space": ints(1, 2), "last": ints(-1), "two": ints(2), "six": ints(6),
}  # fmt: skip


@st.composite
def networks(draw):
    """Every axis but the batch has one size, so that a pass that confuses two gives a wrong result, not an error."""
    values, lines = ["x"], []
    for step in draw(st.lists(st.sampled_from(STEPS), min_size=2, max_size=9)):
        values.append(f"v{len(values)}_")
        lines.append(step.format(x=values[-2], z=draw(st.sampled_from(values[:-1])), y=values[-1]))
    outputs = dict.fromkeys([values[-1], *draw(st.lists(st.sampled_from(values[1:]), max_size=1))])
    batch = draw(st.sampled_from(["batch", "2"]))
    return f"(float[{batch}, 4, 4, 4] x) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}"


@settings(max_examples=150)
@given(networks())
def test_folding_any_network_keeps_its_results(text):
    folded(Case.parse(text, **WEIGHTS))


@given(networks())
def test_the_canonical_graph_of_any_network_keeps_its_results_and_its_parameters(text):
    case = Case.parse(text, **WEIGHTS)
    model, feeds = Case.parse(text, **WEIGHTS).model(), case.feeds()
    parameters = {"kernel", "grouped", "scale", "shift"}
    used = {name: value.const_value.numpy() for name, value in model.graph.initializers.items() if value.uses()}
    make_canonical(model, parameters)
    case.assert_right(on_cpu(ir.to_proto(model), feeds), feeds)
    for name in parameters & set(used):
        np.testing.assert_array_equal(model.graph.initializers[name].const_value.numpy(), used[name], strict=True)
