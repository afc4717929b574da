"""What is particular to the GPUs' templates. `tvm/test_tvm_templates.py` has what they share with the CPU's."""

from dataclasses import replace

import numpy as np
import pytest

from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.gpu.tiling import Extent, Tiling, best_tilings
from accelc.runtime.devices import GpuProperties
from accelc.runtime.errors import EngineError, InputError
from accelc.runtime.launchers import launcher_class, submissions
from gpu.small_graphs import SMALL_GRAPHS, SmallGraph
from workshops import GpuWorkshop


@pytest.mark.parametrize("provider", ["vulkan", "opencl"])
@pytest.mark.parametrize("name", SMALL_GRAPHS)
def test_every_template_stores_fp16(tmp_path, provider, name):
    network = SMALL_GRAPHS[name].check(GpuWorkshop(tmp_path, provider=provider), dtype="float16")
    assert np.float16 in [view.dtype for launch in network.launches for view in launch.tensors]


def test_sums_of_fp16_are_taken_in_fp32(workshop):
    """In fp16, 2048 + 1 is 2048."""
    feeds = {"x": np.ones((3, 4100), np.float16)}
    graph = workshop.graph("y = MatMul(x, w) z = ReduceSum(x, axes)", feeds, {"w": feeds["x"].T, "axes": [1]}, "y z")
    assert {value for y in workshop.load(workshop.build(graph)).run(feeds).values() for value in y.flat} == {4100}


def test_casts_to_and_from_fp16_cost_no_kernel_of_their_own(workshop):
    body = "p = MatMul(x, w) h = Cast<to=10>(p) q = MatMul(h, v) y = Cast<to=1>(q)"
    constants = {"w": workshop.floats(9, 8), "v": workshop.floats(8, 5).astype(np.float16)}
    workshop.tolerance = 4e-3
    assert workshop.check(body, {"x": workshop.floats(3, 9)}, constants) == ["MatrixProduct"] * 2


@pytest.mark.parametrize("seed", range(16))
def test_any_tiling_multiplies_factors_that_lie_in_any_direction(workshop, seed, pick):
    rows, depth, columns = pick(3, 36, 61, 132), pick(20, 67, 264), pick(5, 44, 72, 130)
    shapes = {"x": (rows, depth)[:: 1 - 2 * (seed % 2)], "w": (depth, columns)[:: 1 - 2 * (seed // 2 % 2)]}
    extent, tiling = Extent(1, rows, columns, depth), None
    while not (tiling and tiling.fits(extent, workshop.gpu)):
        tile = pick(1, 2, 4, 7, 8), pick(4, 8, 16), pick(1, 2, 8, 16), pick(1, 4, 16)
        tiling = Tiling(*tile, pick(4, 8, 16, 32), pick(1, 1, 2, 8), pick(1, 2), pick(1, 1, 2, 3))
    body = f"p = Gemm<transA={seed % 2}, transB={seed // 2 % 2}>(x, w) y = Add(p, b)"
    SmallGraph(body, shapes, {"b": (columns,)}, tiling.schedule).check(workshop)


def test_a_factor_that_starts_between_vectors_is_read_in_single_numbers(workshop):
    body = "a = Slice(x, starts, ends) b = Slice(w, starts, ends) y = Gemm<transB=1>(a, b)"
    SmallGraph(body, {"x": (90, 24), "w": (90, 24)}, {"starts": [70, 3], "ends": [82, 19]}).check(workshop)


def test_infinities_past_the_end_of_a_sum_do_not_spoil_it(workshop):
    feeds = {"x": np.ones((4, 16), np.float32), "w": np.ones((16, 4), np.float32)}
    feeds["x"][:, 10:] = feeds["w"][10:] = np.inf
    body = "a = Slice(x, start, end, last) b = Slice(w, start, end) y = MatMul(a, b)"
    assert workshop.check(body, feeds, {"start": [0], "end": [10], "last": [1]}) == ["MatrixProduct"]


def test_constants_keep_all_their_digits(workshop):
    feeds, factor = {"x": np.ones(3, np.float32)}, np.float32(12582912)
    runner = workshop.load(workshop.build(workshop.graph("y = Mul(x, factor)", feeds, {"factor": factor})))
    assert runner.run(feeds)["y"].tolist() == [factor] * 3


@pytest.fixture
def recorded(monkeypatch):
    """The submissions of the last recording."""
    seen, kind = [], launcher_class("vulkan")
    record = kind.record

    def spy(launcher, given):
        seen[:] = given
        return record(launcher, given)

    monkeypatch.setattr(kind, "record", spy)
    return seen


def test_long_work_is_cut_for_the_device_at_hand_even_within_a_kernel(workshop, monkeypatch, recorded):
    monkeypatch.setattr(submissions, "EFFORT_FOR_EACH_UNIT", 1e6)
    feeds = {"x": workshop.floats(500, 100)}
    graph = workshop.graph("p = MatMul(x, w) y = Softmax(p)", feeds, {"w": workshop.floats(100, 300) / 10})
    workshop.wander(graph, feeds, replace(workshop.gpu, units=1000), 0)
    assert len(recorded) >= 500 * 100 * 300 / (1e6 * workshop.gpu.units) > 3
    assert len({id(each.function) for dispatches in recorded for each in dispatches if each.groups.start}) == 2


def test_more_groups_than_a_dispatch_takes_are_cut_too(workshop, monkeypatch, recorded):
    monkeypatch.setattr(submissions, "MOST_GROUPS", 3)
    workshop.check("y = Neg(x)", {"x": workshop.floats(1001)})
    assert [[len(each.groups) for each in dispatches] for dispatches in recorded] == [[3, 3, 2]]


def test_source_text_that_is_tuned_on_a_larger_card_fits_a_smaller_one(workshop):
    feeds = {"x": workshop.floats(128, 768)}
    graph = workshop.graph("y = MatMul(x, w)", feeds, {"w": workshop.floats(768, 768)})
    workshop.wander(graph, feeds, Gpu.of(GpuProperties("wgsl", 32, 48 * 1024, 1024)), 0)


@pytest.mark.parametrize(
    ("body", "fitting", "beyond"),
    [
        ("p = Mul(x, large) y = Mod(p, small)", np.int64([1, -2147]), np.int64([1, -30_000])),
        ("y = Add(x, x)", np.int64([5, 2**29]), np.int64([5, 2**30])),
        ("y = Sub(large, x)", np.int64([5, 2**30]), np.int64([5, 7 - 2**31])),
        ("y = ReduceSum(x)", np.int64([2**30, 7]), np.int64([2**30, 2**30])),
        ("y = ReduceProd(x)", np.int64([2**15, -7]), np.int64([2**16, 2**16])),
        ("y = CumSum(x, zero)", np.int64([2**30, 5, -7]), np.int64([2**30, 2**30, -(2**30)])),
        ("y = MatMul(x, x)", np.int64([[2**15, 1], [2, 3]]), np.int64([[2**16, 1], [2, 3]])),
        ('y = ScatterElements<reduction="add">(x, first, x)', np.int64([2**29]), np.int64([2**30])),
        ("y = Pow(x, three)", np.int64([-1290, 2]), np.int64([1291, 2])),
        ("y = Cast<to=7>(x)", np.float32([1.5, -2e9]), np.float32([1.5, 3e9])),
    ],
)
def test_integers_that_outgrow_32_bits_are_an_error_and_do_not_wrap_round(workshop, body, fitting, beyond):
    constants = {"large": 1_000_003, "small": 97, "zero": 0, "first": [0], "three": 3}
    graph = workshop.graph(body, {"x": fitting}, constants)
    workshop.tolerance = 0
    workshop.compare(graph, files := workshop.build(graph), {"x": fitting})
    with pytest.raises(InputError, match=rf"{body.split()[2][:3]}\w* gave an integer beyond 32 bits"):
        workshop.load(files).run({"x": beyond})


def test_architectures_share_their_weights(workshop):
    graph = workshop.graph("y = MatMul(x, w)", {"x": workshop.floats(4, 64)}, {"w": workshop.floats(64, 64)})
    alone = workshop.build(graph)["weights"].stat().st_size
    compiler = replace(workshop.compiler, gpus=(workshop.gpu, Gpu.typical("opencl"), Gpu.typical("gfx1100")))
    files = compiler.build(graph, workshop.candidate, [], workshop.folder).files
    assert files["weights"].stat().st_size == alone == 64 * 64 * 4
    workshop.compare(graph, files, {"x": workshop.floats(4, 64)})


def test_constant_integers_that_a_gpu_cannot_hold_are_refused(workshop):
    graph = workshop.graph("y = Gather(table, i)", {"i": np.arange(2)}, {"table": np.array([1, 2**40])})
    with pytest.raises(EngineError, match="integers beyond 32 bits"):
        workshop.build(graph)


@pytest.mark.parametrize("card", [Gpu("wgsl", 4, 16 * 1024, 128), Gpu.typical("sm_90"), Gpu.typical("gfx90a")])
def test_default_tilings_fit_the_device_whatever_the_shape(card):
    sizes = np.random.default_rng(0).choice([1, 2, 3, 7, 50, 197, 1000, 4096, 100_352], (40, 4)).tolist()
    for batch, *rest in sizes:
        extent = Extent(min(batch, 12), *rest)
        assert best_tilings(extent, card)[0].fits(extent, card), extent


def test_a_small_layer_shares_its_sums_out_on_a_large_card_and_a_large_one_has_large_tiles():
    card = Gpu.typical("gfx1100")
    small, large = (best_tilings(Extent(1, *sizes), card)[0] for sizes in ((49, 512, 4608), (4096, 4096, 4096)))
    assert np.prod(small.grid(Extent(1, 49, 512, 4608))) * small.threads >= card.units * 128
    assert (large.rows * large.columns, large.slices, large.splits) == (64, 1, 1)
