"""Graphs with an operator that the engine lacks, of which ONNX Runtime runs the rest."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import accelc
from accelc.runtime.errors import EngineError
from toolkit import in_process

BACKBONE = "c = Conv<pads=[1, 1, 1, 1]>(x, w) r = Relu(c)"
TAILS = {
    "NonMaxSuppression": """
        b = Conv(r, v) boxes = Reshape(b, fours) s = ReduceMean(r, one) scores = Reshape(s, row)
        y = NonMaxSuppression(boxes, scores, most, half)""",
    "If": """
        m = ReduceMean<keepdims=0>(x) q = Less(m, half)
        y = If(q) <then_branch = a () => (float[1, 16, 32, 32] t) { t = Conv(r, u) },
                   else_branch = e () => (float[1, 16, 32, 32] n) { n = Neg(c) }>""",
}


def detector(workshop, cause, side=32):
    shapes = {"w": (16, 8, 3, 3), "v": (4, 16, 1, 1), "u": (16, 16, 1, 1)}
    constants = {name: workshop.floats(*shape) for name, shape in shapes.items()}
    constants |= {"fours": [1, -1, 4], "one": [1], "row": [1, 1, -1], "most": [2], "half": np.float32(0.5)}
    feeds = {"x": workshop.floats(1, 8, side, side)}
    return workshop.graph(f"{BACKBONE} {TAILS[cause]}", feeds, constants, "r y"), feeds


@pytest.mark.parametrize("cause", TAILS)
def test_the_layers_before_it_run_on_the_kernels(workshop, cause):
    graph, feeds = detector(workshop, cause)
    compiled = workshop.compiler.build(graph, workshop.candidate, (), workshop.folder)
    assert any(key.startswith("Convolution") for key in compiled.kernels)
    assert f"lacks {cause}" in compiled.notices[0]
    results = workshop.load(compiled.files).run(feeds)
    assert list(results) == ["r", "y"]
    for result, expected in zip(results.values(), onnxruntime.InferenceSession(graph).run(None, feeds), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-3, strict=True)


def test_a_graph_with_little_before_it_is_refused(workshop):
    with pytest.raises(EngineError, match="NonMaxSuppression"):
        workshop.build(detector(workshop, "NonMaxSuppression", side=4)[0])


def test_such_a_variant_ships_with_onnx_runtime_and_not_as_c(workshop, monkeypatch):
    monkeypatch.chdir(workshop.folder)
    graph, feeds = detector(workshop, "If")
    with pytest.warns(accelc.AccelcWarning, match="leaves that and what follows to ONNX Runtime"):
        accelc.compile(graph, target="cpu", engine="tvm", budget=0, out="artifact")
    assert accelc.load("artifact", strict=True).run(feeds)["y"].shape == (1, 16, 32, 32)
    assert "onnxruntime" in next(Path("artifact").rglob("requirements.txt")).read_text()
    assert "ONNX Runtime runs" in in_process("pack", "artifact", "--format", "c", status=2).stderr
