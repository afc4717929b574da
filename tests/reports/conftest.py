import json
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from accelc.bench.results import Results, Row, results_document
from accelc.cli import app
from accelc.runtime.manifest import Ratio
from accelc.support.machine import Machine

DESKTOP = Machine("d35c70b", "Ryzen 7", 8, "Windows 11", "3.11.9")


@pytest.fixture
def invoke():
    return lambda *arguments: CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def _timed(batch, framework_ms, gpu_ms, **changes):
    def row(milliseconds, **own):
        speedup = framework_ms / milliseconds
        return Row(
            status="ok", model="net", mode="infer", batch=batch, precision="fp32", machine=DESKTOP,
            shapes={"x": (batch, 8)}, median_ms=milliseconds, p99_ms=2 * milliseconds, noise=0.02,
            samples_per_second=1000 * batch / milliseconds, over_framework=Ratio(speedup, 0.9 * speedup, 1.1 * speedup),
            flops=batch * 10**7, bytes=10**6, gflops=10 * batch / milliseconds, peak_gigabytes_per_second=100, **own,
        )  # fmt: skip

    framework = row(
        framework_ms, engine="PyTorch", provider="cpu", label="source", role="framework", target="cpu",
        device="Ryzen 7", versions={"PyTorch": "2.14"}, peak_gflops=500,
    )  # fmt: skip
    gpu = row(
        gpu_ms, engine="ort", provider="dml", label="default", target="dml", device="Radeon", driver="21.5.2",
        versions={"onnxruntime-directml": "1.24"}, peak_gflops=9000, published_gflops=23000,
    )  # fmt: skip
    return [framework, replace(gpu, over_cpu=gpu.over_framework, **changes)]


@pytest.fixture
def timed():
    """Made-up rows: a framework on the CPU, and a GPU, whose row takes any other fields."""
    return _timed


@pytest.fixture
def save():
    def save(name, rows, **more):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(json.dumps(results_document(Results(DESKTOP, tuple(rows), **more)), indent=2))
        return name

    return save
