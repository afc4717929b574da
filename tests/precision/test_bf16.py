import json
from dataclasses import replace

import numpy as np
import pytest

import accelc
from accelc.precision.accuracy import bound_for
from accelc.precision.reduce import reduce
from accelc.runtime.devices import BF16, cpu_device, cpu_features
from toolkit import in_process

random = np.random.default_rng(0)
DENSE = "g (float[8, 64] x) => (float[8, 6] y) { h = MatMul(x, a) r = Tanh(h) y = MatMul(r, b) }"
WEIGHTS = {"a": random.standard_normal((64, 512)) / 8, "b": random.standard_normal((512, 6))}


def test_a_product_that_needs_its_digits_goes_back_to_fp32(export_of, tmp_path):
    text = """g (float[8, 64] x) => (float[8, 6] y) {
        raised = Add(x, k)
        [cancels] h = MatMul(raised, a)
        r = Tanh(h)
        y = MatMul(r, b)
    }"""
    export = export_of(text, WEIGHTS | {"a": WEIGHTS["a"] - WEIGHTS["a"].mean(0), "k": 200}, random.random((3, 8, 64)))
    narrowing = reduce(export, "bf16", bound_for("bf16", None), None, tmp_path / "reduced", 120).narrowing
    assert (narrowing.narrow_layers, narrowing.float_layers) == (1, ("cancels",))


@pytest.mark.skipif(BF16 not in cpu_features(), reason="this processor has no AVX-512 BF16")
@pytest.mark.parametrize("engine", ["tvm", "openvino"])
def test_a_variant_rounds_here_and_gives_way_to_fp32_on_other_processors(export_of, engine, tmp_path, monkeypatch):
    (sample,) = export_of(DENSE, WEIGHTS, random.standard_normal((1, 8, 64))).samples
    options = {"target": "cpu", "engine": engine, "budget": 0, "out": tmp_path / "artifact", "logs": tmp_path / "logs"}
    artifact = accelc.compile(tmp_path / "model.onnx", precision="bfloat16", **options)
    session = accelc.load(artifact.path, precision="bf16", strict=True)
    error = np.abs(session.run(sample.inputs)["y"] - sample.outputs["y"]).max() / np.abs(sample.outputs["y"]).max()
    assert 3e-4 < error < 2e-2
    assert json.loads(in_process("verify", artifact.path, "--json").stdout)

    older = replace(cpu_device(), features=tuple(name for name in cpu_features() if name != BF16))
    monkeypatch.setattr("accelc.runtime.loading.Host.devices", lambda *_: [older])
    with pytest.raises(accelc.UnavailableError, match="lacks avx512bf16"):
        accelc.load(artifact.path, precision="bf16")
    assert accelc.load(artifact.path, precision="fp32").tuned


def test_a_gpu_gets_no_variant_that_would_only_pass_for_bf16(export_of):
    export_of(DENSE, WEIGHTS, random.standard_normal((1, 8, 64)))
    with pytest.warns(accelc.AccelcWarning) as notices:
        artifact = accelc.compile("model.onnx", target="dml", engine="ort", precision="bf16", budget=0)
    assert [variant.precision for variant in artifact.variants] == ["fp32"]
    assert any("No competing engine of dml gains from bf16" in str(notice.message) for notice in notices)
