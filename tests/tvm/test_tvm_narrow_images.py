"""Where a row has one element, a kernel's vectors are single numbers."""

import numpy as np
import pytest
from onnxruntime import InferenceSession

from random_graphs import RandomGraph
from workshops import workshop_on


@pytest.mark.parametrize(("provider", "channels", "rows"), [("llvm", 1, 5), ("llvm", 17, 1), ("vulkan", 1, 5)])
def test_a_choice_and_a_normalisation_follow_a_convolution_of_one_column(tmp_path, provider, channels, rows):
    workshop = workshop_on(provider, tmp_path)
    body = """c = Conv<pads=[1, 1, 1, 1]>(x, w) m = Less(c, limit) s = Where(m, c, limit)
        y = BatchNormalization(s, gain, shift, shift, gain)"""
    constants = {
        "w": workshop.floats(channels, 3, 3, 3),
        "limit": np.float32(0.5),
        "gain": np.abs(workshop.floats(channels)) + 1,
        "shift": workshop.floats(channels),
    }
    assert workshop.check(body, {"x": workshop.floats(1, 3, rows, 1)}, constants) == ["Convolution"]


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_with_axes_of_size_one_match_onnx_runtime(workshop, seed):
    made = RandomGraph(seed)
    graph = workshop.graph(made.body, made.feeds, made.constants, made.outputs)
    results = workshop.load(workshop.build(graph)).run(made.feeds).values()
    for result, wanted in zip(results, InferenceSession(graph).run(None, made.feeds), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, strict=True)
