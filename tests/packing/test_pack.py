"""Zips and wheels, used as those who receive them would."""

import base64
import codecs
import csv
import hashlib
import json
import os
import shutil
import subprocess
import zipfile
from email import message_from_bytes
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import accelc
from accelc.artifact import wheels
from accelc.runtime import standalone
from accelc.targets.registry import TARGETS
from target_options import installed
from toolkit import assert_dense, dense, rows, save_dense

SHARED_BY_THREADS = """
import importlib.util, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np, psutil, dense

assert not any(map(importlib.util.find_spec, ["accelc", "torch", "tensorflow", "onnx"]))
warnings.simplefilter("error")
session = dense.load()
assert (session.engine, session.tuned) == (sys.argv[1], True)
given = dict(np.load("given.npz"))
together = threading.Barrier(8)

def work(thread, calls):
    together.wait()
    own = slice(2 * thread, 2 * thread + 2)
    results = (session.run({"x": given["x"][own]})["z"] for _ in range(calls))
    return all(np.abs(result - given["z"][own]).max() < 1e-4 for result in results)

with ThreadPoolExecutor(8) as pool:
    assert all(pool.map(work, range(8), [100] * 8))
    before = psutil.Process().memory_info().rss
    assert all(pool.map(work, range(8), [1250] * 8))
    print(psutil.Process().memory_info().rss - before)
"""


def names_in(path):
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def unpack(path, folder="unpacked"):
    shutil.unpack_archive(path, folder, "zip")
    return Path(folder)


@pytest.mark.parametrize("kind", ["zip", "wheel"])
def test_the_same_artifact_gives_the_same_bytes_even_after_git_on_windows(invoke, dense_artifact, kind):
    copy = shutil.copytree(dense_artifact, "elsewhere é")
    for path in Path(copy).rglob("*.*"):
        if path.suffix in (".py", ".txt", ".json"):
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
        path.chmod(0o700)
        os.utime(path, (0, 0))
    Path(copy, "notes.txt").write_text("not part of it")
    first, second = (
        json.loads(invoke("pack", source, "--format", kind, "-o", out, "--json").stdout)
        for source, out in ((dense_artifact, "a"), (copy, "b"))
    )
    assert Path(first["path"]).read_bytes() == Path(second["path"]).read_bytes()
    assert first["sha256"] == hashlib.sha256(Path(first["path"]).read_bytes()).hexdigest()


def test_a_pack_holds_the_chosen_targets_and_shared_weights_once(invoke, two_targets):
    cpu, dml = json.loads((two_targets / "manifest.json").read_text())["variants"]
    invoke("pack", two_targets, "-o", "both.zip")
    invoke("pack", "both.zip", "-t", "CPU", "-o", "cpu.zip")
    assert sum(name.startswith("weights/") for name in names_in("both.zip")) == 1
    assert set(names_in("both.zip")) - set(names_in("cpu.zip")) == {
        *set(dml["needs"]) - set(cpu["needs"]),
        dml["graph"],
        f"variants/{dml['name']}/requirements.txt",
    }
    assert json.loads(invoke("inspect", "cpu.zip", "--json").stdout)["variants"] == [cpu]


def test_the_unpacked_zip_runs_with_only_numpy_and_its_engine(invoke, dense_artifact, bare_python):
    invoke("pack", dense_artifact, "-o", "net.zip")
    command = [bare_python("numpy", "onnxruntime"), "-E", unpack("net.zip", "模型 é") / "run.py", "-o", "out.npz"]
    np.savez("in.npz", x=rows(5).astype(np.float64))
    subprocess.run([*command, "--inputs", "in.npz"], check=True)
    assert_dense(dict(np.load("out.npz")), rows(5))
    np.savez("wrong.npz", x=np.zeros((2, 7), np.float32))
    refused = subprocess.run([*command, "--inputs", "wrong.npz"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "expected [2, 64]" in refused.stderr
    assert_dense(dict(np.load("out.npz")), rows(5))


@pytest.mark.parametrize(
    ("engine", "packages"),
    [("ort", ["onnxruntime"]), ("tvm", [])],
)
def test_eight_threads_share_a_wheel_s_model_and_memory_stays_flat(
    invoke, dense_artifact, bare_python, engine, packages
):
    if engine != "ort":
        accelc.tune(dense_artifact, engine=engine, budget=0)
    wheel = json.loads(invoke("pack", dense_artifact, "--format", "wheel", "--json").stdout)["path"]
    python = bare_python("numpy", "psutil", *packages, wheel=wheel)
    shutil.rmtree(dense_artifact)
    np.savez("given.npz", x=rows(16), z=dense(rows(16))["z"])
    grown = subprocess.check_output([python, "-I", "-c", SHARED_BY_THREADS, engine])
    assert int(grown) < 1_000_000  # the outputs alone, if they were kept, would take 15 MB


@pytest.mark.parametrize(
    ("target", "launcher", "its_needs"), [("webgpu", ["wgpu"], ["cffi", "pycparser"]), ("opencl", [], [])]
)
def test_our_gpu_kernels_run_with_only_numpy_and_their_launcher(invoke, bare_python, target, launcher, its_needs):
    installed("lavapipe")
    artifact = accelc.compile(save_dense("dense.onnx"), target=target, engine="tvm", budget=0)
    wheel = json.loads(invoke("pack", artifact.path, "--format", "wheel", "--json").stdout)["path"]
    invoke("pack", artifact.path, "-o", "net.zip")
    python = bare_python("numpy", *launcher, *its_needs, wheel=wheel)
    shutil.rmtree(artifact)
    wanted = ["numpy>=2", *(f"{name}=={metadata.version(name)}" for name in launcher), "onnxruntime"]
    assert next(unpack("net.zip").glob("variants/*/requirements.txt")).read_text().split() == wanted
    assert metadata.PathDistribution(next(python.parents[1].rglob("dense-*.dist-info"))).requires == wanted

    np.savez("in.npz", x=rows(2))
    command = [python, "-E", "-s", "unpacked/run.py", "--inputs", "in.npz", "-o", "out.npz"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.startswith(f"tvm on {target}"), "untuned" in done.stderr) == (True, False), done.stderr
    assert_dense(dict(np.load("out.npz")), rows(2))
    program = "import dense, numpy; numpy.savez('wheel.npz', **dense.load().run(dict(numpy.load('in.npz'))))"
    subprocess.run([python, "-I", "-W", "error", "-c", program], check=True)
    assert_dense(dict(np.load("wheel.npz")), rows(2))


def test_the_dml_variant_of_a_zip_runs_under_windows_python(invoke, two_targets):
    invoke("pack", two_targets, "-t", "dml", "-o", "net.zip")
    unpack("net.zip")
    np.savez("in.npz", x=rows(2))
    command = [installed("windows/python"), "unpacked/run.py", "--inputs", "in.npz", "-o", "out.npz"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, stdin=subprocess.DEVNULL)
    assert "ort on dml" in done.stdout, done.stderr
    assert_dense(dict(np.load("out.npz")), rows(2))


def test_a_wheel_has_a_true_record_and_one_engine_for_each_system(invoke, two_targets):
    invoke("pack", two_targets, "--format", "wheel", "--name", "My-Net", "--version", "2.1")
    with zipfile.ZipFile("dist/my_net-2.1-py3-none-any.whl") as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    record = list(csv.reader(files["my_net-2.1.dist-info/RECORD"].decode().splitlines()))
    assert [name for name, _, _ in record] == list(files)
    for name, digest, size in record[:-1]:
        assert base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=") == hashlib.sha256(files[name]).digest()
        assert int(size) == len(files[name])
    required = [*map(Requirement, message_from_bytes(files["my_net-2.1.dist-info/METADATA"]).get_all("Requires-Dist"))]
    for system, engine in (("win32", "onnxruntime-directml"), ("linux", "onnxruntime")):
        wanted = {item.name for item in required if not item.marker or item.marker.evaluate({"sys_platform": system})}
        assert wanted == {"numpy", engine}


def test_builds_that_would_overwrite_each_other_become_extras():
    lines, extras = wheels._dependencies({"cpu": {"onnxruntime": "==1"}, "cuda": {"onnxruntime-gpu": ""}})
    assert extras == ("cpu", "cuda")
    assert lines[1:] == ['onnxruntime==1; extra == "cpu"', 'onnxruntime-gpu; extra == "cuda"']


@pytest.mark.parametrize(
    ("model", "name"), [("keras-mlp", "keras_mlp"), ("3d", "model_3d"), ("json", "model_json"), ("模型", "model")]
)
def test_any_model_gets_a_name_that_can_be_imported(model, name):
    assert wheels._default_name(model) == name


def test_a_pack_knows_the_targets_by_the_same_names():
    assert {alias: target.name for target in TARGETS for alias in target.aliases} == standalone.ALIASES


def test_every_command_takes_the_zip(invoke, dense_artifact):
    invoke("pack", dense_artifact, "-o", "net.zip")
    shutil.rmtree(dense_artifact)
    np.savez("in.npz", x=rows(2))
    assert "net.zip" in invoke("inspect", "net.zip").stdout
    assert invoke("run", "net.zip", "--inputs", "in.npz", "-o", "out.npz").exit_code == 0
    assert_dense(dict(np.load("out.npz")), rows(2))
    assert invoke("tune", "net.zip", "-t", "dml", "--budget", "0").exit_code == 0
    variants = json.loads(invoke("verify", "net.zip", "--json").stdout)["variants"]
    assert [(item["target"], item["status"]) for item in variants] == [("cpu", "ok"), ("dml", "unavailable")]
    assert_dense(accelc.load("net.zip", "cpu").run({"x": rows(2)}), rows(2))


def test_a_packed_training_step_verifies_and_trains(invoke, bare_python):
    accelc.compile(save_dense("net.onnx"), target="cpu", engine="ort", budget=0, train=True, loss="mse", out="step")
    invoke("pack", "step", "-o", "step.zip")
    assert json.loads(invoke("verify", "step.zip", "--json").stdout)["variants"][0]["status"] == "ok"
    np.savez("data.npz", x=rows(2), labels=np.zeros((2, 96), np.float32))
    (epoch,) = json.loads(invoke("train", "step.zip", "--data", "data.npz", "-o", "w.npz", "--json").stdout)["epochs"]
    wheel = json.loads(invoke("pack", "step.zip", "--format", "wheel", "--json").stdout)["path"]
    program = "import numpy, net; print(net.load_trainer().step(dict(numpy.load('data.npz'))))"
    loss = subprocess.check_output([bare_python("numpy", "onnxruntime", wheel=wheel), "-I", "-c", program])
    assert float(loss) == pytest.approx(epoch["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-t rocm", "no rocm variant"),
        ("--format weel", "Did you mean 'wheel'"),
        ("--format wheel --name os", "cannot be named 'os'"),
        ("--format wheel --version newest", "--version cannot be"),
        ("--format wheel -o net.zip", "Give -o a folder"),
        ("--name net", "a wheel's"),
        ("-o artifact/model.onnx", "cannot be the folder"),
    ],
)
def test_bad_options_get_a_short_error(invoke, dense_artifact, arguments, words):
    done = invoke("pack", dense_artifact, *arguments.split())
    assert (done.exit_code, words in done.stderr, Path("dist").exists()) == (2, True, False)


def test_a_zip_is_not_packed_over_itself(invoke, two_targets):
    invoke("pack", two_targets, "-o", "net.zip")
    before = Path("net.zip").read_bytes()
    assert invoke("pack", "net.zip", "-t", "cpu", "-o", "net.zip").exit_code == 2
    assert Path("net.zip").read_bytes() == before
