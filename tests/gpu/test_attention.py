"""Fused attention: which graphs become it, and that it gives what its parts would."""

from itertools import islice

import numpy as np
import pytest

from accelc.engines.tvm.frontend import DeviceTraits
from accelc.engines.tvm.frontend.pipeline import lower
from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.gpu.blocking import Blocking, Heads, best_blockings, plain_blocking
from accelc.engines.tvm.gpu.codegen import compile_kernels
from gpu.small_graphs import SmallGraph
from workshops import GpuWorkshop

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # the reference, on masked rows

SCORES = "t = Transpose(k) p = MatMul(q, t)"
GUARDED = "e = Softmax(s) n = IsNaN(e) w = Where(n, zero, e)"


def operators(network):
    return [type(launch.op).__name__ for launch in network.launches]


@pytest.mark.parametrize("seed", range(12))
def test_any_blocking_attends_with_heads_of_any_size_and_layout(tmp_path, seed, pick):
    workshop = GpuWorkshop(tmp_path, np.random.default_rng(seed), provider=("vulkan", "vulkan", "opencl")[seed % 3])
    depth, columns = [(64, 64), (5, 3), (38, 80), (256, 256), (1, 22), (20, 1)][seed // 2]
    queries, keys = pick(1, 7, 33, 64), (197, 1, 64, 300, 50)[seed % 5]
    sizes = {
        "q": (2, 3, queries, depth),
        "k": (pick(1, 2), pick(1, 3), depth, keys),
        "v": (2, pick(1, 3), keys, columns),
    }
    orders = {name: pick((0, 2, 1, 3), (0, 1, 3, 2), (0, 3, 1, 2), (0, 1, 2, 3)) for name in sizes}
    inputs = {name: tuple(sizes[name][axis] for axis in order) for name, order in orders.items()}
    body = " ".join(f"{name}t = Transpose<perm={np.argsort(order).tolist()}>({name})" for name, order in orders.items())
    body += """
        p = MatMul(qt, kt) r = Mul(p, scale) s = Add(r, bias) w = Softmax(s) o = MatMul(w, vt) y = Add(o, shift)"""
    inputs |= {"bias": pick((3, queries, keys), (2, 1, 1, keys)), "shift": (columns,)}
    heads, blocking = Heads(6, queries, keys, depth, columns), None
    while not (blocking and blocking.fits(heads, workshop.gpu)):
        threads = pick(2, 8, 16), pick(4, 8, 32)
        blocking = Blocking(pick(1, 2, 4, 8), pick(4, 8), *threads, pick(4, 20, 64), pick(8, 32), pick(1, 2, 3))
    dtype = "float16" if seed % 4 == 1 else "float32"
    graph = SmallGraph(body, inputs, {"scale": np.array(depth**-0.5, dtype)}, blocking.schedule)
    assert operators(graph.check(workshop, dtype=dtype)) == ["Attention"]


@pytest.mark.parametrize(
    ("provider", "dtype", "masking", "softmax", "splits"),
    [
        ("vulkan", "float32", "s = Add(p, mask)", GUARDED, 1),
        ("vulkan", "float32", "s = Add(p, mask)", "w = Softmax(s)", 2),
        ("vulkan", "float16", "s = Add(p, mask)", GUARDED, 2),
        ("opencl", "float16", "s = Add(p, mask)", "w = Softmax(s)", 1),
        ("opencl", "float32", "s = Where(keep, p, never)", GUARDED, 2),
    ],
)
def test_masked_rows_give_what_the_unfused_graph_gives(tmp_path, provider, dtype, masking, softmax, splits):
    mask, lowest = np.zeros((8, 70), dtype), np.finfo(dtype).min
    mask[0], mask[1, :66], mask[2, 3:], mask[3], mask[4, :40] = -np.inf, -np.inf, -np.inf, lowest, lowest
    mask[5, 50], mask[6, 20] = np.nan, np.inf
    inputs = {"q": (8, 4), "k": (70, 4), "v": (70, 6)} | ({"mask": mask} if "Add" in masking else {"keep": mask == 0})
    constants = {"zero": np.array(0, dtype), "never": np.array(-np.inf, dtype)}
    body, blocking = f"{SCORES} {masking} {softmax} y = MatMul(w, v)", Blocking(1, 4, 8, 4, 4, 8, splits)
    network = SmallGraph(body, inputs, constants, blocking.schedule).check(
        GpuWorkshop(tmp_path, provider=provider), dtype=dtype
    )
    assert operators(network) == ["Attention"]


def test_a_mask_may_be_added_in_another_shape(workshop):
    body = """
        p = MatMul(q, k) r = Reshape(p, windows) m = Add(r, mask) s = Reshape(m, heads)
        w = Softmax(s) y = MatMul(w, v)"""
    inputs = {"q": (6, 2, 5, 8), "k": (6, 2, 8, 7), "v": (6, 2, 7, 8), "mask": (3, 1, 5, 7)}
    network = SmallGraph(body, inputs, {"windows": [2, 3, 2, 5, 7], "heads": [6, 2, 5, 7]}).check(workshop)
    assert [[node.op_type for node in launch.nodes] for launch in network.launches] == [
        ["MatMul", "Add", "Softmax", "MatMul"]
    ]


@pytest.mark.parametrize(
    ("body", "outputs", "count"),
    [
        ("w = Softmax(p) u = Neg(x) y = MatMul(w, u)", "y", 1),
        ("w = Softmax(p) o = MatMul(w, x) a = Softmax(o) y = MatMul(a, x)", "y", 1),
        ("w = Softmax(p) y = MatMul(w, x)", "y w", 0),
        ("s = Neg(p) w = Softmax(s) y = MatMul(w, x)", "y p", 0),
        ("w = Softmax(p) o = MatMul(w, x) y = Add(o, w)", "y", 0),
        ("w = Softmax(p) y = MatMul(w, w)", "y", 0),
        ("w = Softmax(p) y = MatMul(x, w)", "y", 0),
        ("w = Softmax<axis=1>(p) y = MatMul(w, x)", "y", 0),
        ("w = Softmax(p) t = Transpose<perm=[0, 2, 1]>(w) y = MatMul(t, x)", "y", 0),
        ("e = Softmax(p) w = Mul(e, x) y = MatMul(w, x)", "y", 0),
        ("e = Softmax(p) n = IsNaN(e) w = Where(n, one, e) y = MatMul(w, x)", "y", 0),
        ("w = Softmax(p) y = MatMul(w, weights)", "y", 0),
    ],
)
def test_only_attention_whose_middle_nothing_else_needs_is_fused(workshop, body, outputs, count):
    feeds, constants = {"x": workshop.floats(2, 4, 4)}, {"one": np.float32(1), "weights": workshop.floats(4, 4)}
    graph = workshop.graph(f"p = MatMul(x, x) {body}", feeds, constants, outputs)
    assert operators(workshop.lower(graph)).count("Attention") == count
    assert "Attention" not in operators(lower(graph, DeviceTraits()))
    if count:
        workshop.compare(graph, workshop.build(graph), feeds)


@pytest.mark.parametrize("card", [Gpu("wgsl", 4, 16 * 1024, 128), Gpu.typical("sm_90"), Gpu.typical("gfx90a")])
def test_default_and_plain_blockings_fit_the_device_whatever_the_shape(card):
    random = np.random.default_rng(0)
    for _ in range(12):
        heads = Heads(12, *random.choice([1, 7, 197, 4096], 2).tolist(), *random.choice([1, 64, 90, 256], 2).tolist())
        assert best_blockings(heads, card)[0].fits(heads, card), heads
        assert plain_blocking(heads).fits(heads, card), heads


@pytest.mark.parametrize("heads", [Heads(12, 197, 197, 64, 64), Heads(12, 1, 4096, 128, 128)])
def test_a_batch_of_one_keeps_a_large_card_busy(heads):
    card = Gpu.typical("gfx1100")
    assert np.prod(best_blockings(heads, card)[0].grid(heads)) >= 0.75 * card.units


@pytest.mark.parametrize("architecture", ["gfx1100", "sm_90"])
def test_the_attention_of_a_vision_transformer_spills_no_register(workshop, architecture):
    feeds = {name: np.zeros((32, 197, 12, 64), np.float16) for name in "qkv"} | {"m": np.zeros((197, 197), np.float16)}
    body = """
        a = Transpose<perm=[0, 2, 1, 3]>(q) b = Transpose<perm=[0, 2, 3, 1]>(k) c = Transpose<perm=[0, 2, 1, 3]>(v)
        p = MatMul(a, b) s = Add(p, m) w = Softmax(s) y = MatMul(w, c)"""
    (launch,), card = workshop.lower(workshop.graph(body, feeds)).launches, Gpu.typical(architecture)
    (compiled,) = compile_kernels([(launch, workshop.template(launch.op, card).default())], card)
    assert [phase.binary.spilled_bytes for phase in compiled.result()] == [0]


def test_the_search_can_check_attention_with_a_boolean_mask(workshop):
    feeds = {name: workshop.floats(40, 8) for name in "qkv"} | {"keep": np.ones((40, 40), bool)}
    body = f"{SCORES} s = Where(keep, p, never) w = Softmax(s) y = MatMul(w, v)"
    graph = workshop.graph(body, feeds, {"never": np.float32(-np.inf)})
    records = islice(workshop.compiler.search(graph, workshop.candidate, [], 300), 3)
    assert [(record.kernel[:9], record.problem) for record in records] == [("Attention", "")] * 3
