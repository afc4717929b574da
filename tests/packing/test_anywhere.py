"""What was tuned goes on running on other processors and systems, and says so when it cannot."""

import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import accelc
from accelc.runtime import devices
from accelc.runtime.kernels import pool
from accelc.runtime.loading import load
from accelc.runtime.runner import RUNNERS
from accelc.runtime.runners import tvm
from shipped_models import assert_as_model, images
from target_options import program
from toolkit import edit_manifest

pytestmark = pytest.mark.xdist_group("shipped models")


def run_script(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=300, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done


def tuned_elsewhere(artifact, **facts):
    folder = Path(shutil.copytree(artifact, "elsewhere"))
    edit_manifest(folder, lambda manifest: [variant["tuned_on"].update(facts) for variant in manifest["variants"]])
    return folder


@pytest.mark.parametrize("threads", [None, 1, 3, 11])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_another_name_or_number_of_cores_keeps_the_kernels(convolutions, precision, threads):
    folder = tuned_elsewhere(convolutions.artifact, name="Another CPU", threads=1)
    with warnings.catch_warnings(action="error"):
        session = accelc.load(folder, precision=precision, threads=threads, strict=True)
    assert (session.engine, session.tuned, session.precision) == ("tvm", True, precision)
    feeds = {"x": images(1, seed=5)}
    assert_as_model(convolutions.model, feeds, session.run(feeds)["y"], 1e-4 if precision == "fp32" else 0.05)


def test_more_threads_get_more_tasks_and_the_default_follows_the_cores(convolutions, monkeypatch):
    seen, run = [], pool.Pool.run
    monkeypatch.setattr(
        pool.Pool, "run", lambda self, *given: seen.append((self.threads, given[0].tasks.sum())) or run(self, *given)
    )
    for cores in (1, 8):
        monkeypatch.setattr(devices, "usable_cores", lambda cores=cores: cores)
        accelc.load(convolutions.artifact, precision="fp32").run({"x": images(1)})
    (few, few_tasks), (many, many_tasks) = seen
    assert (few, many, many_tasks > few_tasks) == (1, 8, True)


@pytest.mark.parametrize("threads", [0, -1, 2.5, 10**6])
def test_a_number_of_threads_that_cannot_be_is_refused(dense_artifact, threads):
    with pytest.raises(accelc.AccelcError, match="number of threads cannot be"):
        accelc.load(dense_artifact, threads=threads)


def test_a_processor_without_the_instructions_keeps_the_precision_and_says_what_changed(convolutions, monkeypatch):
    monkeypatch.setattr(tvm, "cpu_device", lambda: devices.Device("Old", features=("linux-x86_64",), threads=2))
    with pytest.warns(
        accelc.AccelcWarning, match=r"ort in the place of tvm, with default settings, in int8.* lacks avx"
    ):
        session = accelc.load(convolutions.artifact, precision="int8")
    assert (session.engine, session.precision, session.tuned) == ("ort", "int8", False)
    with pytest.raises(accelc.AccelcError, match=r"cannot run here as it was tuned.* lacks avx"):
        accelc.load(convolutions.artifact, strict=True)


def test_without_a_fallback_the_error_names_all_that_the_processor_lacks(convolutions, monkeypatch):
    monkeypatch.setattr(tvm, "cpu_device", lambda: devices.Device("Old", features=("linux-x86_64",), threads=2))
    monkeypatch.setitem(RUNNERS, "ort", "absent_engine:Runner")
    with pytest.raises(accelc.AccelcError, match=r"(?s)lacks .*avx512f.*or else avx2.*absent_engine"):
        load(convolutions.artifact, precision="fp32")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_avx2_code_runs_on_an_emulated_haswell(convolutions, precision):
    np.savez("in.npz", x=images(1))
    command = [program("qemu-x86_64"), "-cpu", "Haswell", sys.executable, convolutions.artifact / "run.py", "--strict"]
    assert run_script(*command, "--precision", precision, "--inputs", "in.npz", "-o", "out.npz").stdout.startswith(
        "tvm"
    )
    assert_as_model(
        convolutions.model, {"x": images(1)}, np.load("out.npz")["y"], 1e-4 if precision == "fp32" else 0.05
    )


def test_the_kernels_run_in_windows_python(convolutions, text_model, windows_python):
    for compiled, feeds in ((convolutions, {"x": images(1)}), (text_model, {"input_ids": np.full((3, 17), 4)})):
        np.savez("in.npz", **feeds)
        options = ["--strict", "--threads", 3, "--precision", "fp32", "--inputs", "in.npz", "-o", "out.npz"]
        assert run_script(windows_python, compiled.artifact / "run.py", *options).stdout.startswith("tvm on cpu")
        assert_as_model(compiled.model, feeds, np.load("out.npz")["y"])


def test_sizes_outside_the_range_are_refused_with_the_range(text_model):
    session = accelc.load(text_model.artifact, strict=True)
    with pytest.raises(accelc.AccelcError, match=r"axis 'tokens' takes sizes 1\.\.40"):
        session.run({"input_ids": np.zeros((1, 41), np.int64)})


def test_tuning_for_some_threads_gives_every_engine_that_many(dense_artifact):
    (variant,) = accelc.tune(dense_artifact, engine="ort", threads=1, budget=0).new_variants
    assert (variant.tuned_on.threads, variant.settings["threads"]) == (1, 1)
