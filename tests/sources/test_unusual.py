"""Exports on inputs that are unlike their example."""

import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import accelc
from accelc.artifact.verify import verify
from accelc.runtime import noise
from accelc.runtime.manifest import read_manifest
from accelc.runtime.tensors import Sample
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source
from accelc.sources.unusual import has_no_data_pixels, unusual_inputs
from toolkit import cli, parsed, save_dense


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def main_of(model, example=None):
    with closing(open_source(model, example, SourceOptions())) as source:
        return source.exports[0].main()


def kinds_of(graph, **inputs):
    return unusual_inputs([Sample(inputs, {})], onnx_ir.serde.deserialize_model(parsed(graph)))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("example", "left"),
    [
        (np.ones((1, 8), np.int64), [0, 0, 0, 1, 1, 1, 1, 1]),
        (np.int64([[1, 1] + [0] * 6]), [0, 0, 0, 1, 1, 1, 1, 1]),
        (np.array([[False] * 7 + [True]]), [1, 1, 1, 0, 0, 0, 0, 0]),
        (np.zeros((1, 8), np.float32), [-np.inf] * 3 + [0] * 5),
        (np.tril(np.ones((8, 8), bool)), [0, 0, 0, 1, 1, 1, 1, 1]),
    ],
)
def test_a_mask_is_padded_in_its_own_terms(example, left):
    found = kinds_of("(float mask) => (float y) { y = Identity(mask) }", mask=example)
    assert len(found) == 3
    assert list(found["a mask padded on the left"]["mask"][-1]) == left
    assert (found["a mask that hides everything"]["mask"] == left[0]).all()


def test_integers_go_to_the_ends_of_their_range_unless_they_decide_a_size():
    graph = """(int64[2] ids, int8[2] steps, int64[1] size) => (float[2] a, int8[2] b, float[?] c)
        <float[3] table = {1, 2, 3}> { a = Gather(table, ids)  b = Neg(steps)  c = ConstantOfShape(size) }"""
    found = kinds_of(graph, ids=np.array([1, 1]), steps=np.int8([5, 6]), size=np.array([4]))
    assert list(found["the first and last rows of a table"]["ids"]) == [2, 0]
    assert list(found["integers at the ends of their range"]["steps"]) == [127, -128]
    assert all(feeds["size"] == 4 for feeds in found.values())


@pytest.mark.parametrize(("pixel", "expected"), [(2.0, False), (np.nan, True), (-9999, True), (-3.4e38, True)])
def test_pixels_with_no_data_are_seen(pixel, expected):
    image = normal(1, 3, 16, 16)
    image[0, 1, 5, 5] = pixel
    assert has_no_data_pixels({"x": image}) == expected


def test_a_spelling_that_fails_only_on_large_values_is_reported_with_its_operator():
    def naive_if_exported(x):
        return x.sigmoid().log() if torch.compiler.is_exporting() else nn.functional.logsigmoid(x)

    model = Calls(lambda x: torch.cumsum(naive_if_exported(x * 0.5), 1))
    with pytest.warns(
        accelc.AccelcWarning, match=r"differs from PyTorch on values a hundred times larger.*log_?sigmoid"
    ):
        accelc.compile(model, torch.from_numpy(normal(2, 8)), target="cpu", engine="ort", budget=0, out="artifact")
    (difference,) = read_manifest(Path("artifact")).exports[0].functions["main"].findings.differences
    assert "test_unusual.py, line" in difference.where
    assert "values a hundred times larger" in " ".join(cli("inspect", "artifact").stdout.split())


def test_rounding_that_a_model_amplifies_is_no_difference():
    with warnings.catch_warnings(action="ignore"):
        main = main_of(Calls(lambda x: torch.sin(x @ x.T * 9)), torch.from_numpy(normal(8, 64, seed=1)))
    assert not main.findings.differences
    assert "values a hundred times larger" in main.findings.agrees_on
    assert 1e-4 < main.tolerance < 0.01


def test_an_ordinary_model_keeps_the_usual_bound_and_refused_inputs_are_left_out():
    main = main_of(
        Calls(lambda x: torch.logit(x.sigmoid()) + 0 * nn.functional.binary_cross_entropy(x, x)), torch.rand(3, 4)
    )
    assert main.tolerance is None
    assert "values a hundred times smaller" in main.findings.agrees_on
    assert "negative values" not in main.findings.agrees_on
    assert not main.findings.differences


def test_a_quantised_file_gets_a_bound_that_suits_it():
    quantize_dynamic(save_dense("dense.onnx"), "quantised.onnx")
    with pytest.warns(accelc.AccelcWarning, match="Rounding alone"):
        assert 1e-3 < main_of("quantised.onnx").tolerance <= 0.25


class Remembers(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x[0]
        return x + self.gain * self.total


def test_state_is_refused_by_name_where_results_depend_on_it():
    model = Remembers(1)
    with pytest.raises(accelc.InputError, match=r"keeps state.*'total'"):
        main_of(model, torch.zeros(1, 4))
    assert not model.total.any()
    with pytest.warns(accelc.AccelcWarning, match="changes 'total'"):
        main_of(Remembers(0), torch.zeros(1, 4))


def sampled(x):
    drawn = torch.randn_like(x) * 2 + torch.rand(x.shape) + torch.normal(x, 0.01) - 0.5
    return drawn + x * nn.functional.dropout(torch.ones_like(x), 0.25) * torch.bernoulli(torch.sigmoid(x))


@pytest.mark.parametrize("source", ["PyTorch", "ONNX"])
def test_a_model_that_samples_noise_is_checked_with_the_same_and_then_draws_its_own(source):
    model, x = Calls(sampled), np.zeros((5, 2000), np.float32)
    if source == "ONNX":
        graph = "(float[n, 2000] x) => (float[n, 2000] y) { z = RandomNormalLike<scale = 2.0>(x)  y = Add(x, z) }"
        onnx.save(parsed(graph), model := "noisy.onnx")
    artifact = accelc.compile(model, x, target="cpu", engine="ort", budget=0)
    with artifact.load() as session:
        first, second = (next(iter(session.run({"x": x}).values())) for _ in range(2))
    assert abs(first.mean()) < 0.15
    assert 1.9 < first.std() < 2.2
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.06


def test_noise_does_not_repeat_with_its_cycles():
    drawn = noise.normal(noise.new_pool(1, seed=0)[0], 200_000)
    for lag in (1, 1021, 1031, 1033, 2052):
        assert abs(np.corrcoef(drawn[:-lag], drawn[lag:])[0, 1]) < 0.02


def test_a_model_that_seeds_its_noise_is_refused():
    def seeded(x):
        torch.manual_seed(1)
        return x + torch.randn_like(x)

    with pytest.raises(accelc.InputError, match="seeds its own"):
        main_of(Calls(seeded), torch.zeros(4))


def test_a_detector_may_break_ties_in_its_own_way():
    def best(boxes):
        scores, order = (boxes[:, 0] > 9).float().topk(40)
        return {"boxes": boxes[order], "scores": scores}

    with warnings.catch_warnings(action="ignore"):
        artifact = accelc.compile(Calls(best), torch.from_numpy(normal(40, 4)), target="cpu", engine="ort", budget=0)
    assert [replay.status for replay in verify(artifact.path).variants] == ["ok"]
