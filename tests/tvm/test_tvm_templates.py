"""Each template against NumPy, on seeded awkward shapes, with schedules from all over its search space."""

import numpy as np
import pytest

from accelc.engines.tvm import ops
from accelc.engines.tvm.cpu.templates import TEMPLATES
from accelc.engines.tvm.functions import VECTOR_FUNCTIONS
from accelc.engines.tvm.gpu.templates import TEMPLATES as GPU_TEMPLATES
from workshops import EVERYWHERE, workshop_on


@pytest.fixture(params=EVERYWHERE)
def workshop(request, tmp_path):
    return workshop_on(request.param, tmp_path)


on_the_cpu = pytest.mark.parametrize("workshop", ["llvm"], indirect=True)


def test_every_operator_has_its_templates_and_every_function_its_code():
    operators = {each for kind in ops.Op.__subclasses__() for each in (kind, *kind.__subclasses__())}
    assert set(GPU_TEMPLATES) == operators - {ops.RoundBlocks, ops.Sort}  # CPUs only
    assert set(TEMPLATES) == operators - {ops.Scan, ops.Scatter}  # GPUs only
    assert set(VECTOR_FUNCTIONS) == ops.FUNCTIONS


def trained(seed, feeds, constants):
    """For every other seed the weights are inputs, as they are in a training launch."""
    return (feeds | constants, {}) if seed % 2 else (feeds, constants)


@pytest.mark.parametrize("seed", range(12))
def test_direct_convolution_matches_numpy(workshop, seed, pick):
    groups, channels, filters = pick(1, 1, 1, 3), pick(1, 3, 17, 64), pick(2, 16, 37, 80)
    size, height, width = (pick(1, 2, 3, 5), pick(1, 3, 4)), pick(9, 12), pick(8, 15)
    attributes = f"""
        group={groups}, strides={[pick(1, 2), pick(1, 2, 3)]}, dilations={[pick(1, 2), pick(1, 1, 2)]},
        pads={[pick(0, 1, 2) * pick(0, 1) for _ in range(4)]}"""
    feeds = {"x": workshop.floats(pick(1, 2), groups * channels, height, width)}
    constants = {"w": workshop.floats(groups * filters, channels, *size), "b": workshop.floats(groups * filters)}
    workshop.check_schedules(seed, f"c = Conv<{attributes}>(x, w, b) y = Relu(c)", *trained(seed, feeds, constants))


@pytest.mark.parametrize(
    ("workshop", "seed"),
    [(provider, seed) for provider in EVERYWHERE for seed in range(15 if provider == "llvm" else 4)],
    indirect=["workshop"],
)
def test_winograd_matches_numpy(workshop, seed, pick):
    sides = workshop.winograd_sides  # each meets constant weights, and those that are inputs
    side, channels, filters = sides[seed // 2 % len(sides)], pick(16, 19, 40), pick(5, 32, 70, 130)
    images, height, width, pads = pick(1, 3), pick(3, 7, 12, 19), pick(4, 13, 24), [pick(0, 1, 1, 2) for _ in range(4)]
    shape = (images, filters, height + pads[0] + pads[2] - 2, width + pads[1] + pads[3] - 2)
    feeds = {"x": workshop.floats(images, channels, height, width), "skip": workshop.floats(*shape)}
    constants = {"w": workshop.floats(filters, channels, 3, 3), "b": workshop.floats(filters)}

    def start(template):
        return next((o for o in template.alternatives(template.default()) if o.get("winograd") == side), None)

    body = f"c = Conv<pads={pads}>(x, w, b) s = Add(c, skip) y = Relu(s)"
    schedules = workshop.check_schedules(seed, body, *trained(seed * (side <= 4), feeds, constants), start)
    assert side in [schedule.get("winograd") for schedule in schedules.values()]


@pytest.mark.parametrize("seed", range(6))
def test_depthwise_convolution_matches_numpy(workshop, seed, pick):
    channels, side = pick(3, 16, 41), pick(3, 5, 7)
    attributes = f"group={channels}, strides={[pick(1, 2)] * 2}, pads={[pick(0, side // 2) for _ in range(4)]}"
    feeds = {"x": workshop.floats(pick(1, 2), channels, pick(7, 10), pick(7, 29, 40))}
    constants = {"w": workshop.floats(channels, 1, side, side), "b": workshop.floats(channels)}
    workshop.check_schedules(
        seed, f"c = Conv<{attributes}>(x, w, b) y = HardSwish(c)", *trained(seed, feeds, constants)
    )


@pytest.mark.parametrize("seed", range(6))
def test_pooling_matches_numpy(workshop, seed, pick):
    start = ("MaxPool<", "AveragePool<count_include_pad=0,", "AveragePool<count_include_pad=1,")[seed // 2]
    window = f"kernel_shape=[3, {pick(2, 3)}], strides=[2, {pick(1, 2)}], pads={[pick(0, 1)] * 4}"
    feeds = {"x": workshop.floats(pick(1, 2), pick(1, 5, 35), pick(6, 10), pick(8, 22))}
    workshop.check_schedules(seed, f"y = {start} {window}, ceil_mode={int(seed in (1, 3))}>(x)", feeds)


def test_max_pooling_keeps_nan_wherever_it_lies_in_the_window(workshop):
    feeds = {"x": np.where(np.eye(4), np.nan, 1).astype(np.float32).reshape(1, 4, 2, 2)}
    runner = workshop.load(workshop.build(workshop.graph("y = MaxPool<kernel_shape=[2, 2]>(x)", feeds)))
    assert np.isnan(runner.run(feeds)["y"]).all()


def test_a_window_that_hangs_over_the_padding_averages_only_what_it_covers(workshop):
    """As PyTorch does. ONNX's reference counts the overhang too."""
    feeds = {"x": np.float32([[[3, 6, 9, 12]]])}
    pool = "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1>(x)"
    runner = workshop.load(workshop.build(workshop.graph(pool, feeds)))
    np.testing.assert_allclose(runner.run(feeds)["y"], [[[9 / 3, 27 / 3, 12 / 2]]])


@pytest.mark.parametrize("seed", range(8))
def test_dense_layer_matches_numpy(workshop, seed, pick):
    rows, depth, columns = pick(1, 5, 31, 100), pick(1, 37, 192, 640), pick(1, 10, 100, 257)
    flip_left, flip_right = pick(0, 1), pick(0, 1)
    feeds = {"x": workshop.floats(*(rows, depth)[:: 1 - 2 * flip_left])}
    constants = {"w": workshop.floats(*(depth, columns)[:: 1 - 2 * flip_right]), "b": workshop.floats(columns)}
    body = f"y = Gemm<transA={flip_left}, transB={flip_right}, alpha=0.5, beta=2.0>(x, w, b)"
    workshop.check_schedules(seed, body, feeds, constants)


@pytest.mark.parametrize("seed", range(6))
def test_product_of_two_inputs_matches_numpy(workshop, seed, pick):
    rows, depth, columns = pick(1, 13, 50), pick(3, 16, 96), pick(7, 64, 83)
    feeds = {"a": workshop.floats(pick(1, 2), 3, rows, depth), "b": workshop.floats(pick(1, 3), columns, depth)}
    body = "t = Transpose<perm=[0, 2, 1]>(b) y = MatMul(a, t)"
    if seed % 2:
        feeds["b"], body = feeds["b"].transpose(0, 2, 1).copy(), "y = MatMul(a, b)"
    workshop.check_schedules(seed, body, feeds)


@pytest.mark.parametrize("seed", range(3))
def test_softmax_and_layer_norm_match_numpy(workshop, seed, pick):
    length = (3, 64, 197)[seed]
    feeds = {"x": 5 * workshop.floats(2, 7, length) + 100}
    constants = {"gain": workshop.floats(length), "shift": workshop.floats(length)}
    body = "n = LayerNormalization(x, gain, shift) s = Softmax(x) t = Softmax<axis=1>(x) u = Add(n, s) y = Add(u, t)"
    workshop.check_schedules(seed, body, feeds, constants)


def spread(x, w, strides, dilations, pads, extra, groups):
    """A transposed convolution, tap by tap."""
    (images, channels, height, width), (down, across) = x.shape, w.shape[2:]
    reach = (np.array([height, width]) - 1) * strides + 1
    y = np.zeros((images, groups, w.shape[1], *(reach + (np.array([down, across]) - 1) * dilations + extra)))
    x, w = x.reshape(images, groups, -1, height, width), w.reshape(groups, channels // groups, *w.shape[1:])
    for top, left in np.ndindex(down, across):
        part = y[..., top * dilations[0] :: strides[0], left * dilations[1] :: strides[1]]
        part[..., :height, :width] += np.einsum("ngchw,gcf->ngfhw", x, w[..., top, left])
    y = y[..., pads[0] : y.shape[-2] - pads[2], pads[1] : y.shape[-1] - pads[3]]
    return y.reshape(images, -1, *y.shape[-2:])


@pytest.mark.parametrize("seed", range(8))
def test_transposed_convolution_matches_numpy(workshop, seed, pick):
    groups, channels, filters = [(1, 20, 19), (3, 5, 2), (1, 3, 64), (18, 1, 1)][seed // 2]
    strides, dilations, pads = [pick(1, 2, 3), pick(1, 2)], [pick(1, 1, 2), pick(1, 2)], [pick(0, 1, 2) for _ in "tlbr"]
    extra = [pick(*range(stride)) for stride in strides]
    x, bias = workshop.floats(2, groups * channels, 5, 7), workshop.floats(groups * filters, 1, 1)
    w = workshop.floats(groups * channels, filters, pick(1, 3, 4), pick(2, 3))
    feeds, constants = trained(seed, {"x": x}, {"w": w, "b": bias.ravel()})
    form = f"group={groups}, strides={strides}, dilations={dilations}, pads={pads}, output_padding={extra}"
    files = workshop.build(workshop.graph(f"c = ConvTranspose<{form}>(x, w, b) y = Abs(c)", feeds, constants))
    expected = np.abs(spread(x, w, strides, dilations, pads, extra, groups) + bias)
    np.testing.assert_allclose(workshop.load(files).run(feeds)["y"], expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_reductions_match_numpy_in_any_layout(workshop, seed, pick):
    shape = [(3, 37, 5, 1), (2, 70, 33, 41), (1, 3, 2503, 2)][seed % 3]
    axes = workshop.random.permutation(4)[: pick(1, 2, 3, 3, 4)] - pick(0, 4)
    reduce = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")[seed % 4]
    turn = f"t = Transpose<perm={workshop.random.permutation(4).tolist()}>(x)"
    body = f"{turn} r = {reduce}<keepdims={pick(0, 1)}>(t, axes) y = Neg(r)"
    workshop.check_schedules(seed, body, {"x": workshop.floats(*shape) + 1}, {"axes": axes})


@pytest.mark.parametrize("seed", range(2))
def test_instance_norm_and_global_pooling_match_numpy(workshop, seed, pick):
    turn = f"t = Transpose<perm={[[0, 1, 2, 3], [0, 3, 1, 2]][seed]}>(x)"
    body = f"{turn} n = InstanceNormalization(t, gain, shift) top = GlobalMaxPool(t) y = Mul(n, top)"
    constants = {"gain": workshop.floats(51), "shift": workshop.floats(51)}
    workshop.check_schedules(seed, body, {"x": workshop.floats(2, 51, 45, 51) + 9}, constants)


@pytest.mark.parametrize("seed", range(6))
def test_gathering_matches_numpy_in_any_layout(workshop, seed, pick):
    feeds = {"x": (9 * workshop.floats(5, 19, 6)).astype(pick("float32", "float32", "int64", "bool"))}
    constants = {"i": workshop.random.integers(-5, 5, [(), (7,), (2, 9)][seed % 3])}
    body = f"t = Transpose<perm={workshop.random.permutation(3).tolist()}>(x) y = Gather<axis={pick(0, 1, -1)}>(t, i)"
    workshop.check_schedules(seed, body, *trained(seed, feeds, constants))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("places", ["align_corners", "asymmetric", "half_pixel"])
def test_resizing_matches_numpy(workshop, mode, places):
    form = f'mode="{mode}", coordinate_transformation_mode="{places}"'
    body = f't = Transpose<perm=[0, 3, 1, 2]>(x) r = Resize<{form}>(t, "", "", sizes) y = Relu(r)'
    assert "Take" in workshop.check(body, {"x": workshop.floats(1, 3, 7, 9)}, {"sizes": [1, 9, 8, 3]})


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding_matches_numpy(workshop, mode):
    constants = {"pads": [0, 1, 2, 0, 0, 3], "filler": np.float32(7)}
    kernels = workshop.check(f'y = Pad<mode="{mode}">(x, pads, filler)', {"x": workshop.floats(2, 9, 21)}, constants)
    assert "Imported" not in kernels


def test_comparisons_and_logic_match_numpy(workshop):
    body = """
        a = Equal(x, z) b = GreaterOrEqual(x, z) c = LessOrEqual(x, z) d = Not(c) e = Or(a, d) f = And(e, flags)
        g = Cast<to=1>(f) high = Max(x, z, g) low = Min(x, z) y = Sum(high, low, g)"""
    feeds = {"x": workshop.floats(3, 21).round(), "z": workshop.floats(21).round(), "flags": workshop.floats(3, 1) > 0}
    feeds["x"][0, 0] = feeds["z"][1] = np.nan
    assert set(workshop.check(body, feeds, outputs="y b f")) == {"Map"}


@pytest.mark.parametrize(
    "call",
    [
        *("Erf(x)", "Exp(x)", "Gelu(x)", 'Gelu<approximate="tanh">(x)', "Sigmoid(x)", "Tanh(x)", "Relu(x)"),
        *("HardSigmoid(x)", "HardSwish(x)", "LeakyRelu(x)", "Reciprocal(x)", "Abs(x)", "Neg(x)", "Sqrt(x)"),
        *("Log(x)", "Elu<alpha=0.5>(x)", "Softplus(x)", "Mish(x)"),
    ],
)
def test_functions_keep_their_relative_error_small_and_keep_nan(workshop, call):
    from onnx.reference import ReferenceEvaluator

    magnitudes = np.geomspace(1e-12, 80, 500)
    feeds = {"x": np.concatenate([magnitudes, -magnitudes, [np.nan, 0, 1e4, -1e4]]).astype(np.float32)}
    graph = workshop.graph(f"y = {call}", feeds)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(str(graph)).run(None, feeds)
    absolute = 1e-6 if call.startswith(("Gelu", "Hard", "Elu", "Softplus", "Mish")) else 0
    np.testing.assert_allclose(workshop.load(workshop.build(graph)).run(feeds)["y"], expected, 1e-5, absolute)


@pytest.mark.parametrize("seed", range(3))
def test_a_convolution_over_three_axes_is_a_sum_of_plain_ones(workshop, seed, pick):
    groups, size = pick(1, 2), [pick(1, 2, 3) for _ in range(3)]
    window = f"strides={[pick(1, 2) for _ in size]}, dilations={[pick(1, 2) for _ in size]}"
    body = f"y = Conv<group={groups}, {window}, pads={[pick(0, 1) for _ in range(6)]}>(x, w, b)"
    feeds = {"x": workshop.floats(pick(1, 2), 3 * groups, 6, 5, 7)}
    constants = {"w": workshop.floats(4 * groups, 3, *size), "b": workshop.floats(4 * groups)}
    assert workshop.check(body, *trained(seed, feeds, constants)).count("Convolution") == size[0]


@pytest.mark.parametrize("seed", range(5))
def test_a_transposed_convolution_over_three_axes_is_made_of_plain_ones(workshop, seed, pick):
    size, steps = [pick(1, 2, 3) for _ in range(3)], [1 + seed % 3, pick(1, 2), 2]
    window = f"strides={steps}, dilations={[pick(1, 2), 1, 1]}, output_padding={[pick(0, each - 1) for each in steps]}"
    body = f"y = ConvTranspose<{window}, pads={[pick(0, 1) for _ in range(6)]}>(x, w, b)"
    feeds = {"x": workshop.floats(pick(1, 2), 3, 4, 3, 3)}
    constants = {"w": workshop.floats(3, 2, *size), "b": workshop.floats(2)}
    assert "Imported" not in workshop.check(body, *trained(seed, feeds, constants))


@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
def test_a_pool_over_three_axes_takes_them_in_turn(workshop, pool):
    body = f"y = {pool}kernel_shape=[3, 2, 3], strides=[2, 1, 2], pads=[1, 0, 1, 1, 1, 0]>(x)"
    assert workshop.check(body, {"x": workshop.floats(2, 3, 5, 4, 6)}).count("Channelwise") == 2


@pytest.mark.parametrize(
    "attributes", ['mode="linear"', 'padding_mode="border", align_corners=1', 'mode="nearest", align_corners=1']
)
def test_a_grid_is_sampled_by_looking_up_whole_pixels(workshop, attributes):
    feeds = {"x": workshop.floats(2, 5, 6, 7), "grid": workshop.floats(2, 4, 3, 2)}
    kinds = workshop.check(f"y = GridSample<{attributes}>(x, grid)", feeds)
    assert kinds.count("Take") == (1 if "nearest" in attributes else 4)
