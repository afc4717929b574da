"""Each target's graph computes what the source does, from operators that its provider has."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from accelc.conformance.cases import ATTENTION, Case, ints, on_cpu
from accelc.engines.registry import engines, rewrite
from accelc.graph.spellings import RULES, spell_out
from accelc.graph.store import save_graph
from accelc.graph.tidy import tidy
from accelc.runtime.errors import AccelcWarning, EngineError, InputError, UnavailableError
from accelc.runtime.runner import Plan
from accelc.runtime.runners.ort import OrtRunner
from accelc.targets.registry import parse_target
from target_options import missing

AWKWARD = np.array([-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 0.49999997, -7.2, 3.7, 1e7, np.nan], np.float32)
SIGNED = np.array([-7, -6, -1, 0, 1, 6, 7, 5, -5, 3, -3, 2], np.int64)


def case(body, inputs="float[12] x", **weights):
    return Case.parse(f"({inputs}) => (y) {{ {body} }}", **weights)


SPELLED = {
    "AffineGrid": case("y = AffineGrid(x, size)", "float[2, 2, 3] x", size=ints(2, 1, 3, 4)),
    "ConstantOfShape": case("s = Shape(x) c = ConstantOfShape<value = float[1] {3}>(s) y = Add(x, c)", "float[n] x"),
    "Dropout": case("d = Dropout(x) y = Abs(d)"),
    "GatherND": case("y = GatherND(x, at)", "bool[2, 3, 2] x", at=ints(1, -1, 0, 1, -2, 0).reshape(3, 2)),
    "Gelu": case("y = Gelu(x)"),
    "IsInf": case("big = Mul(x, huge) y = IsInf<detect_positive = 0>(big)", huge=np.array(3e38, np.float32)),
    "IsNaN": case("y = IsNaN(x)"),
    "LogSoftmax": case("y = LogSoftmax<axis = 0>(x)", "float[3, 4] x"),
    "Mean": case("a = Abs(x) y = Mean(x, a, x)"),
    "Mod": case("y = Mod(x, by)", "int64[12] x", by=ints(3, -3, 1, -4).reshape(4, 1)),
    "Neg": case("y = Neg(x)", "int64[12] x"),
    "OneHot": case("y = OneHot<axis = 0>(x, depth, pair)", "int64[12] x", depth=ints(7), pair=(2,)),
    "Or": case("y = Or(x, z)", "bool[12] x, bool[12] z"),
    "Round": case("y = Round(x)"),
    "Sign": case("y = Sign(x)"),
    "Slice": case(
        "y = Slice(x, a, b, axes, by)", "int64[12] x", a=ints(-2), b=ints(-(2**63)), axes=ints(0), by=ints(-3)
    ),
    "SpaceToDepth": case("y = SpaceToDepth<blocksize = 2>(x)", "float[n, 3, 4, 6] x"),
    "Sum": case("a = Abs(x) y = Sum(x, a, x)"),
    "Xor": case("y = Xor(x, z)", "bool[12] x, bool[12] z"),
}
LACKING = SPELLED | {
    "attention": ATTENTION,
    "GridSample": case("g = Gelu(x) y = GridSample(g, grid)", "float[1, 2, 4, 4] x", grid=(1, 2, 2, 2)),
    "half": case("g = Gelu(x) n = IsNaN(g) s = Sign(g) y = Where(n, x, s)", "float16[12] x"),
    "Softsign": case("y = Softsign(x)"),
    "booleans": case("c = Concat<axis = 0>(x, z) t = Transpose(c) y = Equal(t, t)", "bool[1, 6] x, bool[1, 6] z"),
    "integers": case("t = Transpose(x) y = Tile(t, twice)", "int64[3, 4] x", twice=ints(2, 1)),
}


def feeds_of(chosen):
    feeds = chosen.feeds()
    awkward = {(array.dtype, array.shape): array for array in (AWKWARD, SIGNED)}
    return {name: awkward.get((array.dtype, array.shape), array) for name, array in feeds.items()}


def expected_cpu_nodes(target, graph):
    return engines()[target.routes[0].engine].expected_cpu_nodes(target.routes[0], graph)


def graph_for(name, chosen):
    target = parse_target(name)[0]
    return target, rewrite(save_graph(chosen.model(), Path()), target.routes[0].rewrites, Path())


@pytest.mark.parametrize("operator", RULES)
def test_a_spelling_computes_what_its_operator_does(operator):
    model = SPELLED[operator].model()
    assert spell_out(next(node for node in model.graph if node.op_type == operator))
    tidy(model)
    assert all(node.op_type != operator for node in model.graph)
    feeds = feeds_of(SPELLED[operator])
    SPELLED[operator].assert_right(on_cpu(ir.to_proto(model), feeds), feeds)


@pytest.mark.parametrize("name", ["dml", "rocm", "cuda", "webgpu"])
def test_a_targets_graph_is_standard_and_right_with_nothing_expected_on_the_cpu(name):
    for label, chosen in LACKING.items():
        target, graph = graph_for(name, chosen)
        proto = ir.to_proto(graph.load())
        onnx.checker.check_model(proto, full_check=True)
        chosen.assert_right(on_cpu(proto, feeds_of(chosen)), feeds_of(chosen))
        has_no_kernel = (name, label) == ("rocm", "GridSample")  # at any opset
        assert expected_cpu_nodes(target, graph) == ({label: 1} if has_no_kernel else {}), label


@pytest.mark.parametrize(
    ("name", "chosen", "expected"),
    [
        ("dml", case("r = RandomUniformLike(x) y = Add(x, r)"), {"RandomUniformLike": 1}),
        ("dml", case("y = MatMul(x, x)", "double[2, 2] x"), {"MatMul": 1}),
        ("dml", case('y = ScatterElements<reduction = "add">(x, at, x)', at=SIGNED), {"ScatterElements": 1}),
        ("webgpu", case("y = NonZero(x)"), {"NonZero": 1}),
        ("cuda", case("s = Shape(x) t = Concat<axis = 0>(s, s) y = Expand(x, t)", "float[n] x"), {"Concat": 1}),
        ("opencl", case("y = Round(x)"), {}),
    ],
)
def test_what_no_rewrite_can_keep_on_the_device_is_listed(name, chosen, expected):
    assert expected_cpu_nodes(*graph_for(name, chosen)) == expected


def test_an_opset_that_cannot_be_lowered_is_explained_if_operators_fall_to_the_cpu_for_it():
    body = "z = ReduceMean(x, axes) y = ScatterND(x, at, z)"
    chosen = case(body, "float[2, 3] x, int64[1] axes", at=ints(0).reshape(1, 1))
    with pytest.warns(AccelcWarning, match="ScatterND will run on the CPU.* ReduceMean needs constant axes"):
        assert expected_cpu_nodes(*graph_for("dml", chosen)) == {"ScatterND": 1}


def test_an_opset_that_cannot_be_lowered_is_not_mentioned_if_that_costs_nothing():
    chosen = case("z = ReduceMean(x, axes) y = RandomUniformLike(z)", "float[2, 3] x, int64[1] axes")
    with warnings.catch_warnings(action="error", category=AccelcWarning):
        target, graph = graph_for("dml", chosen)
    assert graph.load().opset_imports[""] == 18
    assert expected_cpu_nodes(target, graph) == {"RandomUniformLike": 1}  # as at any opset


def test_a_graph_that_the_provider_covers_is_not_rewritten():
    _, graph = graph_for("cuda", case("g = Gelu(x) y = Round(g)"))
    assert graph.operators == {"Gelu": 1, "Round": 1}


@pytest.fixture(scope="module")
def on_webgpu():
    try:
        OrtRunner.devices("webgpu")
    except UnavailableError as error:
        missing(error.message)
    return lambda graph, **settings: OrtRunner(Path(), Plan("ort", "webgpu", graph.name, settings=settings))


@pytest.mark.parametrize("label", LACKING)
def test_webgpu_really_takes_the_whole_of_its_graph(on_webgpu, label):
    chosen = LACKING[label]
    runner = on_webgpu(graph_for("webgpu", chosen)[1])
    assert runner.cpu_nodes() == {}
    # Shaders need not carry NaN through arithmetic, but must be able to find it.
    feeds = {name: array if label == "IsNaN" else np.nan_to_num(array) for name, array in feeds_of(chosen).items()}
    chosen.assert_right(runner.run(feeds), feeds)


def test_operators_left_on_the_cpu_are_counted_by_type(on_webgpu):
    assert on_webgpu(save_graph(ATTENTION.model(), Path())).cpu_nodes().items() >= {"GatherND": 1, "IsNaN": 1}.items()


def test_a_graph_of_which_the_device_takes_nothing_is_not_run_under_its_name(on_webgpu):
    with pytest.raises(EngineError, match="WebGPU takes none of the graph's operators: MatMul"):
        on_webgpu(graph_for("webgpu", case("y = MatMul(x, x)", "double[2, 2] x"))[1])


def test_integers_that_webgpu_would_cut_short_are_refused(on_webgpu):
    runner = on_webgpu(graph_for("webgpu", case("y = Add(x, x)", "int64[1] x"))[1])
    with pytest.raises(InputError, match="beyond 32 bits"):
        runner.run({"x": ints(2**33)})


def test_graph_capture_refuses_shapes_that_vary(on_webgpu):
    with pytest.raises(EngineError, match="the shape of 'x' varies"):
        on_webgpu(graph_for("webgpu", case("y = Abs(x)", "float[n] x"))[1], graph_capture=True)
