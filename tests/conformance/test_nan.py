"""Every operator that the CPU's engines are known to lose NaN or infinity in, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import accelc
from accelc.conformance.cases import Case, ints
from accelc.runtime.errors import EngineError
from conformance.rig import load_here

SHAPE = (1, 16, 4, 16)
RANDOM = np.random.default_rng(0)
OTHER, KERNEL = (torch.tensor(RANDOM.normal(size=shape), dtype=torch.float32) for shape in (SHAPE, (16, 16, 1, 1)))
CONSTANTS = {"other": OTHER.numpy(), "kernel": KERNEL.numpy(), "last": ints(-1), "second": ints(1), "three": ints(3)}
CONSTANTS |= {"zero": np.array(0, np.float32), "two": np.array(2, np.float32)}
OPERATORS = {
    "Relu(x)": torch.relu,
    "Celu(x)": torch.celu,
    "Exp(x)": torch.exp,
    "HardSigmoid(x)": lambda x: (x / 5 + 0.5).clamp(0, 1),
    "Sign(x)": lambda x: torch.where(x.isnan(), x, x.sign()),
    "Shrink(x)": functional.hardshrink,
    "ThresholdedRelu(x)": lambda x: functional.threshold(x, 1, 0),
    "Clip(x, zero, two)": lambda x: x.clamp(0, 2),
    "Clip(x, zero)": lambda x: x.clamp(min=0),
    'Clip(x, "", two)': lambda x: x.clamp(max=2),
    "Max(x, other)": OTHER.maximum,
    "Min(x, two)": lambda x: x.clamp(max=2),
    "Mod<fmod = 1>(two, clear)": lambda x: torch.tensor(2.0).fmod(x.abs() + 2),
    "Greater(x, other)": OTHER.lt,
    "GreaterOrEqual(x, two)": lambda x: x >= 2,
    "LessOrEqual(x, other)": OTHER.ge,
    "Cast<to = 9>(x)": torch.Tensor.bool,
    "Softmax(x)": lambda x: x.softmax(-1),
    "LogSoftmax<axis = 1>(x)": lambda x: x.log_softmax(1),
    "MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)": lambda x: functional.max_pool2d(x, 3, 1, 1),
    "GlobalMaxPool(x)": lambda x: x.amax((2, 3), keepdim=True),
    "ReduceMax(x, last)": lambda x: x.amax(-1, keepdim=True),
    "ReduceMin<keepdims = 0>(x, second)": lambda x: x.amin(1),
    "ReduceLogSumExp(x, last)": lambda x: x.logsumexp(-1, keepdim=True),
    "ArgMax<axis = -1>(x)": lambda x: x.argmax(-1, keepdim=True),
    "ArgMin<axis = 1, keepdims = 0>(x)": lambda x: x.argmin(1),
    "Identity(largest)": lambda x: x.topk(3).values,
    "Relu(mixed)": lambda x: functional.conv2d(x, KERNEL).relu(),
}
STEPS = "size = Abs(x) clear = Add(size, two) largest, places = TopK(x, three) mixed = Conv(x, kernel)"
EVERY = Case.parse(
    f"""(float{list(SHAPE)} x) => ({", ".join(f"y{number}" for number in range(len(OPERATORS)))}) {{
        {STEPS} {" ".join(f"y{number} = {text}" for number, text in enumerate(OPERATORS))}
    }}""",
    **CONSTANTS,
)


@pytest.fixture(params=["ort", "openvino"])
def engine(request):
    return request.param


def test_nan_and_infinity_come_out_as_in_pytorch(engine, tmp_path):
    function = load_here(engine, EVERY, tmp_path)
    for value in (0.5, np.nan, np.inf, -np.inf):
        for place in (np.s_[0, [0, 5, 15], [0, 1, 3], [0, 7, 15]], np.s_[0, :, :3]):
            x = RANDOM.normal(size=SHAPE).astype(np.float32)
            x[place] = value
            for (text, operator), y in zip(OPERATORS.items(), function.run({"x": x}).values(), strict=True):
                expected = operator(torch.tensor(x)).numpy()
                np.testing.assert_allclose(y, expected, 1e-4, 1e-5, err_msg=f"{text} of {value}", strict=True)


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_passes_nan_on_to_later_steps(engine, layer, tmp_path):
    model, x = layer(3, 4, bidirectional=True), torch.randn(6, 2, 3)
    artifact = accelc.compile(model, x, target="cpu", engine=engine, budget=0, out=tmp_path / "out", logs=tmp_path)
    x[2, 1, 0] = np.nan
    with artifact.load() as session, torch.no_grad():
        results = session.run({"input": x.numpy()}).values()
        for result, expected in zip(results, torch.utils._pytree.tree_leaves(model(x)), strict=True):
            np.testing.assert_allclose(result, expected, atol=1e-5)


def test_the_remedy_keeps_nan_that_arises_inside(engine, tmp_path):
    case = Case.parse("(float[1, 1, 4] x) => (y) { root = Sqrt(x) y = MaxPool<kernel_shape = [4]>(root) }")
    feeds = {"x": np.array([[[4, -1, 9, 1]]], np.float32)}
    assert np.isnan(load_here(engine, case, tmp_path, with_remedy=True).run(feeds)["y"])


def test_a_call_with_nan_leaves_the_state_as_it_was_and_one_with_infinity_can_change_it(engine, tmp_path):
    case = Case.parse(
        """(float[3] x, float[3] sums) => (loss, "next/sums") {
            loss = ReduceMax(x)
            "next/sums" = Add(sums, loss)
        }"""
    )
    function = load_here(engine, case, tmp_path)
    function.put({"sums": np.zeros(3, np.float32)})
    batches = [1, 2, 0], [1, np.nan, 0], [-np.inf, 3, 0], [4, 0, 0]
    losses = [function.run({"x": np.array(batch, np.float32)})["loss"].item() for batch in batches]
    np.testing.assert_equal(losses, [2, np.nan, 3, 4])
    np.testing.assert_equal(function.get(["sums"])["sums"], 9)


def test_nan_that_is_cast_to_an_integer_gives_a_warning_that_names_its_input(tmp_path):
    path = Case.parse("(float[1, 2] x) => (y) { y = Cast<to = 7>(x) }").save(tmp_path / "cast.onnx")
    artifact = accelc.compile(path, target="cpu", engine="ort", budget=0, out=tmp_path / "out", logs=tmp_path / "logs")
    with artifact.load() as session, pytest.warns(accelc.AccelcWarning, match="Input 'x' holds NaN"):
        session.run({"x": np.float32([[1, np.nan]])})


def test_the_input_is_named_if_the_graph_for_nan_has_gone(engine, tmp_path):
    case = Case.parse("(float[3] x) => (y) { y = ReduceMax(x) }")
    function = load_here(engine, case, tmp_path)
    for path in tmp_path.glob("*.onnx"):
        path.unlink()
    with pytest.raises(EngineError, match="Input 'x' holds NaN"):
        function.run({"x": np.float32([1, np.nan, 0])})
