"""Where OpenVINO's own kernels differ from ONNX."""

import numpy as np
import pytest

from accelc.conformance.cases import Case, ints
from accelc.runtime.errors import EngineError
from conformance.rig import load_here

CASES = {
    "a count that is halved": Case.parse(
        """(float[16, 11] x) => (int64[16] half) {
            is_positive = Greater(x, zero)
            ones = Cast<to = 7>(is_positive)
            count = ReduceSum<keepdims = 0>(ones, last)
            half = Div(count, two)
        }""",
        zero=np.zeros((), np.float32), last=ints(1), two=np.array(2, np.int64),
    ),
    "windows past the padding": Case.parse(
        """(float[n, 2, 9] x) => (y, z) {
            y = AveragePool<kernel_shape = [7], strides = [3], pads = [3, 3], ceil_mode = 1, count_include_pad = 1>(x)
            z = AveragePool<kernel_shape = [4], strides = [4], ceil_mode = 1, count_include_pad = 1>(x)
        }"""
    ),
    "a window that would start in the padding": Case.parse(
        """(float[n, 2, 5, 7] x) => (y, places, alone, mean) {
            y, places = MaxPool<kernel_shape = [3, 3], strides = [3, 3], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
            alone = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
            mean = AveragePool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
        }"""
    ),
    "infinities in float64": Case.parse("(float[8] x) => (y) { z = Sub(x, x) far = Div(x, z) y = Cast<to = 11>(far) }"),
    "ties in a sort": Case.parse("(float[12] x) => (y, order) { z = Sign(x) y, order = TopK(z, all) }", all=ints(12)),
    "Fourier transforms along the last axis": Case.parse(
        """(float[n, 3, 7, 1] x) => (half, back) {
            half = DFT<onesided = 1>(x, length, axis)
            back = DFT<onesided = 1, inverse = 1>(half, length, axis)
        }""",
        length=np.array(10, np.int64), axis=np.array(2, np.int64),
    ),
    "the maximum of a masked row": Case.parse(
        """(float[16, 2] x) => (y) {
            is_seen = Greater(x, zero)
            masked = Where(is_seen, x, lowest)
            y = ReduceMax(masked, last)
        }""",
        zero=np.zeros((), np.float32), lowest=np.array(-np.inf, np.float32), last=ints(1),
    ),
    "an empty constant": Case.parse(
        "(float[2] x) => (y, float[0] nothing) { y = Neg(x) }", nothing=np.zeros(0, np.float32)
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_openvino_gives_onnxs_result(name, tmp_path):
    case = CASES[name]
    case.assert_right(load_here("openvino", case, tmp_path).run(case.feeds()), case.feeds())


def test_openvino_refuses_a_power_that_needs_the_range_of_float64(tmp_path):
    with pytest.raises(EngineError, match="Pow of float64"):
        load_here("openvino", Case.parse("(double[2] x, double[2] n) => (y) { y = Pow(x, n) }"), tmp_path)
