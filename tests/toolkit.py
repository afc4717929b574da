"""Small models and helpers that many tests share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner

import fork_server
from accelc.cli import app

ROOT = Path(__file__).parents[1]
ACCELC = [sys.executable, "-m", "accelc"]


def dense_weights(seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(64, 96)).astype(np.float32), random.normal(size=96).astype(np.float32)


def dense(x, seed=0):
    """What the model of `save_dense` computes."""
    weight, bias = dense_weights(seed)
    scores = x @ weight + bias
    return {"z": np.maximum(scores, 0), "a": scores}


def save_dense(path, seed=0, batch=2):
    weight, bias = dense_weights(seed)
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "weight", "bias"], ["a"]), helper.make_node("Relu", ["a"], ["z"])],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 64])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, 96]) for name in "za"],
        [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")],
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]), path)
    return Path(path)


def parsed(graph):
    """A model from a graph in ONNX's text form."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> graph {graph}')


def rows(count, seed=1):
    return np.random.default_rng(seed).normal(size=(count, 64)).astype(np.float32)


def assert_dense(outputs, x, seed=0):
    assert list(outputs) == ["z", "a"]
    for name, expected in dense(x, seed).items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-4)


def cli(*arguments, env=None, **options):
    if fork_server.folder and not (env or options):
        return fork_server.run([*ACCELC, *map(str, arguments)])
    return subprocess.run(
        [*ACCELC, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | (env or {}),
        **options,
    )


def edit_manifest(folder, change):
    path = Path(folder, "manifest.json")
    manifest = json.loads(path.read_bytes())
    change(manifest)
    path.write_text(json.dumps(manifest))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def wait_until(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.05)
    return result


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def in_process(*arguments, status=0):
    """A command, without the seconds that a process of its own takes to start."""
    result = CliRunner().invoke(app, [*map(str, arguments)])
    assert result.exit_code == status, (result.output, result.exception)
    return result
