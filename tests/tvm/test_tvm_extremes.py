"""NaN, infinities, the ends of the integers and stray indices give what PyTorch gives."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from accelc.runtime.errors import EngineError, InputError
from workshops import workshop_on

INF, NAN = np.inf, np.nan
SPECIAL = [NAN, INF, -INF, 0, -0.0, 0.3, -0.5, 1, -1, 2.5, 88.6, -95, 1e30, -1e30, 3.4e38, -3.4e38, 1e-30]
LIMITS = np.iinfo(np.int64)
INTEGERS = np.array([LIMITS.max, LIMITS.min + 1, 2**53 + 1, -(2**53) - 1, 2**31, 2**24 + 1, 0, 1, -1, -7, 3])


def assert_as_in_torch(workshop, cases, feeds, constants=None, atol=1e-6):
    """Each case is the rest of a node after its results' names, with a function of the feeds that gives them."""
    with torch.no_grad():
        expected = {call: function(*map(torch.tensor, feeds.values())) for call, function in cases.items()}
    expected = {call: results if isinstance(results, tuple) else (results,) for call, results in expected.items()}
    names = {call: [f"y{n}_{k}" for k in range(len(results))] for n, (call, results) in enumerate(expected.items())}
    body = "\n".join(f"{', '.join(names[call])} = {call}" for call in cases)
    graph = workshop.graph(body, feeds, constants, " ".join(name for each in names.values() for name in each))
    results, wrong = workshop.load(workshop.build(graph)).run(feeds), {}
    for call in cases:
        for name, wanted in zip(names[call], (tensor.numpy() for tensor in expected[call]), strict=True):
            result = results[name]
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), call
            agrees = np.isclose(result, wanted, 2e-5, atol, True) if wanted.dtype.kind == "f" else result == wanted
            if not agrees.all():
                wrong[call] = np.argwhere(~agrees)[:3].tolist(), result[~agrees][:3], wanted[~agrees][:3]
    assert not wrong


IN_TORCH = (
    *("Abs", "Acos", "Asinh", "Atan", "Ceil", "Cosh", "Erf", "Exp", "Floor", "IsInf", "IsNaN", "Log", "Neg"),
    *("Reciprocal", "Round", "Sigmoid", "Sin", "Sqrt", "Tanh"),
)
ACTIVATIONS = ("Elu", "Mish", "Relu", "Selu", "Softplus", "Softsign")
FUNCTIONS = {
    **{f"{name}(x)": getattr(torch, name.lower()) for name in IN_TORCH},
    **{f"{name}(x)": getattr(functional, name.lower()) for name in ACTIVATIONS},
    "Sign(x)": lambda x: torch.where(x.isnan(), x, x.sign()),  # as ONNX has it
    "HardSwish(x)": lambda x: x * functional.hardsigmoid(x),
    "LeakyRelu(x)": functional.leaky_relu,
    "IsInf<detect_negative=0>(x)": torch.isposinf,
    "IsInf<detect_positive=0>(x)": torch.isneginf,
    "ThresholdedRelu(x)": lambda x: functional.threshold(x, 1, 0),
    "Shrink<bias=0.5>(x)": functional.softshrink,
    "Cast<to=9>(x)": lambda x: x.bool(),
    "Clip(x, low, high)": lambda x: x.clamp(-1, 2),
    "Clip(x, none, high)": lambda x: x + NAN,
    "Pow(x, low)": lambda x: x**-1,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_special_values(workshop, dtype):
    constants = {name: np.array(bound, dtype) for name, bound in (("low", -1), ("high", 2), ("none", NAN))}
    assert_as_in_torch(workshop, FUNCTIONS, {"x": np.array(SPECIAL, dtype)}, constants)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_identity_of_real_numbers_hides_a_nan(workshop, dtype):
    cases = {
        "Mul(x, zero)": lambda x: x * 0,
        "Div(zero, x)": lambda x: 0 / x,
        "Div(x, zero)": lambda x: x / 0,
        "Sub(x, x)": lambda x: x - x,
        "Div(x, x)": lambda x: x / x,
        "Equal(x, x)": lambda x: x == x,
        "LessOrEqual(x, x)": lambda x: x <= x,
        "LessOrEqual(x, endless)": lambda x: x <= INF,
        "Max(x, endless)": lambda x: x.clamp(min=INF),
        "Sign(x)": FUNCTIONS["Sign(x)"],
    }
    feeds = {"x": np.array([NAN, INF, -INF, 0, -2], dtype)}
    constants = {"zero": np.array(0, dtype), "endless": np.array(INF, dtype)}
    assert_as_in_torch(workshop, cases, feeds, constants)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_two_special_values(workshop, dtype):
    cases = {
        "Max(a, b)": torch.maximum,
        "Min(a, b)": torch.minimum,
        "Pow(a, b)": torch.pow,
        "Div(a, b)": torch.div,
        "Equal(a, b)": torch.eq,
        "LessOrEqual(a, b)": torch.le,
        "GreaterOrEqual(a, b)": torch.ge,
        "Mod<fmod=1>(a, b)": lambda a, b: torch.tensor(np.fmod(a.numpy(), b.numpy())),
        "PRelu(a, b)": lambda a, b: torch.where(a < 0, a * b, a),
    }
    a, b = np.meshgrid(*[np.array(SPECIAL, dtype)] * 2)
    with np.errstate(invalid="ignore"):
        assert_as_in_torch(workshop, cases, {"a": a, "b": b})


@pytest.mark.parametrize(("provider", "dtype"), [("llvm", "float32"), ("llvm", "float64"), ("vulkan", "float32")])
def test_reductions_of_special_values(tmp_path, provider, dtype):
    rows = [
        [1, NAN, 3, INF, NAN],
        [NAN, 2, 2, 0, 1],
        [-INF] * 5,
        [INF] * 5,
        [-INF, 3, INF, 3, -INF],
        [2, -INF, 7, 7, 2],
    ]
    cases = {
        "ReduceMax(x, last)": lambda x: x.amax(-1, True),
        "ReduceMin(x, last)": lambda x: x.amin(-1, True),
        "ReduceMean(x, last)": lambda x: x.mean(-1, True),
        "ReduceProd(x, last)": lambda x: x.prod(-1, True),
        "ReduceL2(x, last)": lambda x: x.norm(2, -1, True),
        "ReduceLogSumExp(x, last)": lambda x: x.logsumexp(-1, True),
        "ArgMax<axis=-1>(x)": lambda x: x.argmax(-1, True),
        "ArgMin<axis=-1, keepdims=0>(x)": lambda x: x.argmin(-1),
        "Softmax(x)": lambda x: x.softmax(-1),
        "LogSoftmax(x)": lambda x: x.log_softmax(-1),
        "CumSum(x, last)": lambda x: x.cumsum(-1),
        "GlobalMaxPool(x)": lambda x: x.amax((2, 3, 4), True),
        "MaxPool<kernel_shape=[1, 1, 3], pads=[0, 0, 1, 0, 0, 1]>(x)": lambda x: functional.max_pool3d(
            x, (1, 1, 3), 1, (0, 0, 1)
        ),
        "MaxPool<kernel_shape=[1, 1, 4]>(x)": lambda x: functional.max_pool3d(x, (1, 1, 4), 1, return_indices=True),
    }
    feeds = {"x": np.array(rows, dtype)[None, None, None]}
    assert_as_in_torch(workshop_on(provider, tmp_path), cases, feeds, {"last": [-1]})


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_sorting_is_stable_and_takes_nan_for_the_largest(workshop, dtype):
    def first(count, axis, descending):
        return lambda x: tuple(
            part.narrow(axis, 0, count) for part in torch.sort(x, dim=axis, descending=descending, stable=True)
        )

    x = workshop.random.choice(np.float32(SPECIAL) if dtype == "float32" else INTEGERS, (3, 100, 2))
    cases = {f"TopK<axis=1, largest={k % 2}>(x, k{k})": first(k, 1, bool(k % 2)) for k in (1, 2, 7, 64, 99, 100)}
    cases["TopK(x, k2)"] = first(2, -1, True)
    assert_as_in_torch(workshop, cases, {"x": x}, {f"k{k}": [k] for k in (1, 2, 7, 64, 99, 100)})


def test_integers_are_exact_in_64_bits(workshop):
    cases = {
        "Add(a, b)": torch.add,
        "Sub(a, b)": torch.sub,
        "Mul(a, b)": torch.mul,
        "MatMul(a, b)": torch.matmul,
        "Max(a, b)": torch.maximum,
        "Min(a, b)": torch.minimum,
        "Less(a, b)": torch.lt,
        "Equal(a, b)": torch.eq,
        "Abs(a)": lambda a, b: a.abs(),
        "Sign(a)": lambda a, b: a.sign(),
        "Add(a, odd)": lambda a, b: a + (2**53 + 1),
        "Less(a, top)": lambda a, b: a < LIMITS.max,
        "Equal(a, odd)": lambda a, b: a == 2**53 + 1,
        "Div(a, three)": lambda a, b: a.div(3, rounding_mode="trunc"),
        "Div(a, odd)": lambda a, b: a.div(2**53 + 1, rounding_mode="trunc"),
        "Mod(a, three)": lambda a, b: a % 3,
        "Mod(a, odd)": lambda a, b: a % (2**53 + 1),
        "Mod<fmod=1>(a, three)": lambda a, b: a.fmod(3),
        "Clip(a, three, odd)": lambda a, b: a.clamp(3, 2**53 + 1),
        "Pow(a, three)": lambda a, b: a**3,
        "Cast<to=6>(a)": lambda a, b: a.int(),
        "Cast<to=9>(a)": lambda a, b: a.bool(),
        "Cast<to=11>(a)": lambda a, b: a.double(),
        "CumSum(a, last)": lambda a, b: a.cumsum(-1),
        "ReduceSum(b, last)": lambda a, b: b.sum(-1, True),
        "ReduceProd(b, last)": lambda a, b: b.prod(-1, True),
        "ReduceMax(b, last)": lambda a, b: b.amax(-1, True),
        "ReduceMin(b, last)": lambda a, b: b.amin(-1, True),
        "ArgMax<axis=1>(b)": lambda a, b: b.argmax(1, True),
        "ArgMin<axis=1>(b)": lambda a, b: b.argmin(1, True),
        "Trilu(a)": lambda a, b: a.triu(),
        "Pad(a, pads, odd)": lambda a, b: torch.cat([a, torch.full_like(a[:1], 2**53 + 1)]),
    }
    a, b = np.meshgrid(INTEGERS, INTEGERS)
    b[2] = LIMITS.min
    constants = {"three": 3, "odd": 2**53 + 1, "top": LIMITS.max, "last": [-1], "pads": [0, 0, 1, 0]}
    assert_as_in_torch(workshop, cases, {"a": a, "b": b}, constants)


def test_a_scalar_stays_a_scalar(workshop):
    cases = {"Celu(x)": functional.celu, "Selu(x)": functional.selu, "Sign(x)": torch.sign}
    assert_as_in_torch(workshop, cases, {"x": np.array(-0.5, np.float32)})


def test_a_transposed_convolution_of_a_disputed_size_is_refused(workshop):
    body = 'y = ConvTranspose<strides=[3], output_padding=[2], auto_pad="SAME_LOWER">(x, w)'
    graph = workshop.graph(body, {"x": workshop.floats(1, 4, 5)}, {"w": workshop.floats(4, 2, 2)})
    with pytest.raises(EngineError, match="ConvTranspose: engines disagree"):
        workshop.build(graph)


def test_booleans_are_compared_and_accumulated(workshop):
    cases = {
        "Equal(a, b)": lambda a, b, i: a == b,
        'ScatterElements<reduction="add">(a, i, b)': lambda a, b, i: a.scatter_add(0, i, b),
    }
    feeds = {"a": np.bool([0, 0, 1, 1]), "b": np.bool([0, 1, 0, 1]), "i": np.array([1, 0, 2, 0])}
    assert_as_in_torch(workshop, cases, feeds)


@pytest.mark.parametrize("provider", ["llvm", "vulkan"])
def test_without_winograd_a_nan_reaches_only_the_pixels_that_see_it(tmp_path, provider):
    workshop = workshop_on(provider, tmp_path)
    x, weights = workshop.floats(1, 16, 8, 8), workshop.floats(16, 16, 3, 3)
    x[0, 0, 0, 0] = x[0, 3, 4, 7] = NAN
    w = torch.tensor(weights)
    cases = {
        "Conv<pads=[1, 1, 1, 1]>(x, w)": lambda x: functional.conv2d(x, w, padding=1),
        "Conv<strides=[2, 2], dilations=[2, 2]>(x, w)": lambda x: functional.conv2d(x, w, stride=2, dilation=2),
        "Conv<group=16, pads=[1, 1, 1, 1]>(x, each)": lambda x: functional.conv2d(x, w[:, :1], padding=1, groups=16),
        "ConvTranspose<strides=[2, 2]>(x, w)": lambda x: functional.conv_transpose2d(x, w, stride=2),
        "AveragePool<kernel_shape=[2, 2]>(x)": lambda x: functional.avg_pool2d(x, 2, 1),
        "MaxPool<kernel_shape=[2, 2]>(x)": lambda x: functional.max_pool2d(x, 2, 1),
    }
    workshop.settings = {"largest_winograd": 1}
    assert_as_in_torch(workshop, cases, {"x": x}, {"w": weights, "each": weights[:, :1]}, atol=1e-4)


def test_powers_of_integers_are_exact(workshop):
    feeds = {"a": np.array([3, -3, 2, 0, -1, -1, 1, 5, 7]), "b": np.array([39, 39, 62, 0, 2**40 + 1, -2, -5, -1, 1])}
    assert_as_in_torch(workshop, {"Pow(a, b)": torch.pow}, feeds)


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        *[("Gather(x, i)", (2,)), ("GatherElements(x, i)", (2, 3)), ("GatherND(x, i)", (2, 1))],
        *[("ScatterElements(x, i, x)", (4, 3)), ('ScatterND<reduction="add">(x, i, x)', (4, 1))],
        ("NegativeLogLikelihoodLoss(x, i)", (4,)),
    ],
)
def test_an_index_out_of_range_is_an_error_that_names_its_operator(workshop, call, shape):
    feeds = {"x": workshop.floats(4, 3), "i": np.zeros(shape, np.int64)}
    runner = workshop.load(workshop.build(workshop.graph(f"y = {call}", feeds)))
    for stray in (4, -5, 2**32, LIMITS.max, LIMITS.min):
        feeds["i"].flat[-1] = stray
        with pytest.raises(InputError, match=rf"{call[:9].partition('(')[0]}\w* was given the index {stray}"):
            runner.run(feeds)


@pytest.mark.parametrize("call", ["GatherElements(x, i)", "ScatterElements(x, i, u)"])
def test_indices_that_overhang_their_source_are_refused(workshop, call):
    feeds = {"x": workshop.floats(4, 3), "i": np.zeros((2, 5), np.int64), "u": workshop.floats(2, 5)}
    with pytest.raises(EngineError, match=r"Elements: indices of the shape \[2, 5\]"):
        workshop.build(workshop.graph(f"y = {call}", feeds))
