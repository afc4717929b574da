"""What DirectML's sessions share on Windows, where they all get one Direct3D device. Wine is made to do the same."""

import shutil
from pathlib import Path

import pytest

from accelc.conformance.cases import Case

# DirectML takes scratch memory for a softmax.
MODEL = Case.parse("(float[2, 8] x, float[8, 8] w) => (float[2, 8] y) { z = MatMul(x, w) y = Softmax(z) }", opset=17)
SCRIPT = """
import json, threading, weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import one_direct3d_device
from accelc.runtime.runner import Plan
from accelc.runtime.runners.ort import OrtRunner
from accelc.runtime.runners.providers.dml import DirectMl

one_direct3d_device.install()
random, found = np.random.default_rng(0), {}
weight = random.normal(size=(8, 8)).astype(np.float32)
inputs = random.normal(size=(100, 2, 8)).astype(np.float32)


def load(**settings):
    return OrtRunner(Path.cwd(), Plan("ort", "dml", "model.onnx", settings=settings))


def expected(x):
    return np.exp(x @ weight) / np.exp(x @ weight).sum(-1, keepdims=True)


def is_right(runner, count=3):
    outputs = [runner.run({"x": x, "w": weight})["y"] for x in inputs[:count]]
    return np.allclose(outputs, expected(inputs[:count]), atol=1e-3)


def on_device(runner, x):
    return runner.run_on_device({"x": x, "w": runner.upload(weight)})["y"]


first, second = load(), load(graph_fusion=False)
with ThreadPoolExecutor(2) as pool:
    found["side by side"] = all(pool.map(is_right, (first, second), (100, 100)))

buffer = on_device(second, on_device(first, first.upload(inputs[0])))
found["one reads another's buffer"] = np.allclose(first.download(buffer), expected(expected(inputs[0])), atol=1e-3)

load().close()
found["after a newer one is closed"] = is_right(first)
load()
found["after a newer one is dropped"] = is_right(first)

dropped, watched = [second, buffer], [weakref.ref(second._session), weakref.ref(buffer._get_c_value())]
del second, buffer
with DirectMl.turn:
    (thread := threading.Thread(target=dropped.clear)).start()
    thread.join()
    found["nothing is freed amid another's turn"] = all(each() is not None for each in watched)
found["but after it"] = all(each() is None for each in watched)

found["graph capture"] = is_right(captured := load(graph_capture=True))
captured.close()
print(json.dumps(found))
"""


@pytest.mark.xdist_group("on_windows")
def test_sessions_on_one_device_take_turns_and_outlive_each_other(on_windows):
    MODEL.save("model.onnx")
    shutil.copy(Path(__file__).parents[1] / "one_direct3d_device.py", ".")
    found = on_windows("-c", SCRIPT)
    assert (len(found), [name for name, holds in found.items() if not holds]) == (7, [])
