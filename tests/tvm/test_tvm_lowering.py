"""Graphs become few kernels, give the right results, or are refused by name."""

import subprocess
import sys
from itertools import pairwise

import numpy as np
import onnx
import pytest

from accelc.engines.tvm.frontend.arena import plan_arena
from accelc.engines.tvm.frontend.views import Block, View
from accelc.runtime.errors import EngineError


def test_a_residual_block_is_one_kernel_a_convolution_with_no_copies_between(workshop):
    body = """
        a = Conv<pads=[1, 1, 1, 1]>(x, stem) r = Relu(a)
        b = Conv<pads=[1, 1, 1, 1]>(r, w) n = BatchNormalization(b, gain, shift, shift, variance)
        s = Add(n, r) c = Clip(s, low, high)
        g = GlobalAveragePool(c) f = Flatten(g) y = Gemm(f, dense)"""
    constants = {
        "stem": workshop.floats(20, 3, 3, 3),
        "w": workshop.floats(20, 20, 3, 3) / 20,
        "gain": workshop.floats(20),
        "shift": workshop.floats(20),
        "variance": 1 + workshop.floats(20) ** 2,
        "dense": workshop.floats(20, 7),
        "low": np.float32(0),
        "high": np.float32(6),
    }
    kernels = workshop.check(body, {"x": workshop.floats(2, 3, 9, 9)}, constants)
    assert kernels == ["Convolution", "Convolution", "Reduce", "MatrixProduct"]


def test_values_that_are_needed_elsewhere_are_stored_on_the_way(workshop):
    body = "p = MatMul(x, w) r = Relu(p) s = Sigmoid(r) m = Less(s, p) y = Mul(r, s) z = MatMul(r, w)"
    kernels = workshop.check(body, {"x": workshop.floats(5, 9)}, {"w": workshop.floats(9, 9)}, outputs="y z p m")
    assert kernels == ["MatrixProduct", "MatrixProduct"]


def test_an_optimiser_updates_its_state_in_the_kernel_that_makes_the_gradient(workshop):
    body = """
        g = Gemm<transA=1>(error, x) gg = Mul(g, g) kept = Mul(squares, memory) next_squares = Add(kept, gg)
        root = Sqrt(next_squares) next_momentum = Add(momentum, g) ratio = Div(next_momentum, root)
        scalar = Squeeze(rate) change = Mul(ratio, scalar) next_w = Sub(w, change)"""
    feeds = {"error": workshop.floats(9, 70), "x": workshop.floats(9, 61), "rate": np.float32([0.1])}
    feeds |= {name: 1 + workshop.floats(70, 61) ** 2 for name in ("w", "momentum", "squares")}
    kernels = workshop.check(body, feeds, {"memory": np.float32(0.9)}, outputs="next_w next_momentum next_squares")
    assert kernels == ["MatrixProduct"]


def test_results_go_straight_into_their_concatenation(workshop):
    body = """
        a = Conv(x, first) r = Relu(a) b = Conv<pads=[1, 1, 1, 1]>(r, second)
        c = Concat<axis=1>(b, r) p = MaxPool<kernel_shape=[2, 2]>(c) y = GlobalAveragePool(p)"""
    constants = {"first": workshop.floats(18, 3, 1, 1), "second": workshop.floats(7, 18, 3, 3)}
    kernels = workshop.check(body, {"x": workshop.floats(2, 3, 10, 9)}, constants)
    assert kernels == ["Convolution", "Convolution", "Channelwise", "Reduce"]


def test_attention_with_a_fully_masked_row_gives_zeros_for_it(workshop):
    body = """
        parts = Reshape(x, heads) t = Transpose<perm=[2, 0, 3, 1, 4]>(parts)
        q = Gather(t, first) k = Gather(t, second) v = Gather(t, last) kt = Transpose<perm=[0, 1, 3, 2]>(k)
        qs = Mul(q, scale) ks = Mul(kt, scale) scores = MatMul(qs, ks)
        bias = Where(mask, zero, never) masked = Add(scores, bias) p = Softmax(masked)
        empty = IsNaN(p) weights = Where(empty, zero, p) mixed = MatMul(weights, v)
        back = Transpose<perm=[0, 2, 1, 3]>(mixed) y = Reshape(back, merged)"""
    constants = {"heads": [2, 11, 3, 4, 8], "merged": [2, 11, 32], "first": 0, "second": 1, "last": -1}
    constants |= {"scale": np.float32(0.6), "zero": np.float32(0), "never": np.float32(-np.inf)}
    feeds = {"x": workshop.floats(2, 11, 96), "mask": np.tri(11, k=-1, dtype=bool)}
    with np.errstate(invalid="ignore"):
        kernels = workshop.check(body, feeds, constants)
    assert kernels.count("MatrixProduct") == 2
    assert "Imported" not in kernels


def test_moving_elements_gives_what_numpy_gives(workshop):
    body = """
        t = Transpose<perm=[0, 2, 3, 1]>(x) a, b = Split<axis=3, num_outputs=2>(t)
        c = Concat<axis=-1>(b, a, b) s = Slice(c, starts, ends, axes, steps) y = Flatten(s)
        z = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", scales)
        e = Expand(flags, wide) same = Identity(x) fixed = Identity(starts) twin = Identity(y)
        tiled = Tile(t, repeats) four = Concat<axis=1>(x, x, x, x)
        deep = DepthToSpace<blocksize=2>(four) shuffled = DepthToSpace<blocksize=2, mode="CRD">(four)"""
    constants = {"starts": [1, -5], "ends": [99, -1], "axes": [1, -1], "steps": [2, 1], "wide": [3, 4]}
    constants |= {"scales": np.float32([1, 1, 2, 3]), "repeats": [1, 2, 1, 3]}
    feeds = {"x": workshop.floats(2, 7, 6, 5), "flags": np.array([True, False, False, True])}
    assert set(workshop.check(body, feeds, constants, outputs="y z e same fixed twin tiled deep shuffled")) == {"Map"}


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_convolution_of_a_sequence_pads_as_asked(workshop, padding):
    body = f'y = Conv<auto_pad="{padding}">(x, w)'
    assert "Convolution" in workshop.check(body, {"x": workshop.floats(2, 5, 21)}, {"w": workshop.floats(6, 5, 4)})


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("y = LogSoftmax<axis=1>(x)", {}),
        ("y = ArgMax<axis=2>(x)", {}),
        ("y = Sin(x)", {}),
        ("y = ReduceL2(x, axes)", {"axes": [-1]}),
        ("y = CumSum(x, axis)", {"axis": 2}),
        ("b = Greater(x, zero) y = Cast<to=7>(b)", {"zero": np.float32(0)}),
    ],
)
def test_operators_without_a_template_go_through_relax(workshop, body, constants):
    assert "Imported" in workshop.check(body, {"x": workshop.floats(2, 4, 30, 31)}, constants)


@pytest.mark.parametrize(
    ("body", "operator"),
    [
        ("y = RandomNormalLike(x)", "RandomNormalLike"),
        ("y = custom.Relu(x)", "custom.Relu"),
        ("i = Cast<to=7>(x) y = Div(i, i)", "Div: an integer divisor"),
        ("y = NonZero(x)", "NonZero"),
        ("y = Cast<to=10>(x)", "Cast"),
        ("i = Constant<value_ints=[0, 7]>() y = Gather(x, i)", "Gather"),
    ],
)
def test_an_operator_that_cannot_be_compiled_is_named(workshop, body, operator):
    with pytest.raises(EngineError, match=operator):
        workshop.build(workshop.graph(body, {"x": workshop.floats(2, 3, 3)}))


def notices(workshop, body, feeds, constants=None):
    graph = workshop.graph(body, feeds, constants)
    return workshop.space.compiler.build(graph, workshop.space.default, [], workshop.folder).notices


def test_each_kind_of_costly_fallback_is_reported_once_with_its_reason(workshop):
    body = 'a = Conv<auto_pad="SAME_UPPER">(x, w) b = Conv<auto_pad="SAME_UPPER">(a, w) c = Relu(b) y = LogSoftmax(c)'
    feeds, constants = {"x": workshop.floats(1, 4, 32, 32, 32)}, {"w": workshop.floats(4, 4, 1, 1, 1)}
    convolution, softmax = notices(workshop, body, feeds, constants)
    assert "runs Conv on a generic kernel" in convolution
    assert convolution.endswith("its templates take only windows over one or two axes.")
    assert "runs LogSoftmax on a generic kernel" in softmax
    assert softmax.endswith("it has no template for this operator.")


def test_a_costly_fallback_is_reported_though_it_cannot_be_tuned(workshop):
    (notice,) = notices(workshop, "y = Add(x, x)", {"x": np.zeros((600, 600), np.int32)})
    assert "runs Add on a generic kernel" in notice
    assert "float32" in notice


def test_a_fallback_that_costs_little_in_itself_or_beside_the_rest_is_not_reported(workshop):
    assert notices(workshop, "y = Sin(x)", {"x": workshop.floats(9)}) == ()
    feeds = {"x": workshop.floats(400, 400), "large": workshop.floats(1200, 1200)}
    assert len(notices(workshop, "y = Sin(x)", feeds)) == 1
    assert notices(workshop, "s = Sin(x) y = MatMul(large, large)", feeds) == ()


def test_a_graph_is_lowered_without_anything_of_the_cpu(workshop):
    body = "c = Conv(x, w) s = Sin(c) y = Softmax(s)"
    graph = workshop.graph(body, {"x": workshop.floats(1, 3, 8, 8)}, {"w": workshop.floats(4, 3, 3, 3)})
    script = """
import sys
from accelc.runtime.kernels.format_1 import import_without_torch
import_without_torch("tvm")
sys.modules["accelc.engines.tvm.cpu"] = None
import accelc.engines.tvm.search
from accelc.engines.tvm.frontend import DeviceTraits
from accelc.engines.tvm.frontend.pipeline import lower
print(*(type(launch.op).__name__ for launch in lower(sys.argv[1], DeviceTraits()).launches))"""
    operators = subprocess.check_output([sys.executable, "-c", script, graph], text=True).split()
    assert operators == ["Convolution", "Map", "Imported", "Softmax"]


def test_a_dynamic_axis_is_refused_with_the_remedy(workshop):
    path = workshop.graph("y = Relu(x)", {"x": workshop.floats(2, 3)})
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, path)
    with pytest.raises(EngineError, match=r"(?s)input 'x'.*batch.*--shape"):
        workshop.build(path)


def test_views_reshape_exactly_when_numpy_can_without_a_copy():
    random = np.random.default_rng(0)
    shapes = [(24,), (2, 12), (6, 4), (4, 6), (2, 3, 4), (1, 3, 2, 1, 4), (2, 2, 6), (3, 8)]
    for _ in range(300):
        before, after = (shapes[number] for number in random.integers(len(shapes), size=2))
        array, axes = np.arange(24).reshape(before), random.permutation(len(before))
        view, expected = View.of(array).permuted(axes), array.transpose(axes).reshape(after)
        assert view.can_reshape(after) == np.shares_memory(array, expected)
        if view.can_reshape(after):
            np.testing.assert_array_equal(view.reshaped(after).array(), expected)


def test_blocks_share_memory_only_when_they_are_never_alive_together():
    random = np.random.default_rng(0)
    blocks = [Block(int(size)) for size in random.integers(1, 5000, 80)]
    moments = [[block, blocks[max(0, now - random.integers(1, 6))]] for now, block in enumerate(blocks)]
    offsets, size = plan_arena(moments, 64)
    for now in range(len(moments)):
        alive = {b for past in moments[: now + 1] for b in past} & {b for later in moments[now:] for b in later}
        ordered = sorted(alive, key=offsets.get)
        assert all(offsets[low] + low.size <= offsets[high] for low, high in pairwise(ordered))
    assert max(offsets.values()) < size < sum(block.size for block in blocks) / 4


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_a_group_norm_leaves_the_channels_last(workshop, groups):
    constants = {"w": workshop.floats(6, 4, 1, 1), "gain": workshop.floats(groups), "shift": workshop.floats(groups)}
    constants |= {"grouped": np.array([0, groups, -1]), "apart": np.array([2, 6, 5, 7]), "b": 30 + workshop.floats(6)}
    body = "c = Conv(x, w, b) g = Reshape(c, grouped) n = InstanceNormalization(g, gain, shift) y = Reshape(n, apart)"
    graph = workshop.graph(body, feeds := {"x": workshop.floats(2, 4, 5, 7)}, constants)
    workshop.compare(graph, workshop.build(graph), feeds)
    steps = {node.op_type for launch in workshop.lower(graph).launches for node in launch.nodes}
    assert "InstanceNormalization" not in steps
