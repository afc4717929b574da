"""What spares the layers that do little arithmetic their trips to memory."""

from collections import Counter
from dataclasses import replace

import pytest

from accelc.engines.tvm.ops import Channelwise, Convolution


def test_features_that_pile_up_are_written_into_one_block(workshop):
    body = """
        a = Relu(x) b = Neg(x) ab = Concat<axis=1>(a, b) c = Conv(ab, w) abc = Concat<axis=-3>(a, b, c)
        d = Conv(abc, v) y = Concat<axis=1>(d, abc)"""
    constants = {"w": workshop.floats(3, 8, 1, 1), "v": workshop.floats(2, 11, 1, 1)}
    assert workshop.check(body, {"x": workshop.floats(2, 4, 3, 5)}, constants) == ["Map"] * 2 + ["Convolution"] * 2


def test_concatenations_that_only_begin_alike_keep_their_own_results(workshop):
    body = "a = Relu(x) b = Neg(x) y = Concat<axis=0>(x, a) z = Concat<axis=0>(x, a, b) u = Concat<axis=0>(x, a, a)"
    workshop.check(f"{body} v = Concat<axis=1>(x, a, b)", {"x": workshop.floats(2, 3)}, outputs="y z u v")


@pytest.mark.parametrize(("pads", "first"), [(0, "Channelwise"), (1, "Convolution")])
def test_an_average_comes_before_a_pointwise_convolution_unless_it_pads(workshop, pads, first):
    pool = f"AveragePool<kernel_shape=[2, 2], strides=[2, 2], pads={[pads] * 4}, count_include_pad=1>"
    constants = {"w": workshop.floats(5, 4, 1, 1), "b": workshop.floats(5)}
    kinds = workshop.check(f"c = Conv(x, w, b) y = {pool}(c)", {"x": workshop.floats(1, 4, 6, 7)}, constants)
    assert next(kind for kind in kinds if kind != "Map") == first


@pytest.mark.parametrize("seed", range(8))
def test_small_groups_match_numpy(workshop, seed, pick):
    members, size = 2 ** (1 + seed % 4), pick(1, 3, 3)
    channels = pick(32, 48, 96)
    window = f"group={channels // members}, strides={[pick(1, 2), pick(1, 2)]}, pads={[pick(0, 1) for _ in range(4)]}"
    feeds = {"x": workshop.floats(pick(1, 2), channels, pick(3, 5), pick(4, 19))}
    constants = {"w": workshop.floats(channels, members, size, 3), "b": workshop.floats(channels)}
    graph = workshop.graph(f"c = Conv<{window}>(x, w, b) y = Relu(c)", feeds, constants)
    cpu = workshop.devices[seed % 2 if members <= 8 else 0]
    _, schedules = workshop.wander(graph, feeds, cpu, moves=0)
    assert any(isinstance(op, Convolution) and "pixels" in schedule for op, schedule in schedules.items())


BLOCKS = {
    "residual": "d = Conv<group=24, pads=[1, 1, 1, 1]>(r, v) s = Relu(d) p = Conv(s, u) y = Add(p, x)",
    "strided": "d = Conv<group=24, pads=[0, 0, 1, 1], strides=[2, 2]>(r, v) y = Conv(d, u)",
    "squeezed": "d = Conv<group=24, pads=[2, 2, 2, 2], dilations=[2, 2]>(r, v) m = GlobalAveragePool(d) y = Mul(d, m)",
}


@pytest.mark.parametrize("block", BLOCKS)
def test_a_large_image_goes_through_a_depthwise_block_in_bands(workshop, block):
    feeds = {"x": workshop.floats(1, 6, 45, 10)}
    shapes = {"w": (24, 6, 1, 1), "v": (24, 1, 3, 3), "u": (6, 24, 1, 1)}
    constants = {name: workshop.floats(*shape) for name, shape in shapes.items()}
    graph = workshop.graph(f"e = Conv(x, w) g = Sigmoid(e) r = Mul(e, g) {BLOCKS[block]}", feeds, constants)
    network, _ = workshop.wander(graph, feeds, replace(workshop.devices[0], cache=3600), moves=0)
    assert Counter(type(launch.op) for launch in network.launches)[Channelwise] == 3


def test_an_expansion_that_others_read_is_not_cut_into_bands(workshop):
    feeds = {"x": workshop.floats(1, 6, 45, 10)}
    constants = {"w": workshop.floats(24, 6, 1, 1), "v": workshop.floats(24, 1, 3, 3)}
    graph = workshop.graph("e = Conv(x, w) d = Conv<group=24, pads=[1, 1, 1, 1]>(e, v) y = Add(d, e)", feeds, constants)
    network, _ = workshop.wander(graph, feeds, replace(workshop.devices[0], cache=3600), moves=0)
    assert Counter(type(launch.op) for launch in network.launches)[Channelwise] == 1


@pytest.mark.parametrize("seed", range(3))
def test_factors_that_lie_the_other_way_round_are_transposed_in_squares(workshop, seed):
    feeds = {"x": workshop.floats(96, 80), "w": workshop.floats(112, 96)}
    workshop.check_schedules(seed, "y = Gemm<transA=1, transB=1>(x, w)", feeds)
    feeds = {"x": workshop.floats(1, 32, 5, 4), "w": workshop.floats(48, 32, 2, 3)}
    workshop.check_schedules(seed, "y = Conv(x, w)", feeds)


PROLOGUES = {
    "norm": "n = BatchNormalization(x, g, g, g, v) r = Relu(n) y = Conv(r, w)",
    "gate": "m = GlobalAveragePool(x) s = Sigmoid(m) r = Mul(x, s) c = Conv(r, w) y = Tanh(c)",
    "dense": "t = Transpose<perm=[0, 2, 3, 1]>(x) r = Mul(t, g) y = MatMul(r, d)",
}


@pytest.mark.parametrize("seed", range(6))
def test_a_product_makes_its_own_left_factor(workshop, seed, pick):
    channels, filters = pick(24, 70, 192), pick(5, 100)
    feeds = {"pixels": workshop.floats(pick(1, 2), pick(3, 9), 7, channels)}
    constants = {"g": workshop.floats(channels), "v": abs(workshop.floats(channels)) + 1}
    constants |= {"w": workshop.floats(filters, channels, 1, 1), "d": workshop.floats(channels, filters)}
    body = f"x = Transpose<perm=[0, 3, 1, 2]>(pixels) {[*PROLOGUES.values()][seed // 2]}"
    assert (
        sum(bool(getattr(op, "prologue", None)) for op in workshop.check_schedules(seed, body, feeds, constants)) == 1
    )


@pytest.mark.parametrize("rest", ["y = Conv<pads=[1, 1, 1, 1]>(r, w)", "c = Conv(r, w) y = Add(c, r)"])
def test_a_factor_that_is_padded_or_read_again_is_made_beforehand(workshop, rest):
    feeds, constants = {"pixels": workshop.floats(1, 5, 7, 24)}, {"w": workshop.floats(24, 24, 1, 1)}
    body = f"x = Transpose<perm=[0, 3, 1, 2]>(pixels) r = Mul(x, g) {rest}"
    schedules = workshop.check_schedules(0, body, feeds, constants | {"g": workshop.floats(24, 1, 1)})
    assert not any(getattr(op, "prologue", None) for op in schedules)
