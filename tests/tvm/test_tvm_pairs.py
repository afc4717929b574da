"""Products that take their terms in pairs. The method is forced, so that it is tested on any processor."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import accelc
from accelc.engines.tvm.ops import Pairs
from accelc.runtime.kernels import formulas

DEPTH, COLUMNS = 128, 150


@pytest.fixture(autouse=True)
def adders(monkeypatch):
    """Says what the processor that runs the kernels has."""

    def has(spare):
        monkeypatch.setattr(formulas, "has_spare_adders", lambda: spare)

    has(True)
    return has


def product_of(workshop, x, w):
    """A runner, and whether it takes pairs."""
    cpu = replace(workshop.devices[0], spare_adders=True)
    network = workshop.lower(workshop.graph("y = MatMul(x, w)", {"x": x}, {"w": w}), cpu)
    schedules = {launch.op: workshop.template(launch.op, cpu).default() for launch in network.launches}
    return workshop.load(workshop.link(network, schedules, cpu)), isinstance(network.launches[0].op.arithmetic, Pairs)


LAYERS = {
    "dense": ("p = MatMul(x, w) y = Relu(p)", (2, 37, 192), (192, 100)),
    "with a prologue": ("r = Sigmoid(x) y = MatMul(r, w)", (45, 80), (80, 270)),
    "pointwise": ("r = Relu(x) y = Conv<strides=[2, 2]>(r, w)", (1, 128, 13, 11), (130, 128, 1, 1)),
    "padded": ("y = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)", (2, 32, 9, 8), (70, 32, 3, 3)),
}


@pytest.mark.parametrize("seed", range(12))
def test_layers_match_numpy(workshop, seed, pick):
    body, x, w = [*LAYERS.values()][seed % 4]
    feeds, cpu = {"x": workshop.floats(*x)}, replace(workshop.devices[seed % 3], spare_adders=True)
    network, _ = workshop.wander(workshop.graph(body, feeds, {"w": workshop.floats(*w)}), feeds, cpu, pick(0, 1, 3))
    (key,) = (launch.op.key for launch in network.launches if launch.weights)
    assert key.endswith(" arithmetic=adders)")


def test_errors_stay_as_small_as_each_result_s_own_terms_whatever_the_scales(workshop):
    def scales(*shape):
        return 10 ** workshop.random.uniform(-4, 4, shape).astype(np.float32)

    of_terms = scales(DEPTH)
    x = np.abs(workshop.floats(40, DEPTH)) * scales(40, 1) * of_terms
    w = workshop.floats(DEPTH, COLUMNS) / of_terms[:, None] * scales(COLUMNS)
    w[:, 3] = w[5] = x[7] = 0
    runner, is_paired = product_of(workshop, x, w)
    error = np.abs(runner.run({"x": x})["y"] - x.astype(float) @ w)
    assert is_paired
    assert (error <= 1e-6 * (x @ np.abs(w))).all()


def test_rows_that_cannot_be_balanced_come_out_as_in_numpy(workshop):
    x, w = workshop.floats(64, DEPTH), workshop.floats(DEPTH, COLUMNS)
    x[0, 3], x[13, 0], x[26, 9] = np.inf, -np.inf, np.nan
    x[39] *= 1e30
    x[52] *= 1e-30
    runner, is_paired = product_of(workshop, x, w)
    sizes = np.nan_to_num(np.abs(x), posinf=1, nan=1).max(axis=1, keepdims=True)
    assert is_paired
    np.testing.assert_allclose(runner.run({"x": x})["y"] / sizes, x @ w / sizes, atol=1e-4)


def test_a_processor_without_spare_adders_multiplies_in_the_ordinary_way(workshop, adders):
    x, w = workshop.floats(40, DEPTH), workshop.floats(DEPTH, COLUMNS)
    with_adders = product_of(workshop, x, w)[0].run({"x": x})["y"]
    adders(False)
    without = product_of(workshop, x, w)[0].run({"x": x})["y"]
    np.testing.assert_allclose(without, x @ w, atol=1e-4)
    assert (with_adders != without).mean() > 0.5


@pytest.mark.parametrize("outliers", [1, 4])
def test_results_that_ignore_a_row_s_outliers_keep_their_accuracy(workshop, outliers):
    x, w = workshop.floats(120, DEPTH), workshop.floats(DEPTH, COLUMNS)
    x[:, :outliers], w[:outliers, :100] = np.geomspace(1, 1e12, 120)[:, None], 0
    runner, is_paired = product_of(workshop, x, w)
    expected = (x @ w)[:, :100]
    assert is_paired
    np.testing.assert_allclose(runner.run({"x": x})["y"][:, :100], expected, atol=3e-5 * np.abs(expected).max())


@pytest.mark.parametrize("kind", ["pruned", "infinite"])
def test_weights_that_pairs_would_blur_keep_the_ordinary_product(workshop, kind):
    w = workshop.floats(DEPTH, COLUMNS)
    w[..., 0] = np.arange(DEPTH) > 20 if kind == "pruned" else np.inf
    assert not product_of(workshop, workshop.floats(40, DEPTH), w)[1]


def test_no_winograd_makes_sums_of_small_integers_exact():
    model = torch.nn.Linear(DEPTH, COLUMNS, bias=False).requires_grad_(False)
    model.weight.copy_(torch.randint(1, 9, model.weight.shape))
    x = torch.randint(-9, 9, (40, DEPTH)).float()
    with accelc.compile(model, x, target="cpu", engine="tvm", budget=0, winograd=False).load() as session:
        (result,) = session.run({"input": x.numpy()}).values()
    np.testing.assert_array_equal(result, model(x))
