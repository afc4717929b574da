import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelc.runtime.compare import check, compare, weaknesses
from accelc.runtime.tensors import Sample


def verdict(actual, expected):
    return compare([{"y": array} for array in actual], [{"y": array} for array in expected], 1e-4)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@given(st.lists(st.integers(1, 9), max_size=4), st.integers(-6, 6), st.integers(0, 99))
def test_rounding_passes_and_one_wrong_element_fails(shape, exponent, seed):
    expected = normal(4, *shape, seed=seed) * np.float32(10.0**exponent)
    largest = np.abs(expected).max()
    actual = expected + normal(4, *shape, seed=seed + 1) * largest * np.float32(2e-7)
    assert verdict(actual, expected).problem is None
    actual.flat[seed % actual.size] += largest * 1e-3
    assert verdict(actual, expected).problem is not None


@pytest.mark.parametrize("channel_axis", [1, 2])
def test_small_scores_beside_large_coordinates_are_seen(channel_axis):
    expected = np.random.default_rng(0).uniform(size=(4, 1, 5, 50)).astype(np.float32)
    expected[:, :, :4] *= 640
    actual = expected.copy()
    actual[0, 0, 4, 7] += 0.005
    actual, expected = (np.moveaxis(array, 2, channel_axis + 1) for array in (actual, expected))
    assert "sample 1" in verdict(actual, expected).problem


def test_a_logit_that_is_near_zero_by_chance_is_not_held_to_its_own_size():
    expected = normal(1, 1, 1000) * 5
    expected[0, 0, 0] = 1e-6
    assert verdict(expected + np.float32(2e-5), expected).problem is None


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (np.array([2**40 + 1]), np.array([2**40]), "1099511627777"),
        (np.float32([np.nan, 1]), np.float32([1, 1]), "nan"),
        (np.float32([1, 1]), np.float32([np.inf, 1]), "inf"),
        (np.float32([[1, 1]]), np.float32([1, 1]), "[1, 2]"),
        (np.float64([1]), np.float32([1]), "float64"),
        (np.float32([0.01]), np.float32([0]), "0.01"),
    ],
)
def test_differences_that_no_bound_excuses(actual, expected, words):
    assert words in verdict([actual], [expected]).problem


def test_equal_infinities_and_nans_match():
    array = np.float32([-np.inf, np.nan, 1])
    assert verdict([array], [array]).error == 0


def test_outputs_are_matched_by_name():
    assert "'b' is missing" in compare([{"a": normal(2)}], [{"b": normal(2)}], 1e-4).problem


def test_an_engine_that_reuses_its_output_buffer_fails():
    buffer = np.empty(3, np.float32)
    samples = [Sample({"x": x}, {"y": x}) for x in normal(2, 3)]
    assert check(lambda feeds: {"y": np.positive(feeds["x"], out=buffer)}, samples, 1e-4).problem


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        (np.ones((2, 3), np.float32), "same for every input"),
        (np.zeros((1, 3), np.float32), "constant"),
        (np.zeros((2, 0), np.float32), "empty"),
        (np.float32([[1], [np.nan]]), "not finite"),
    ],
)
def test_references_that_prove_nothing_are_named(outputs, words):
    (weakness,) = weaknesses([Sample({}, {"y": output, "fine": normal(3, seed=i)}) for i, output in enumerate(outputs)])
    assert words in weakness


def test_an_output_that_is_silent_at_one_size_is_judged_on_its_scale_at_the_others():
    page, blank = {"map": np.eye(8, dtype=np.float32)}, {"map": np.full((6, 6), 3e-8, np.float32)}
    rounded = {"map": blank["map"] * 4}
    assert compare([page, rounded], [page, blank], 1e-4).problem is None
    assert compare([page, {"map": blank["map"] + 1e-5}], [page, blank], 1e-4).problem
    assert compare([rounded], [blank], 1e-4).problem
    assert "next to zero" in weaknesses([Sample({}, blank), Sample({}, rounded)])[0]


@pytest.mark.parametrize("leading", [(), (2,)])
def test_detections_move_as_a_whole(leading):
    expected = {"boxes": normal(*leading, 6, 4), "scores": np.ones((*leading, 6), np.float32)}
    expected |= {"labels": np.broadcast_to(np.arange(6), (*leading, 6)), "masks": normal(*leading, 6, 5, 9)}
    swapped = {name: array.take([0, 2, 1, 3, 5, 4], len(leading)) for name, array in expected.items()}
    assert compare([swapped], [expected], 1e-4, unordered=True).problem is None
    assert compare([swapped], [expected], 1e-4).problem
    for name in ("labels", "masks"):
        assert compare([swapped | {name: expected[name]}], [expected], 1e-4, unordered=True).problem
    doubled = {name: array.take([0, 1, 1, 3, 4, 5], len(leading)) for name, array in expected.items()}
    assert compare([doubled], [expected], 1e-4, unordered=True).problem
