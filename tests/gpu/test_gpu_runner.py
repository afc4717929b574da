"""The runner of GPU kernels, on compiled graphs."""

import gc
import subprocess
import sys
import weakref
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from accelc.runtime.errors import EngineError, InputError, UnavailableError
from accelc.runtime.functions import Resident
from accelc.runtime.kernels.files import write_library
from accelc.runtime.launchers import launcher_class
from accelc.runtime.runners import tvm_gpu
from workshops import GpuWorkshop

on_both = pytest.mark.parametrize("workshop", ["vulkan", "opencl"], indirect=True)
X = np.arange(9, dtype=np.float32)


@pytest.fixture
def workshop(tmp_path, request):
    return GpuWorkshop(tmp_path, provider=getattr(request, "param", "vulkan"))


@pytest.fixture
def affine(workshop):
    """The files of a graph that gives 2x + X."""
    return workshop.build(workshop.graph("d = Add(x, x) y = Add(d, bias)", {"x": X}, {"bias": X}))


@pytest.fixture
def calls(workshop, monkeypatch):
    """How often each of the launcher's methods is called."""
    counts, launcher = Counter(), launcher_class(workshop.provider)
    for name in ("allocate", "write", "read", "record"):

        def counted(*arguments, name=name, method=getattr(launcher, name)):  # noqa: B008
            counts[name] += 1
            return method(*arguments)

        monkeypatch.setattr(launcher, name, counted)
    return counts


def opening_as(workshop, monkeypatch, change):
    """Lets `change` alter each launcher that is opened."""
    launcher = launcher_class(workshop.provider)
    original = launcher.__init__
    monkeypatch.setattr(launcher, "__init__", lambda self, *arguments: original(self, *arguments) or change(self))


@on_both
def test_a_loop_stays_on_the_device_and_never_gets_far_ahead_of_it(workshop, calls):
    runner = workshop.load(workshop.build(workshop.graph("y = Add(x, bias)", {"x": X}, {"bias": X})))
    kept = latest = runner.run_on_device({"x": runner.upload(X)})["y"]
    for steps in (4, 3 * tvm_gpu._RUNS_AHEAD):
        calls.clear()
        for _ in range(steps):
            latest = runner.run_on_device({"x": latest})["y"]
    assert calls == {"read": 3}
    np.testing.assert_array_equal(runner.download(kept), 2 * X)
    np.testing.assert_array_equal(runner.download(latest), (6 + steps) * X)


def test_calls_from_the_host_record_and_allocate_only_once(workshop, affine, calls):
    runner = workshop.load(affine)
    first = runner.run({"x": X})["y"]
    calls.clear()
    for scale in range(10):
        np.testing.assert_array_equal(runner.run({"x": scale * X})["y"], (2 * scale + 1) * X)
    assert calls == {"write": 10, "read": 10}
    np.testing.assert_array_equal(first, 3 * X)


def test_training_records_only_at_first_and_a_step_that_is_not_finite_leaves_the_state(workshop, calls):
    state = {"w": workshop.floats(9), "m": workshop.floats(9), "big": workshop.floats(300)}
    body = 'loss = Sub(w, x) "next/m" = Add(m, loss) "next/w" = Add(w, x) "next/big" = Neg(big)'
    graph = workshop.graph(body, state | {"x": X}, outputs="next/w loss next/big next/m")
    trainer = Resident(workshop.load(workshop.build(graph)))
    trainer.put(state)
    for step in range(31):
        if step == 6:
            assert calls["record"] <= 4
            calls.clear()
        x = workshop.floats(9)
        np.testing.assert_array_equal(trainer.run({"x": x})["loss"], loss := state["w"] - x)
        state = {"w": state["w"] + x, "m": state["m"] + loss, "big": -state["big"]}
    assert calls == {"write": 25, "read": 25}
    assert np.isinf(trainer.run({"x": np.full_like(X, np.inf)})["loss"]).all()
    np.testing.assert_equal(trainer.get(state), state)


def test_old_recordings_are_dropped(workshop, affine):
    runner = workshop.load(affine)
    outputs = [runner.run_on_device({"x": runner.upload(X * scale)})["y"] for scale in range(40)]
    assert len(runner._recordings) == tvm_gpu._RECORDINGS
    assert [runner.download(output)[1] for output in outputs] == list(range(1, 81, 2))


@on_both
def test_calls_from_many_threads_each_get_their_own_results(workshop, affine):
    runner = workshop.load(affine)

    def call(scale):
        if scale % 2:
            return runner.run({"x": scale * X})["y"]
        return runner.download(runner.run_on_device({"x": runner.upload(scale * X)})["y"])

    with ThreadPoolExecutor(4) as callers:
        np.testing.assert_array_equal(list(callers.map(call, range(80))), np.outer(range(1, 161, 2), X))


@on_both
def test_inputs_and_outputs_of_every_type_and_of_odd_sizes_arrive_whole(workshop):
    feeds = {
        "halves": np.float16([0.5, -3, 1000]),
        "flags": np.array([True, False, False, True, True]),
        "longs": np.int64([[2**31 - 1, -(2**31) + 1, 7]]),
        "bytes": np.uint8([0, 255, 3, 128, 1, 2, 200]),
        "scalar": np.array(2.5, np.float32),
        "half": np.array(1.5, np.float16),
    }
    body = """a = Neg(halves) b = Not(flags) c = Gather<axis=1>(longs, order) d = Gather(bytes, order)
        e = Neg(scalar) f = Neg(half)"""
    order = np.array([2, 0, 1, 1, 0])
    graph = workshop.graph(body, feeds, {"order": order}, "a b c d e f")
    halves, flags, longs, bytes_, scalar, half = feeds.values()
    expected = -halves, ~flags, longs[:, order], bytes_[order], -scalar, -half
    results = workshop.load(workshop.build(graph)).run(feeds)
    assert list(results) == list("abcdef")
    for result, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@on_both
def test_buffers_are_copies_even_of_strided_and_empty_arrays(workshop, affine):
    runner = workshop.load(affine)
    for array in (workshop.floats(5, 3).T, np.ones((0, 3), np.float32), np.ones(7, np.float16)[::2]):
        wanted, buffer = array.copy(), runner.upload(array)
        array.fill(0)
        np.testing.assert_array_equal(runner.download(buffer), wanted, strict=True)


@pytest.mark.parametrize("x", [X[:8], X.reshape(3, 3), X.astype(np.int32), X.astype(np.float64)])
def test_an_input_of_another_shape_or_type_never_reaches_a_kernel(workshop, affine, x):
    with pytest.raises(InputError, match=r"'x' has the wrong (shape: expected \[9\]|type: expected float32)"):
        workshop.load(affine).run({"x": x})


def test_a_buffer_of_another_runner_is_refused(workshop, affine):
    runner, other = workshop.load(affine), workshop.load(affine)
    runner.run({"x": X})
    foreign = other.upload(-X)
    for use in (lambda: runner.run_on_device({"x": foreign}), lambda: runner.download(foreign)):
        with pytest.raises(InputError, match="another model"):
            use()


@on_both
def test_an_index_out_of_range_is_an_error_and_the_next_call_works(workshop):
    table, good = workshop.floats(50, 8), np.array([[0, 49, -50, -1]])
    runner = workshop.load(workshop.build(workshop.graph("y = Gather(table, ids)", {"ids": good}, {"table": table})))
    for stray in (50, -51, 2**31 - 1):
        with pytest.raises(InputError, match=rf"(?s)Gather was given the index {stray}.*-50\.\.49"):
            runner.run({"ids": np.array([[0, stray, 1, 2]])})
        np.testing.assert_array_equal(runner.run({"ids": good})["y"], table[good])
    with pytest.raises(InputError, match="'ids' holds integers beyond 32 bits"):
        runner.run({"ids": good + 2**32})


@pytest.mark.parametrize("array", [np.int64([2**31]), np.uint32([2**31]), np.uint64([2**40])])
def test_integers_that_would_be_cut_short_are_refused(workshop, affine, array):
    with pytest.raises(InputError, match="holds integers beyond"):
        workshop.load(affine).upload(array)


def test_weights_may_take_several_memories(workshop, calls, monkeypatch):
    constants = {name: workshop.floats(100) for name in "abc"}
    feeds = {"x": workshop.floats(100)}
    graph = workshop.graph("p = Add(x, a) q = Mul(p, b) y = Sub(q, c)", feeds, constants)
    files = workshop.build(graph)
    workshop.load(files)
    together = calls.pop("write")
    monkeypatch.setattr(tvm_gpu, "_WEIGHTS_IN_A_MEMORY", 1024)
    workshop.load(files)
    assert (together, calls["write"]) == (1, 2)
    workshop.compare(graph, files, feeds)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: setattr(it, "device", replace(it.device, memory=3 * 2**20)), r"needs 4 MiB, and .* has 3\."),
        (lambda it: setattr(it, "largest_memory", 2**20), r"needs 2 MiB in one piece, and .* gives 1\."),
    ],
)
def test_a_model_too_large_for_the_card_is_refused(workshop, monkeypatch, change, cause):
    files = workshop.build(workshop.graph("y = Neg(x)", {"x": np.zeros(2**19, np.float32)}))
    opening_as(workshop, monkeypatch, change)
    with pytest.raises(EngineError, match=cause):
        workshop.load(files)


@pytest.mark.parametrize(
    ("lack", "cause"),
    [({"half": False}, "cannot run kernels in fp16"), ({"architecture": "gfx1100"}, "are for wgsl, and .* is gfx1100")],
)
def test_a_card_that_cannot_run_the_kernels_is_unavailable(workshop, monkeypatch, lack, cause):
    files = workshop.build(workshop.graph("y = Neg(x)", {"x": np.zeros(4, np.float16)}))
    device = replace(workshop.device, gpu=replace(workshop.device.gpu, **lack))
    opening_as(workshop, monkeypatch, lambda it: setattr(it, "device", device))
    with pytest.raises(UnavailableError, match=cause):
        workshop.load(files)


@on_both
def test_closing_frees_the_device_and_later_calls_are_errors(workshop, affine):
    runner = workshop.load(affine)
    output, launcher = runner.run_on_device({"x": runner.upload(X)})["y"], weakref.ref(runner._launcher)
    runner.close()
    runner.close()
    gc.collect()
    assert launcher() is None
    for call, argument in (runner.run, {"x": X}), (runner.upload, X), (runner.download, output):
        with pytest.raises(EngineError, match="closed"):
            call(argument)


def test_a_profile_times_each_layer_in_each_run(workshop):
    feeds = {"x": workshop.floats(5, 5)}
    runner = workshop.load(workshop.build(workshop.graph("p = MatMul(x, x) y = MatMul(p, x)", feeds)))
    layers = runner.profile(feeds, 3)
    assert [(names, len(seconds), min(seconds) > 0) for names, seconds in layers] == [
        (["p"], 3, True),
        (["y"], 3, True),
    ]


def test_damaged_files_are_named(workshop, affine):
    library, weights = affine["library"], affine["weights"]
    whole = {path: path.read_bytes() for path in (library, weights)}
    with zipfile.ZipFile(library) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        start = 30 + len(archive.namelist()[0])  # of the first member's compressed bytes
    layout = "wgsl/layout.json"
    damages = [
        (weights, lambda: weights.write_bytes(whole[weights][:-4])),
        (library, lambda: library.write_bytes(whole[library][:-100])),
        (library, lambda: library.write_bytes(whole[library][:start] + b"\xff" + whole[library][start + 1 :])),
        (library, lambda: write_library(library, {layout: members[layout]})),
        (library, lambda: write_library(library, members | {layout: members[layout][:-9]})),
        (library, lambda: write_library(library, members | {layout: b'{"format_version": 1}'})),
        (library, lambda: write_library(library, members | {layout: b'{"format_version": 2}'})),
        (library, lambda: write_library(library, {})),
    ]
    for path, damage in damages:
        damage()
        with pytest.raises(EngineError, match=path.name):
            workshop.load(affine)
        path.write_bytes(whole[path])


@on_both
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_it_needs_no_framework_refuses_a_forked_child_and_lets_python_end_amid_work(workshop, affine):
    script = f"""
import os, sys, threading
from pathlib import Path
import numpy as np
from accelc.runtime.errors import EngineError
from accelc.runtime.runner import Plan, runner_class
plan = {workshop.plan(affine)!r}
runner, feeds = runner_class("tvm", plan.provider)(Path(sys.argv[1]), plan), dict(x=np.ones(9, np.float32))
print(runner.run(feeds)["y"][8], *set(["torch", "tvm", "onnx", "onnxruntime"]) & set(sys.modules), flush=True)
def serve():
    while True:
        runner.run(feeds)
threading.Thread(target=serve, daemon=True).start()
if os.fork() == 0:
    try:
        runner.run(feeds)
    except EngineError as error:
        print(error.hint, flush=True)
    sys.exit()
print(os.wait()[1])"""
    done = subprocess.run([sys.executable, "-c", script, workshop.folder], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.splitlines()) == (0, ["10.0", "Load it after the fork.", "0"]), done.stderr
