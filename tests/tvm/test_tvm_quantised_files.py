"""Every form of file that ONNX Runtime's quantiser writes."""

import numpy as np
import onnx
import pytest
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_dynamic, quantize_static

from accelc.engines.tvm.cpu import VNNI, Processor

SIGNED, UNSIGNED = QuantType.QInt8, QuantType.QUInt8
CNN = """
    a = Conv<pads=[1, 1, 1, 1]>(x, first, bias) r = Relu(a) d = Conv<group=8, pads=[1, 1, 1, 1]>(r, each, bias)
    s = Sigmoid(d) m = Mul(d, s) t = Add(m, r) p = MaxPool<kernel_shape=[2, 2]>(t) l = LeakyRelu(p)
    c = Concat<axis=1>(p, l) v = AveragePool<kernel_shape=[2, 2]>(c) g = GlobalAveragePool(v) f = Flatten(g)
    h = Gemm<transB=1>(f, dense, bias) y = MatMul(h, last) z = Softmax(y)"""
WEIGHTS = {"first": (8, 3, 3, 3), "bias": (8,), "each": (8, 1, 3, 3), "dense": (8, 16), "last": (8, 5)}


class Samples(CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter([feeds])

    def get_next(self):
        return next(self._feeds, None)


@pytest.fixture
def cnn(workshop):
    feeds = {"x": workshop.floats(2, 3, 7, 6)}
    return workshop.graph(CNN, feeds, {name: workshop.floats(*s) / 3 for name, s in WEIGHTS.items()}, "y z"), feeds


def assert_as_in_onnx_runtime(workshop, graph, feeds):
    """To within a step or two, since a sum that is rounded differently may fall on the other side of a half."""
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums saturate without VNNI
    expected = InferenceSession(graph, options).run(None, feeds)
    for result, wanted in zip(workshop.load(workshop.build(graph)).run(feeds).values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=0.02 * np.abs(wanted).max(), strict=True)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [(UNSIGNED, UNSIGNED, True), (UNSIGNED, SIGNED, False), (SIGNED, SIGNED, True)],
)
def test_a_statically_quantised_file_runs(workshop, cnn, form, activations, weights, per_channel):
    graph, feeds = cnn
    kinds = {"activation_type": activations, "weight_type": weights}
    quantize_static(onnx.load(graph), graph, Samples(feeds), form, per_channel=per_channel, **kinds)
    assert_as_in_onnx_runtime(workshop, graph, feeds)
    launches = workshop.lower(graph, Processor(VNNI, 1, 4096)).launches
    in_integers = [launch for launch in launches if getattr(launch.op, "arithmetic", None)]
    if (activations, weights) == (UNSIGNED, SIGNED):
        assert len(in_integers) == 4


@pytest.mark.parametrize(("weights", "per_channel"), [(UNSIGNED, False), (SIGNED, True)])
def test_a_dynamically_quantised_file_runs(workshop, cnn, weights, per_channel):
    graph, feeds = cnn
    quantize_dynamic(onnx.load(graph), graph, weight_type=weights, per_channel=per_channel)
    assert_as_in_onnx_runtime(workshop, graph, feeds)
