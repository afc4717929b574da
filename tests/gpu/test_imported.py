"""Operators that have no template on the CPU, and that GPUs must compute all the same."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.gpu.linker import compile_network
from accelc.runtime.errors import EngineError, InputError
from workshops import GpuWorkshop

RANDOM = np.random.default_rng(0)
HUGE = np.iinfo(np.int64).max


def floats(*shape, dtype="float32"):
    return RANDOM.standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype="int64"):
    return RANDOM.integers(low, high, shape).astype(dtype)


def whole_range(dtype, *shape):
    return integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)


DIVISORS = {"d": np.array([3, -3, 8, -7, 1])}
CASES = {
    "casts": (
        "b = Cast<to=9>(x) c = Cast<to=3>(i) d = Cast<to=2>(i) e = Cast<to=7>(x) f = Cast<to=11>(b)",
        {"x": np.float32([0, -0.0, 0.3, -2.7, 1e6]), "i": integers(-999, 999, 9)},
    ),
    "bytes that wrap": (
        "p = Mul(a, a) q = Sub(b, c) r = Neg(a) s = BitwiseNot(b) t = Mul(h, h)",
        {name: whole_range(kind, 40) for name, kind in zip("abch", ("int8", "uint8", "uint8", "int16"), strict=True)},
    ),
    "negative quotients": (
        "q = Div(i, d) m = Mod(i, d) r = Mod<fmod=1>(i, d)",
        {"i": integers(-50, 50, 9, 5)},
        DIVISORS,
    ),
    "masks": (
        "g = Greater(i, j) e = Equal(i, j) o = Or(g, e) n = Xor(o, m) w = Where(n, i, j)",
        {"i": integers(-3, 3, 3, 8), "j": integers(-3, 3, 8), "m": floats(3, 8) > 0},
    ),
    "integers without a bound": ("y = Clip(i, low, high)", {"i": integers(-9, 9, 7)}, {"low": -2, "high": HUGE}),
    "extremes of integers": (
        "a = ReduceMax(i) b = ReduceMin(j)",
        {"i": integers(-99, -9, 300), "j": integers(9, 99, 5)},
    ),
    "a long sum of integers": ("y = ReduceSum(i)", {"i": integers(-9, 99, 70_001, dtype="int32")}),
    "norms": ("a = ReduceL2(x, axes) b = ReduceLogSumExp(x, axes)", {"x": floats(301, 5)}, {"axes": [0]}),
    "ties": (
        "a = ArgMax<axis=1>(x) b = ArgMin<axis=1, select_last_index=1>(x) c = ArgMax<axis=0, keepdims=0>(x)",
        {"x": integers(0, 50, 3, 700, dtype="float32")},
    ),
    "log softmax": ("y = LogSoftmax(x)", {"x": floats(3, 1001)}),
    "halves": ("y = LogSoftmax(x) z = Sin(x) s = CumSum(x, axis)", {"x": floats(3, 9, dtype="float16")}, {"axis": 0}),
    "doubles": ("y = MatMul(x, x) z = ReduceMax(x)", {"x": floats(5, 5, dtype="float64")}),
    "look-ups": (
        "y = GatherElements<axis=1>(x, i) z = GatherND(x, j)",
        {"x": floats(4, 6), "i": integers(-6, 6, 4, 9), "j": integers(-4, 4, 7, 2)},
    ),
    "one-hot": ("y = OneHot(i, depth, values)", {"i": integers(-6, 6, 2, 5)}, {"depth": 6, "values": floats(2)}),
    "triangles and reversal": (
        "y = Trilu(x) z = Slice(x, start, end, axes, step)",
        {"x": floats(5, 7)},
        {"start": [-1], "end": [-HUGE], "axes": [1], "step": [-2]},
    ),
    "windows in space": (
        "c = Conv<pads=[1, 1, 1, 1, 1, 1]>(x, w) p = AveragePool<kernel_shape=[2, 2, 3], pads=[0, 1, 1, 1, 0, 1]>(x)",
        {"x": floats(1, 6, 3, 4, 5), "w": floats(2, 6, 3, 3, 3)},
    ),
    "long running sums": (
        "y = CumSum(i, across) z = CumSum<exclusive=1, reverse=1>(x, down)",
        {"i": integers(-5, 9, 2, 4100), "x": floats(131, 3)},
        {"across": -1, "down": 0},
    ),
    "an embedding's gradient": (
        'y = ScatterND<reduction="add">(x, i, u)',
        {"x": floats(50, 8), "i": integers(-50, 50, 1100, 1) * integers(0, 2, 1100, 1), "u": floats(1100, 8)},
    ),
    "the last update stays": (
        "y = ScatterND(x, i, u)",
        {"x": floats(4, 5, 3) > 0, "i": integers(0, 4, 7, 11, 2), "u": floats(7, 11, 3) > 0},
    ),
    "scatter into some lines": (
        "y = ScatterElements<axis=1>(x, i, u)",
        {"x": floats(3, 6, 5), "i": integers(-6, 6, 2, 9, 4), "u": floats(2, 9, 4)},
    ),
    "scatter's reductions": (
        'a = ScatterElements<reduction="max">(x, i, u) b = ScatterElements<reduction="mul">(n, i, m)',
        {
            "x": floats(3, 2),
            "i": integers(0, 3, 400, 2),
            "u": floats(400, 2),
            "n": whole_range("int8", 3, 2),
            "m": whole_range("int8", 400, 2) | 1,
        },
    ),
}


@pytest.fixture(params=["vulkan", "opencl"])
def anywhere(request, tmp_path):
    return GpuWorkshop(tmp_path, provider=request.param)


def graph_of(workshop, body, feeds, constants=None):
    """Gives every value that the body names."""
    words = body.split()
    return workshop.graph(body, feeds, constants, " ".join(words[n - 1] for n, word in enumerate(words) if word == "="))


def results_of(workshop, graph, feeds):
    return list(workshop.load(workshop.build(graph)).run(feeds).values())


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", CASES)
def test_operators_match_the_reference(anywhere, name):
    graph, feeds = graph_of(anywhere, *CASES[name]), CASES[name][1]
    expected = ReferenceEvaluator(str(graph)).run(None, feeds)
    for result, wanted in zip(results_of(anywhere, graph, feeds), expected, strict=True):
        share = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-5}.get(wanted.dtype.name, 0)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=share and share * np.abs(wanted).max(), strict=True)


EDGES = [0, 1e-30, 1e-4, 0.5, 1, 1.5, 2, 2.5, 3, 89, 1e10, 3e38, np.inf, np.nan]
ARGUMENTS = np.float32([*EDGES, *np.linspace(0, 4, 201), *10 ** RANDOM.uniform(-6, 38, 300)])
ARGUMENTS = np.concatenate([ARGUMENTS, -ARGUMENTS])
BASES, EXPONENTS = np.meshgrid(
    np.float32([0, 0.999, 1, 2, 7, 1e4, -1, -2.5]), np.float32([0, 0.5, 2, 7, -3, -0.37, 1001])
)
FUNCTIONS = {
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Round", "Floor", "Ceil")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "IsInf": np.isinf,
}
MATHS = (
    " ".join(f"y{name} = {name}(x)" for name in FUNCTIONS) + " p = Pow(a, b) m = Mod<fmod=1>(x, z)",
    {"x": ARGUMENTS, "a": BASES, "b": EXPONENTS, "z": RANDOM.permutation(ARGUMENTS)},
)


def test_functions_are_accurate_for_any_argument(anywhere):
    feeds = MATHS[1]
    *results, powers, remainders = results_of(anywhere, graph_of(anywhere, *MATHS), feeds)
    with np.errstate(all="ignore"):
        for (name, function), result in zip(FUNCTIONS.items(), results, strict=True):
            wanted = function(ARGUMENTS.astype(float)).astype(result.dtype)
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-8 * (name in ("Sin", "Cos")), err_msg=name)
        np.testing.assert_allclose(powers, BASES**EXPONENTS, rtol=2e-6)
        assert powers[3, 4] == 7**7
        np.testing.assert_allclose(remainders, np.fmod(feeds["x"], feeds["z"]), rtol=0, atol=1e-37)


def test_the_larger_and_the_smaller_keep_nan(anywhere):
    feeds = {"a": np.array([1, np.nan, 2]), "b": np.array([np.nan, 1, 3])}
    results = results_of(anywhere, graph_of(anywhere, "y = Max(a, b) z = Min(a, b)", feeds), feeds)
    np.testing.assert_array_equal(results, [[np.nan, np.nan, 3], [np.nan, np.nan, 2]])


@pytest.mark.parametrize("architecture", ["gfx1100", "sm_90"])
def test_all_compiles_for_cards_without_a_spill(workshop, architecture):
    for case in (*CASES.values(), MATHS):
        network = workshop.lower(graph_of(workshop, *case))
        gpu = Gpu.typical(architecture)
        schedules = {launch.op: workshop.template(launch.op, gpu).default() for launch in network.launches}
        for launch, phases in compile_network(network, schedules, gpu).items():
            assert all(phase.binary.registers and not phase.binary.spilled_bytes for phase in phases), launch.op_type


def test_one_place_may_take_more_updates_than_a_shader_may_loop(workshop):
    """lavapipe ends a shader's loops after 65535 rounds."""
    feeds = {"x": integers(0, 9, 3), "i": np.ones(70_001, np.int64), "u": integers(0, 9, 70_001)}
    graph = graph_of(workshop, 'y = ScatterElements<reduction="add">(x, i, u)', feeds)
    np.testing.assert_array_equal(results_of(workshop, graph, feeds)[0], feeds["x"] + [0, feeds["u"].sum(), 0])


def test_one_stray_index_among_many_is_reported(workshop):
    feeds = {"x": floats(5), "i": integers(-5, 5, 20_000)}
    runner = workshop.load(workshop.build(graph_of(workshop, "y = GatherElements(x, i)", feeds)))
    np.testing.assert_array_equal(runner.run(feeds)["y"], feeds["x"][feeds["i"]])
    feeds["i"][19_000] = 77
    with pytest.raises(InputError, match="77"):
        runner.run(feeds)


def test_an_empty_result_needs_no_kernel(workshop):
    feeds = {"x": floats(2, 3)}
    assert results_of(workshop, graph_of(workshop, "y = Shape<start=1, end=0>(x)", feeds), feeds)[0].shape == (0,)


@pytest.mark.parametrize(
    ("body", "constants", "message"),
    [
        ("y = Add(i, c)", {"c": 2**40}, "operator Add: .* 32 bits"),
        ("y = Max(i, c)", {"c": HUGE}, "operator Max: .* 32 bits"),
        ("y, z = TopK(i, k)", {"k": [2]}, "operator TopK: TVM has only a processor's code"),
    ],
)
def test_what_a_gpu_cannot_compute_is_refused_by_name(workshop, body, constants, message):
    with pytest.raises(EngineError, match=message):
        workshop.build(workshop.graph(body, {"i": integers(0, 9, 5)}, constants))
