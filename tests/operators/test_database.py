"""A seeded slice of PyTorch's operator tests on each CPU engine. `python -m benchmarks.operators` runs them all."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
SLICE = 8
REFUSED = {"nn.functional.ctc_loss"}
REFUSED_BY_TVM = {"nn.functional.embedding"}  # with `max_norm`, whose shapes depend on the data


def test_a_slice_is_right_or_refused_by_name_on_every_engine(tmp_path):
    command = [sys.executable, "-m", "benchmarks.operators", tmp_path, "--slice", str(SLICE), "--seed", "0"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for engine in ("ort", "openvino", "tvm"):
        records = {path.stem: json.loads(path.read_bytes()) for path in (tmp_path / "results" / engine).iterdir()}
        not_right = {name for name, record in records.items() if record["outcome"]["status"] != "right"}
        assert len(records) == SLICE - 1  # one draws random numbers
        assert not_right == REFUSED | (REFUSED_BY_TVM if engine == "tvm" else set()), finished.stdout


@pytest.mark.parametrize(
    ("actual", "status"),
    [
        (np.float32([-20, 1e6 + 1, np.nan]), "right"),
        (np.float32([-np.inf, 1e6, np.nan]), "wrong"),
        (np.float32([-20.1, 1e6, np.nan]), "wrong"),
        (np.float32([-20, 1e6, 0]), "wrong"),
        (np.float32([[-20, 1e6, np.nan]]), "wrong"),
        (np.float64([-20, 1e6, np.nan]), "wrong"),
    ],
)
def test_each_element_is_judged_by_its_own_size_and_a_result_by_its_shape_and_type(monkeypatch, actual, status):
    monkeypatch.syspath_prepend(ROOT)
    wanted = np.float32([-20, 1e6, np.nan])
    expected = import_module("benchmarks.operators.records").Expected("x", wanted, np.float64(wanted), True, (wanted,))
    assert expected.judge(actual).status == status
