"""Compiled graphs load with little installed, and are safe to call."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accelc.runtime.errors import EngineError, InputError


@pytest.fixture
def dense(workshop):
    weights = workshop.floats(64, 200)
    graph = workshop.graph("p = MatMul(x, w) y = Relu(p)", {"x": workshop.floats(90, 64)}, {"w": weights})
    return workshop.build(graph), lambda x: np.maximum(x @ weights, 0)


def run_without_tools(script, folder):
    environment = os.environ | {"PATH": "", "CXX": "no-such-compiler", "CC": "no-such-compiler"}
    command = [sys.executable, "-c", f"import sys; from pathlib import Path; folder = Path(sys.argv[1])\n{script}"]
    done = subprocess.run([*command, str(folder)], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_building_and_running_need_no_compiler_and_import_no_framework(workshop):
    workshop.graph("s = Sin(x) y = Relu(s)", {"x": workshop.floats(4)})
    build = """
from dataclasses import replace
from accelc.engines.tvm.engine import TvmEngine
from accelc.runtime.devices import cpu_device
space = TvmEngine().space(replace(TvmEngine.routes[0], device=cpu_device()), {})
print("tvm" in sys.modules)
space.compiler.build(folder / "graph.onnx", space.default, [], folder)
print("torch" in sys.modules)"""
    assert run_without_tools(build, workshop.folder) == ["False", "False"]
    run = """
import numpy as np
from accelc.runtime.runner import Plan, runner_class
files = {"library": "kernels.zip", "weights": "constants.bin"}
runner = runner_class("tvm", "llvm")(folder, Plan("tvm", "llvm", "", settings={"threads": 2}, files=files))
print(*runner.run({"x": np.float32([-1, 0, 1, 2])})["y"].round(2), *({"torch", "tvm", "onnx"} & set(sys.modules)))"""
    assert run_without_tools(run, workshop.folder) == ["0.0", "0.0", "0.84", "0.91"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_busy_daemon_thread_holds_up_neither_a_forked_child_nor_the_exit(workshop, dense):
    script = """
import os, threading, time
import numpy as np
from accelc.runtime.functions import Guarded
from accelc.runtime.runner import Plan
files = {"library": "kernels.zip", "weights": "constants.bin"}
runner = Guarded(folder, Plan("tvm", "llvm", "", settings={"threads": 2}, files=files))
feeds = {"x": np.ones((90, 64), np.float32)}
expected = runner.run(feeds)["y"]
def serve():
    while True:
        runner.run(feeds)
threading.Thread(target=serve, daemon=True).start()
time.sleep(0.05)
if os.fork() == 0:
    print((runner.run(feeds)["y"] == expected).all(), threading.active_count(), flush=True)
    os._exit(0)
os.wait()"""
    assert run_without_tools(script, workshop.folder) == ["True", "2"]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_calls_from_many_threads_each_get_their_own_results(workshop, dense, threads):
    files, expected = dense
    runner, inputs = workshop.load(files, threads), [workshop.floats(90, 64) for _ in range(60)]
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda x: runner.run({"x": x})["y"], inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result, expected(x), atol=1e-4)


def test_buffers_on_the_device_are_copies(workshop, dense):
    files, expected = dense
    runner, x = workshop.load(files), workshop.floats(90, 64)
    wanted, uploaded = expected(x), runner.upload(x)
    x.fill(0)
    first = runner.run_on_device({"x": uploaded})["y"]
    runner.run({"x": x})
    np.testing.assert_allclose(runner.download(first), wanted, atol=1e-4)


def test_a_buffer_keeps_its_values_while_later_ones_come_and_go(workshop):
    runner = workshop.load(workshop.build(workshop.graph("y = Add(x, x)", {"x": workshop.floats(9)})))
    kept = latest = runner.run_on_device({"x": runner.upload(np.ones(9, np.float32))})["y"]
    for _ in range(5):
        latest = runner.run_on_device({"x": latest})["y"]
    assert [runner.download(buffer)[0] for buffer in (kept, latest)] == [2, 64]


def test_inputs_may_lie_at_any_address_and_are_left_as_they_were(workshop):
    memory = workshop.floats(64 * 64 + 3)
    memory.flags.writeable = False
    graph = workshop.graph("s = Sign(x) p = MatMul(x, x) y = Add(s, p)", {"x": workshop.floats(64, 64)})
    files = workshop.build(graph)
    for start in range(3):
        workshop.compare(graph, files, {"x": memory[start : start + 64 * 64].reshape(64, 64)})


@pytest.mark.parametrize("x", [np.zeros((9, 64), np.float32), np.zeros((90, 64), np.int8)])
def test_an_input_of_another_size_never_reaches_native_code(workshop, dense, x):
    with pytest.raises(InputError, match=r"'x' has the wrong \w+: expected (float32|\[90, 64\])"):
        workshop.load(dense[0]).run({"x": x})


@pytest.mark.parametrize("ending", ["close", "forget"])
def test_helper_threads_end_with_their_runner(workshop, dense, ending):
    before = set(threading.enumerate())
    runner = workshop.load(dense[0], threads=3)
    runner.run({"x": workshop.floats(90, 64)})
    helpers = set(threading.enumerate()) - before
    if ending == "close":
        runner.close()
    else:
        del runner
    assert [helper.is_alive() for helper in helpers] == [False, False]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("stray", [50, -51, 2**31 - 1])
def test_an_index_out_of_range_is_an_error_and_the_next_call_works(workshop, dtype, stray):
    table, good = workshop.floats(50, 8), np.array([[0, 49, -50, -1]], dtype)
    runner = workshop.load(workshop.build(workshop.graph("y = Gather(table, ids)", {"ids": good}, {"table": table})))
    with pytest.raises(InputError, match=rf"(?s)Gather was given the index {stray}.*-50\.\.49"):
        runner.run({"ids": np.array([[0, stray, 1, 2]], dtype)})
    np.testing.assert_array_equal(runner.run({"ids": good})["y"], table[good])


@pytest.mark.parametrize("call", ["GatherND(x, i)", "GatherElements<axis=1>(x, i)", "ScatterND(x, i, new)"])
def test_other_operators_check_their_indices_too(workshop, call):
    feeds = {"x": workshop.floats(3, 9), "i": np.array([[2, 8], [-1, 0], [0, -2]]), "new": workshop.floats(3)}
    graph = workshop.graph(f"y = {call}", feeds)
    files = workshop.build(graph)
    workshop.compare(graph, files, feeds)
    feeds["i"][0, 1] = 9
    with pytest.raises(InputError, match="index 9, for an axis of size 9"):
        workshop.load(files).run(feeds)


@pytest.mark.parametrize("role", ["library", "weights"])
def test_a_file_that_is_cut_short_is_named(workshop, dense, role):
    files, _ = dense
    files[role].write_bytes(files[role].read_bytes()[:-100])
    with pytest.raises(EngineError, match=files[role].name):
        workshop.load(files)
