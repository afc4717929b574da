"""One build takes every size of its open axes, on the processor and on GPUs."""

import numpy as np
import pytest

from accelc.runtime.errors import EngineError, InputError
from workshops import EVERYWHERE, workshop_on

TEXTS = [{"b": b, "t": t} for b, t in ((2, 20), (1, 1), (1, 5), (3, 16), (2, 67), (1, 130))]
IMAGES = [{"n": n, "h": h, "w": w} for n, h, w in ((1, 16, 20), (2, 7, 9), (1, 4, 5), (1, 23, 34))]
ROWS = {"x": ("b", "t", 32)}


@pytest.fixture(params=EVERYWHERE)
def workshop(request, tmp_path):
    return workshop_on(request.param, tmp_path)


def ints(*numbers):
    return np.array(numbers, np.int64)


def test_rows_that_never_fill_a_tile(workshop):
    weights = {"w": workshop.floats(32, 2)}
    workshop.check_open("y = MatMul(x, w)", {"x": ("b", 32)}, [{"b": 1}, {"b": 3}], weights, largest=3)


def test_few_and_many_rows_sum_a_long_depth_in_different_blocks(workshop):
    sizes = [{"t": rows} for rows in (100, 1, 19, 63, 64, 500)]
    workshop.check_open("y = MatMul(x, w)", {"x": ("t", 768)}, sizes, {"w": workshop.floats(768, 200)})


@pytest.mark.parametrize("axis", [1, 2])
def test_elements_are_gathered_along_an_axis(workshop, axis):
    made = {"places": lambda *shape: np.random.default_rng(0).integers(-shape[axis], shape[axis], shape)}
    body = f"picked = GatherElements<axis={axis}>(x, places) y = Relu(picked)"
    workshop.check_open(body, ROWS | {"places": ROWS["x"]}, TEXTS, made=made)


def test_dense_layers_take_any_number_of_rows(workshop):
    weights = {"w": workshop.floats(32, 150), "bias": workshop.floats(150), "g": workshop.floats(150)}
    sizes = [{"b": 4, "t": 9}, *({"b": 1, "t": rows} for rows in range(1, 16)), {"b": 7, "t": 133}]
    workshop.check_open(
        "p = MatMul(x, w) s = Add(p, bias) r = Gelu(s) y = LayerNormalization(r, g)", ROWS, sizes, weights
    )


def test_both_factors_of_a_product_may_be_open(workshop):
    shapes = {"x": ("b", "m", "k"), "z": ("b", "k", "n")}
    sizes = [
        dict(zip("bmkn", each, strict=True)) for each in ((2, 9, 20, 30), (1, 1, 1, 1), (3, 17, 5, 70), (1, 40, 77, 3))
    ]
    workshop.check_open("p = MatMul(x, z) y = Softmax(p)", shapes, sizes)


@pytest.mark.parametrize("head", [16, 6])
def test_attention_takes_any_length_and_its_mask(workshop, head):
    body = """
        split = Reshape(x, heads) q = Transpose<perm=[0,2,1,3]>(split) k = Transpose<perm=[0,2,3,1]>(split)
        p = MatMul(q, k) scaled = Mul(p, scale) keys = Unsqueeze(mask, middle) bias = Where(keys, zero, lowest)
        s = Add(scaled, bias) soft = Softmax(s) lost = IsNaN(soft) weights = Where(lost, zero, soft)
        mixed = MatMul(weights, q) joined = Transpose<perm=[0,2,1,3]>(mixed)
        shape = Shape(x) y = Reshape(joined, shape)"""
    numbers = {"scale": 0.3, "zero": 0, "lowest": -np.inf}
    constants = {name: np.float32(number) for name, number in numbers.items()}
    constants |= {"heads": ints(0, 0, -1, head), "middle": ints(1, 2)}

    def mask(texts, length):  # the second text is all padding
        return np.arange(length) < np.array([length, 0, length // 2 + 1])[:texts, None]

    with np.errstate(invalid="ignore"):
        workshop.check_open(
            body, {"x": ("b", "t", 3 * head), "mask": ("b", "t")}, TEXTS, constants, made={"mask": mask}
        )


@pytest.mark.parametrize("keys", ["n", 300])
def test_attention_takes_one_token_or_many_with_any_number_of_keys(workshop, keys):
    body = "t = Transpose<perm=[0,1,3,2]>(k) p = MatMul(q, t) s = Add(p, bias) w = Softmax(s) y = MatMul(w, v)"
    shapes = {"q": (2, 3, "t", 8), "k": (2, 1, keys, 8), "v": (2, 1, keys, 8), "bias": ("t", keys)}
    sizes = [{"t": t, "n": n} for t, n in ((9, 40), (1, 1), (1, 33), (1, 256), (1, 1999), (2, 1999))]
    workshop.check_open(body, shapes, sizes, largest=2000)


def test_positions_and_masks_are_made_from_the_sizes(workshop):
    body = """
        shape = Shape(ids) part = Slice(shape, second, third) length = Squeeze(part)
        places = Range(zero, length, one)
        words = Gather(table, ids) learnt = Gather(table, places) ends = Unsqueeze(length, first)
        cut = Slice(table, first, ends) summed = Sum(words, learnt, cut)
        column = Unsqueeze(places, second) causal = LessOrEqual(places, column) ones = Cast<to=1>(causal)
        spread = MatMul(ones, summed) count = Cast<to=1>(length) y = Div(spread, count)
        running = CumSum(ids, one) last = Gather<axis=1>(running, back) best = ArgMax<axis=1>(ids)"""
    constants = {"table": workshop.floats(600, 12), "first": ints(0), "second": ints(1), "third": ints(2)}
    constants |= {"zero": np.int64(0), "one": np.int64(1), "back": np.int64(-1)}
    made = {"ids": lambda *shape: workshop.random.integers(600, size=shape)}
    workshop.check_open(body, {"ids": ("b", "t")}, TEXTS, constants, "y last best shape", made)


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMean(x, second)",
        "y = ReduceMax<keepdims=0>(x, both)",
        "t = Transpose<perm=[0,2,1]>(x) r = Relu(t) y = ReduceSum(r, second)",
        "y = ReduceL2(x, second)",
        "y = Softmax<axis=1>(x)",
        "y = LogSoftmax<axis=1>(x)",
        "t = Transpose<perm=[2,0,1]>(x) y = Flatten(t)",
        "s = Sin(x) y = Concat<axis=1>(x, s, x)",
        "y = Slice(x, start, end, second, step)",
        "y = Pad(x, pads)",
        "y = Tile(x, repeats)",
        "s = Shape(x) c = ConstantOfShape<value=float[1]{2}>(s) y = Mul(c, x)",
        "y = Trilu(x)",
    ],
)
def test_operators_along_open_axes(workshop, body):
    constants = {"second": ints(1), "both": ints(0, 1), "start": ints(-7), "end": ints(2**62), "step": ints(2)}
    workshop.check_open(body, ROWS, TEXTS, constants | {"pads": ints(0, 2, 0, 1, 3, 0), "repeats": ints(2, 3, 1)})


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) y = Conv<pads=[1,1,1,1]>(r, w)",
        "a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w) b = Conv<strides=[2,2]>(x, point) y = Add(a, b)",
        'y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w)',
        "c = Conv(x, w) y = GlobalAveragePool(c)",
        "y = Conv<group=16, pads=[1,1,1,1]>(x, each)",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
        "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w)",
        "y = InstanceNormalization(x, gain, gain)",
        'y = Resize<mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, , twice)',
        's = Shape(x) c = Conv<strides=[2,2]>(x, point) y = Resize<mode="linear">(c, , , s)',
        'p = Pad<mode="reflect">(x, pads) y = Conv(p, w)',
        'y = DepthToSpace<blocksize=2, mode="CRD">(x)',
    ],
)
def test_images_of_any_height_and_width(workshop, body):
    shapes = {"w": (16, 16, 3, 3), "point": (16, 16, 1, 1), "each": (16, 1, 3, 3), "gain": (16,)}
    constants = {name: workshop.floats(*shape) for name, shape in shapes.items()}
    constants |= {"twice": np.float32([1, 1, 2, 2]), "pads": ints(0, 0, 1, 2, 0, 0, 3, 1)}
    workshop.check_open(body, {"x": ("n", 16, "h", "w")}, IMAGES, constants)


def test_sizes_that_do_not_fit_never_reach_a_kernel(workshop):
    body = "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) up = ConvTranspose<strides=[2,2]>(p, w) y = Add(up, x)"
    runner = workshop.check_open(body, {"x": ("n", 4, "h", "w")}, IMAGES[:1], {"w": workshop.floats(4, 4, 2, 2)})
    for shape, message in (
        ((1, 4, 7, 8), "Add cannot take these sizes: n = 1, h = 7, w = 8"),
        ((1, 4, 1, 8), "MaxPool cannot take these sizes"),
        ((1, 4, 8, 602), "axis 'w' takes sizes 1..600"),
        ((0, 4, 8, 8), "axis 'n' takes sizes 1..600"),
    ):
        with pytest.raises(InputError, match=message):
            runner.run({"x": np.zeros(shape, np.float32)})


def test_an_index_is_checked_against_the_size_of_the_call(workshop):
    runner = workshop.check_open("y = Gather<axis=1>(x, places)", ROWS, TEXTS[:1], {"places": ints(0, 6)})
    with pytest.raises(InputError, match="index 6, for an axis of size 6"):
        runner.run({"x": workshop.floats(1, 6, 32)})


def test_an_operator_that_needs_fixed_sizes_is_named(workshop):
    with pytest.raises(EngineError, match="Resize: it needs fixed sizes"):
        workshop.check_open('y = Resize<mode="cubic">(x, , twice)', ROWS, TEXTS, {"twice": np.float32([1, 2, 1])})
