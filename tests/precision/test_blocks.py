"""w8 and w4: how weights are rounded, the kernels that multiply by them, and the variants that hold them."""

from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import accelc
from accelc.engines.tvm.cpu import Processor
from accelc.graph.blocks import multiply_by_blocks
from accelc.graph.store import save_graph
from accelc.graph.tidy import sweep
from accelc.precision.blocks import Blocks
from accelc.precision.probe import Probe
from accelc.precision.rounding import Rounder
from generative_models import compiled, decoder, some_tokens
from toolkit import in_process
from workshops import EVERYWHERE, workshop_on


def widened(weights):
    steps = weights.steps if weights.bits == 8 else np.stack([weights.steps & 15, weights.steps >> 4], axis=-1)
    blocks = steps.reshape(*weights.scales.shape, -1).astype("f") - 2 ** (weights.bits - 1)
    return (blocks * weights.scales[..., None]).reshape(len(blocks), -1)


def test_compensation_shrinks_the_error_on_inputs_that_it_never_saw():
    random = np.random.default_rng(0)
    mixing = random.standard_normal((128, 128), np.float32) / np.arange(1, 129, dtype="f")[:, None]
    seen, unseen = random.standard_normal((2, 4000, 128), np.float32) @ mixing
    weights = random.standard_normal((50, 128), np.float32)
    plain, compensated, fine = (
        np.linalg.norm(unseen @ (widened(rounder.rounded(weights, bits)) - weights).T)
        for rounder, bits in [(Rounder(), 4), (Rounder(seen.T @ seen, len(seen)), 4), (Rounder(), 8)]
    )
    assert 10 * fine < plain > 2 * compensated


def test_layers_that_are_watched_in_turn_are_rounded_as_well_as_together(tmp_path, monkeypatch):
    workshop = workshop_on("llvm", tmp_path)
    weights = {name: workshop.floats(128, 128) / 12 for name in "abc"}
    seen, unseen = workshop.floats(2, 2000, 8) @ workshop.floats(8, 128)
    body = "p = MatMul(x, a) q = MatMul(p, b) y = MatMul(q, c)"
    sweep(model := ir.load(workshop.graph(body, {"x": seen}, weights)))  # which names the nodes
    graph = save_graph(model, tmp_path)

    def error(batches):
        blocks = Blocks(graph, 4, batches, Probe(tmp_path / "probe"))
        (result,) = blocks.run(blocks.layers, [{"x": unseen}])
        return np.linalg.norm(result["y"] - unseen @ weights["a"] @ weights["b"] @ weights["c"])

    plain, together = error([]), error([{"x": seen}])
    monkeypatch.setattr("accelc.precision.blocks._MOST_BYTES_OF_MOMENTS", 1)
    assert error([{"x": seen}]) < 1.2 * together < plain / 2


def blocked(workshop, x, bits):
    """A graph of a biased product with 70 columns, and what it should give."""
    weights, bias = Rounder().rounded(workshop.floats(70, x.shape[1]), bits), workshop.floats(70)
    constants = {"w": widened(weights).T.copy(), "b": bias}
    model = ir.load(workshop.graph("p = MatMul(x, w) y = Add(p, b)", {"x": x}, constants))
    multiply_by_blocks(model.graph[0], weights)
    sweep(model)
    return workshop.folder / save_graph(model, workshop.folder).name, x @ constants["w"] + bias


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [1, 3, 37])
@pytest.mark.parametrize("provider", EVERYWHERE)
def test_every_kind_of_device_multiplies_by_blocks(tmp_path, provider, rows, bits):
    workshop = workshop_on(provider, tmp_path)
    x = workshop.floats(rows, 96) * np.array([[1], [1000], [0]], "f")[np.arange(rows) % 3]
    graph, wanted = blocked(workshop, x, bits)
    devices = [workshop.gpu] if provider != "llvm" else [Processor.here(threads=2), *workshop.devices]
    for device in devices:
        network = workshop.lower(graph, device)
        assert "BlockProduct" in [type(launch.op).__name__ for launch in network.launches]
        schedules = {launch.op: workshop.template(launch.op, device).default() for launch in network.launches}
        result = workshop.load(workshop.link(network, schedules, device)).run({"x": x})["y"]
        # A processor rounds the rows to bytes too.
        assert (abs(result - wanted) <= 0.02 * abs(wanted).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("provider", ["llvm", "vulkan"])
def test_a_search_gives_kernels_all_of_their_weights(tmp_path, provider):
    workshop = workshop_on(provider, tmp_path)
    graph, _ = blocked(workshop, workshop.floats(3, 96), 8)
    (weights,) = (
        each.weights
        for each in workshop.lower(graph, Processor.here(2) if provider == "llvm" else workshop.gpu).launches
        if each.weights
    )
    assert weights.array().nbytes == 70 * 96
    records = list(islice(workshop.space.compiler.search(graph, workshop.space.default, [], 300), 2))
    assert [record.problem for record in records] == ["", ""]


@pytest.mark.parametrize(("precision", "most"), [("w8", 0.002), ("w4", 0.2)])
def test_a_generator_in_blocks_stays_close_on_other_tokens(tmp_path, precision, most):
    Path("prose.txt").write_text(" ".join(map(str, np.random.default_rng(0).integers(10**6, size=2000))))
    folder = compiled(decoder(num_hidden_layers=1), tmp_path, precision=precision, calibration="prose.txt", context=64)
    assert (
        f"Layers: 7 in {precision}," in in_process("inspect", folder).stdout
    )  # the table, and six of the eight matrices
    narrow, wide = (
        accelc.load_generator(folder, precision=name).logits(some_tokens(64)) for name in (precision, "fp32")
    )
    narrow, wide = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True) for logits in (narrow, wide))
    in_process("pack", folder, "--precision", precision, "-o", "narrow.zip")
    with pytest.raises(accelc.AccelcError, match="fp32"):
        accelc.load_generator("narrow.zip", precision="fp32")
    assert 0 < (np.exp(wide) * (wide - narrow)).sum(axis=1).mean() < most
