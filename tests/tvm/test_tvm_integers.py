"""Products of bytes against ONNX's reference. Scales are powers of two, so that both round alike."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from accelc.engines.tvm.cpu import AVX2, AVX2_VNNI, AVX512, VNNI, Processor
from accelc.engines.tvm.frontend.pipeline import lower
from accelc.engines.tvm.ops import Channelwise
from accelc.graph.edits import OPTIONAL_ROUNDING
from accelc.runtime.devices import cpu_features

HERE = Processor.here(threads=3)
CPUS = [
    replace(HERE, instructions=family, cache=cache)
    for family, cache in ((VNNI, 1024), (AVX512, HERE.cache), (AVX2_VNNI, 512), (AVX2, 512))
    if family.needs.issubset(cpu_features())
]
pytestmark = pytest.mark.skipif(not CPUS, reason="integer kernels need AVX2")


def rounded(name):
    grid = f"{name}_scale, {name}_zero"
    return f"{name}_bytes = QuantizeLinear({name}, {grid}) {name}_rounded = DequantizeLinear({name}_bytes, {grid})\n"


def grid(name, scale, zero):
    return {f"{name}_scale": np.float32(scale), f"{name}_zero": np.uint8(zero)}


def stored(name, axis):
    return f"{name} = DequantizeLinear<axis={axis}>({name}_steps, {name}_scale, {name}_zero)\n"


def weights(workshop, name, shape, axis, largest=63):
    steps = workshop.random.integers(-largest, largest + 1, shape, np.int8)
    scales = np.float32(2.0 ** workshop.random.integers(-9, -6, shape[axis]))
    return {f"{name}_steps": steps, f"{name}_scale": scales, f"{name}_zero": np.zeros(shape[axis], np.int8)}


def in_integers(network):
    return [launch.op_type for launch in network.launches if getattr(launch.op, "arithmetic", None)]


@pytest.mark.parametrize("seed", range(12))
def test_convolution_of_bytes_matches_numpy(workshop, seed, pick):
    cpu, groups = CPUS[seed % len(CPUS)], pick(1, 1, 3)
    channels, filters = pick(1, 3, 17, 64) if groups == 1 else pick(4, 12), pick(2, 16, 37, 80)
    size = pick((1, 1), (3, 3), (5, 2), (3,))
    pads = [pick(0, 1, 2) for _ in 2 * size]
    attributes = f"group={groups}, strides={[pick(1, 2) for _ in size]}, dilations={[pick(1, 2) for _ in size]}"
    body = f"{rounded('x')} {stored('w', 0)} y = Conv<{attributes}, pads={pads}>(x_rounded, w, b)"
    constants = grid("x", 2**-6, pick(0, 77, 255)) | {"b": workshop.floats(groups * filters)}
    largest = 127 if cpu.instructions.dot == "vnni" else 63
    constants |= weights(workshop, "w", (groups * filters, channels, *size), 0, largest)
    feeds = {"x": workshop.floats(pick(1, 2), groups * channels, *(pick(9, 14) for _ in size))}
    network, _ = workshop.wander(workshop.graph(body, feeds, constants), feeds, cpu, seed % 4)
    assert in_integers(network) == ["Conv"]


@pytest.mark.parametrize("seed", range(6))
def test_depthwise_convolution_of_bytes_matches_numpy(workshop, seed, pick):
    channels, size = pick(2, 17, 48), pick((3, 3), (5, 5), (3,))
    window = f"strides={[pick(1, 2) for _ in size]}, pads={[pick(0, 1, 2) for _ in 2 * size]}"
    body = f"{rounded('x')} {stored('w', 0)} y = Conv<group={channels}, {window}>(x_rounded, w, b)"
    constants = grid("x", 2**-6, (0, 77, 255)[seed % 3]) | {"b": workshop.floats(channels)}
    constants |= weights(workshop, "w", (channels, 1, *size), 0, largest=127)
    feeds = {"x": workshop.floats(pick(1, 2), channels, *(pick(9, 14) for _ in size))}
    network, _ = workshop.wander(workshop.graph(body, feeds, constants), feeds, CPUS[seed % len(CPUS)], seed % 2)
    assert any(
        isinstance(launch.op, Channelwise) and launch.tensors[-2].dtype == np.uint8 for launch in network.launches
    )
    assert in_integers(network) == ["Conv"]


def test_an_image_whose_zero_is_the_byte_zero_is_padded(workshop):
    body = f"{rounded('x')} {stored('w', 0)} y = Conv<pads=[1, 1, 1, 1]>(x_rounded, w)"
    constants = grid("x", 2**-6, 0) | weights(workshop, "w", (32, 3, 3, 3), 0)
    feeds = {"x": workshop.floats(1, 3, 32, 32)}
    network, _ = workshop.wander(workshop.graph(body, feeds, constants), feeds, CPUS[0], 0)
    assert in_integers(network) == ["Conv"]


@pytest.mark.parametrize("seed", range(9))
def test_matrix_product_of_bytes_matches_numpy(workshop, seed, pick):
    rows, depth, columns = pick(1, 7, 50), pick(5, 64, 770), pick(3, 48, 131)
    call, shape, axis = [
        ("MatMul(x_rounded, w)", (2, rows, depth), 1),
        ("Gemm(x_rounded, w, b)", (rows, depth), 1),
        ("Gemm<transB=1>(x_rounded, w, b)", (rows, depth), 0),
    ][seed // 3]
    constants = (
        grid("x", 2**-5, pick(0, 128)) | grid("c", 2**-4, pick(0, 101)) | {"b": np.round(workshop.floats(columns))}
    )
    constants |= weights(workshop, "w", (depth, columns) if axis else (columns, depth), axis)
    body = f"{rounded('x')} {stored('w', axis)} c = {call} {rounded('c')} y = Identity(c_rounded)"
    feeds = {"x": workshop.floats(*shape)}
    network, _ = workshop.wander(workshop.graph(body, feeds, constants), feeds, CPUS[seed % len(CPUS)], seed % 4)
    assert in_integers(network) == [call[: 4 if "Gemm" in call else 6]]


def test_bytes_saturate_and_round_halves_to_even(workshop):
    feeds = {"x": np.float32([-3e8, -1e7, -20, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 247.5, 248.5, 1e7, 3e8])}
    graph = workshop.graph(rounded("x"), feeds, grid("x", 1, 7), outputs="x_bytes x_rounded")
    workshop.compare(graph, workshop.build(graph), feeds)


def test_a_models_own_rounding_divides_as_onnx_does(workshop):
    feeds = {"x": np.arange(256, dtype=np.float32) / 255}
    graph = workshop.graph(rounded("x"), feeds, grid("x", 2 / 255, 0), outputs="x_bytes")
    workshop.compare(graph, workshop.build(graph), feeds)


def test_weights_that_would_overflow_without_vnni_are_multiplied_as_floats(workshop):
    constants = grid("x", 1, 0) | weights(workshop, "w", (8, 16), 1) | {"w_steps": np.full((8, 16), 65, np.int8)}
    feeds = {"x": np.full((4, 8), 255, np.float32)}
    graph = workshop.graph(f"{rounded('x')} {stored('w', 1)} y = MatMul(x_rounded, w)", feeds, constants)
    network, _ = workshop.wander(graph, feeds, CPUS[-1], 0)
    assert (in_integers(network), in_integers(lower(graph, replace(HERE, instructions=VNNI).traits))) == (
        [],
        ["MatMul"],
    )


def test_only_what_integer_kernels_read_is_rounded_and_a_block_is_one_kernel_a_layer(workshop):
    def block(rounding, total):
        return f"""
            {rounded("x")} {stored("first", 0)} {stored("each", 0)} {stored("last", 0)}
            a = Conv(x_rounded, first) b = Relu(a) {rounded("b")}
            c = Conv<group=16, pads=[1, 1, 1, 1]>(b_rounded, each) {rounded("c")}
            d = Conv(c_rounded, last) {rounding("d")}
            y = Add({total}, x_rounded)"""

    constants = grid("x", 2**-5, 128) | grid("b", 2**-4, 0) | grid("c", 2**-4, 128)
    constants |= weights(workshop, "each", (16, 1, 3, 3), 0)
    constants |= weights(workshop, "first", (16, 16, 1, 1), 0) | weights(workshop, "last", (16, 16, 1, 1), 0)
    feeds = {"x": workshop.floats(1, 16, 20, 20)}
    exact = workshop.graph(block(lambda _: "", "d"), feeds, constants)
    (expected,) = ReferenceEvaluator(str(exact)).run(None, feeds)
    graph = workshop.graph(block(rounded, "d_rounded"), feeds, constants | grid("d", 1, 9))
    workshop.compare(graph, workshop.build(graph), feeds)  # as the model's own, every rounding stays
    model = onnx.load(graph)
    for node in model.graph.node:
        node.metadata_props.add(key=OPTIONAL_ROUNDING, value="1")
    onnx.save(model, graph)
    np.testing.assert_allclose(workshop.load(workshop.build(graph)).run(feeds)["y"], expected, atol=1e-5)
    steps = [
        [node.op_type for node in launch.nodes]
        for launch in lower(graph, replace(HERE, instructions=VNNI).traits).launches
    ]
    layers = [["Conv", "Relu", "QuantizeLinear"], ["Conv", "QuantizeLinear"], ["Conv", "DequantizeLinear", "Add"]]
    assert [nodes for nodes in steps if len(nodes) > 1] == layers


def test_the_reshapes_around_a_gemm_hold_up_no_fusion(workshop):
    body = f"""
        flat = Reshape(x, matrix) a = Mul(flat, gain) {rounded("a")} {stored("w", 1)}
        b = Gemm(a_rounded, w, gain) c = Reshape(b, tokens) d = Relu(c)
        e = Reshape(d, matrix) {rounded("e")}
        f = Gemm(e_rounded, w, gain) g = Reshape(f, tokens) y = Add(g, x)"""
    constants = grid("a", 2**-5, 128) | grid("e", 2**-5, 0) | weights(workshop, "w", (32, 32), 1)
    constants |= {"matrix": [-1, 32], "tokens": [2, 70, 32], "gain": np.float32([0.5, 2] * 16)}
    feeds = {"x": workshop.floats(2, 70, 32)}
    network, _ = workshop.wander(workshop.graph(body, feeds, constants), feeds, CPUS[0], 0)
    assert [launch.op_type for launch in network.launches] == ["Mul", "Gemm", "Gemm"]


def test_a_group_of_one_word_and_one_filter_is_not_taken_for_a_depthwise_convolution(workshop):
    body = f"{rounded('x')} {stored('w', 0)} y = Conv<group=3>(x_rounded, w)"
    feeds, constants = (
        {"x": workshop.floats(1, 12, 5, 5)},
        grid("x", 2**-6, 9) | weights(workshop, "w", (3, 4, 3, 3), 0),
    )
    network, _ = workshop.wander(workshop.graph(body, feeds, constants), feeds, CPUS[0], 0)
    assert in_integers(network) == ["Conv"]


@pytest.mark.parametrize(("side", "expected"), [(8, ["Conv"]), (12, [])])
def test_without_vnni_a_large_image_takes_winograds_convolution_in_floats(workshop, side, expected):
    body = f"{rounded('x')} {stored('w', 0)} y = Conv<pads=[1, 1, 1, 1]>(x_rounded, w)"
    feeds = {"x": workshop.floats(1, 16, side, side)}
    graph = workshop.graph(body, feeds, grid("x", 2**-6, 77) | weights(workshop, "w", (24, 16, 3, 3), 0))
    assert in_integers(workshop.wander(graph, feeds, CPUS[-1], moves=0)[0]) == expected
