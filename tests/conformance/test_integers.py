"""The rarer ways in which ONNX Runtime or OpenVINO would get an integer wrong without a word."""

import numpy as np
import pytest

from accelc.conformance.cases import Case, ints
from accelc.runtime.errors import EngineError, InputError, OutOfRangeError
from conformance.rig import load_here

pytestmark = pytest.mark.parametrize("engine", ["ort", "openvino"])
WEIGHTS = {"w": (1, 4, 2), "r": (1, 4, 1), "box": np.float32([[0, 0, 2, 2]]), "two": np.array(2), "one": np.array(1)}
# The input `x`, the input `i`, the steps, values of `i` that are taken, and values that are not.
INDEXING = [
    ("float[2, 5]", "int64[2]", "y = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, i)", [4, -100], [1, 5]),
    ("float[n, 5]", "int64[3]", "y = NegativeLogLikelihoodLoss(x, i)", [4, 0, 1], [1, 0, 9999]),
    ("float[2, 1, 4, 4]", "int64[1]", "y = RoiAlign(x, box, i)", [1], [-1]),
    ("float[n, 1]", "int64[1]", "y = ReverseSequence(x, i)", [3], [4]),
    ("float[3, 1, 2]", "int32[1]", 'y = LSTM<hidden_size = 1>(x, w, r, "", i)', [3], [4]),
    ("float[3, 1, 2]", "int32[1]", 'a = Abs(i) y = LSTM<hidden_size = 1>(x, w, r, "", a)', [-2], [9999]),
    ("float[1, 1, 1]", "int64[1, 1, 1]", "y = MaxUnpool<kernel_shape = [2], strides = [2]>(x, i)", [[[1]]], [[[2]]]),
    ("float[3]", "int64[1]", "y, places = TopK(x, i)", [3], [4]),
    ("float[4, 2]", "int64", "places = Range(one, i, one) y = Gather(x, places)", 4, 6),
]


def parse(inputs, steps):
    used = {name: weight for name, weight in WEIGHTS.items() if f"{name}," in steps or f"{name})" in steps}
    return Case.parse(f"({inputs}) => (y) {{ {steps} }}", **used)


@pytest.mark.parametrize(("x", "i", "steps", "taken", "stray"), INDEXING, ids=[row[2] for row in INDEXING])
def test_labels_positions_and_lengths_are_held_to_their_axes(engine, tmp_path, x, i, steps, taken, stray):
    case = parse(f"{x} x, {i} i", steps)
    function, feeds = load_here(engine, case, tmp_path), case.feeds()
    with pytest.raises(OutOfRangeError):
        function.run(feeds | {"i": np.array(stray, feeds["i"].dtype)})
    feeds["i"] = np.array(taken, feeds["i"].dtype)
    case.assert_right(function.run(feeds), feeds)


def test_the_lengths_of_dynamic_sequences_are_heeded_or_refused(engine, tmp_path):
    case = parse("float[n, 1, 2] x, int32[1] i", 'y = LSTM<hidden_size = 1>(x, w, r, "", i)')
    if engine == "ort":
        assert load_here(engine, case, tmp_path).run(case.feeds() | {"i": np.int32([2])})["y"][2] == 0
    else:
        with pytest.raises(EngineError, match="lengths of the sequences for LSTM"):
            load_here(engine, case, tmp_path)


def test_a_fixed_index_is_held_to_a_dynamic_axis(engine, tmp_path):
    function = load_here(engine, parse("float[n] x", "y = Gather(x, two)"), tmp_path)
    assert function.run({"x": np.float32([4, 5, 6])})["y"] == 6
    with pytest.raises(OutOfRangeError, match="the index 2, for an axis of size 2"):
        function.run({"x": np.float32([4, 5])})


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_an_integer_division_by_zero_is_an_error(engine, tmp_path, operator):
    function = load_here(engine, parse("int64[2] a, int64[2] b", f"y = {operator}(a, b)"), tmp_path)
    with pytest.raises(EngineError, match="by zero"):
        function.run({"a": ints(4, 5), "b": ints(2, 0)})


def test_a_sum_that_floats_would_round_is_an_error(engine, tmp_path):
    function = load_here(engine, parse("int64[n] a", "y = ReduceSum(a)"), tmp_path)
    assert function.run({"a": ints(2**23, -1)})["y"] == 2**23 - 1
    assert function.run({"a": ints()})["y"] == 0
    largest = 2 ** (53 if engine == "ort" else 24) - 1
    with pytest.raises(InputError, match="ReduceSum has an integer beyond"):
        function.run({"a": ints(largest, largest, 1, -largest, -largest)})


def test_a_small_power_is_exact(engine, tmp_path):
    base = 2**31 + 1 if engine == "ort" else 2**15 + 1
    assert load_here(engine, parse("int64[1] a", "y = Pow(a, two)"), tmp_path).run({"a": ints(base)})["y"] == base**2


def test_bytes_wrap_round(engine, tmp_path):
    function = load_here(engine, parse("uint8[2] a, uint8[2] b", "c = Sub(a, b) y = Mul(c, a)"), tmp_path)
    assert function.run({"a": np.uint8([2, 200]), "b": np.uint8([5, 198])})["y"].tolist() == [250, 144]


def test_the_remainder_of_a_huge_float_is_right_or_an_error(engine, tmp_path):
    function = load_here(engine, parse("float[2] a, float[2] b", "y = Mod<fmod = 1>(a, b)"), tmp_path)
    np.testing.assert_equal(function.run({"a": np.float32([7, 5]), "b": np.float32([4, 0])})["y"], [3, np.nan])
    feeds = {"a": np.float32([1e20, 5]), "b": np.float32([501, 2])}
    if engine == "ort":
        assert function.run(feeds)["y"].tolist() == [41, 1]
    else:
        with pytest.raises(InputError, match=r"^Mod has"):
            function.run(feeds)
