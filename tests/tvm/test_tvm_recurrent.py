"""Recurrent layers, against ONNX Runtime. ONNX's own reference has neither lengths nor every direction."""

import numpy as np
import onnxruntime
import pytest

from accelc.runtime.errors import EngineError, InputError
from workshops import workshop_on

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
STEPS, BATCH, INPUTS, SIZE = 4, 3, 5, 18


def layer(workshop, kind, attributes, directions=1):
    states = ["h", "c"][: 1 + (kind == "LSTM")]
    outputs = ["y", *(f"last_{state}" for state in states)]
    body = f"{', '.join(outputs)} = {kind}<hidden_size={SIZE}{attributes}>(x, w, r, b, lengths, {', '.join(states)})"
    width = GATES[kind] * SIZE
    shapes = {"w": (width, INPUTS), "r": (width, SIZE), "b": (2 * width,)}
    constants = {name: workshop.floats(directions, *shape) / 3 for name, shape in shapes.items()}
    feeds = {"x": workshop.floats(STEPS, BATCH, INPUTS), "lengths": np.int32([4, 1, 3])}
    feeds |= {state: workshop.floats(directions, BATCH, SIZE) for state in states}
    return workshop.graph(body, feeds, constants, " ".join(outputs)), feeds


@pytest.mark.parametrize(
    ("provider", "kind", "attributes"),
    [
        ("llvm", "LSTM", ', direction="bidirectional"'),
        ("llvm", "GRU", ', direction="reverse", linear_before_reset=1'),
        ("llvm", "GRU", ""),
        ("llvm", "RNN", ', direction="bidirectional", activations=["Relu", "Tanh"]'),
        ("vulkan", "LSTM", ""),
    ],
)
def test_a_layer_follows_its_lengths_and_first_states(provider, kind, attributes, tmp_path):
    workshop = workshop_on(provider, tmp_path)
    graph, feeds = layer(workshop, kind, attributes, 1 + ("bidirectional" in attributes))
    results = workshop.load(workshop.build(graph)).run(feeds)
    for result, expected in zip(results.values(), onnxruntime.InferenceSession(graph).run(None, feeds), strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-5, strict=True)


@pytest.mark.parametrize("length", [-1, STEPS + 1])
def test_an_impossible_length_is_refused(workshop, length):
    graph, feeds = layer(workshop, "RNN", "")
    with pytest.raises(InputError, match="RNN"):
        workshop.load(workshop.build(graph)).run(feeds | {"lengths": np.int32([1, length, 1])})


def test_a_step_of_an_lstm_is_one_product_and_one_cell_at_any_batch(workshop):
    constants = {"w": workshop.floats(1, 8, 3), "r": workshop.floats(1, 8, 2)}
    body = "y = LSTM<hidden_size=2>(x, w, r)"
    short, long = (workshop.check(body, {"x": workshop.floats(steps, 2, 3)}, constants) for steps in (3, 4))
    assert sorted(long) == sorted([*short, "MatrixProduct", "Map"])
    workshop.check_open(body, {"x": (3, "batch", 3)}, [{"batch": 2}, {"batch": 1}, {"batch": 9}], constants)


def test_clipping_is_refused_by_name(workshop):
    with pytest.raises(EngineError, match="LSTM: it has clipping"):
        workshop.build(layer(workshop, "LSTM", ", clip=1.0")[0])


def test_steps_after_the_first_are_tuned_with_their_weights_in_the_cache(workshop):
    graph, _ = layer(workshop, "LSTM", "")
    keys = [launch.op.key for launch in workshop.lower(graph, workshop.devices[0]).launches if launch.weights]
    assert [key.endswith(" warm") for key in keys] == [False, False, *[True] * (STEPS - 1)]
