"""The real DirectML provider under Wine: as a worker of accelc on Linux, and with accelc itself on Windows."""

import json
from pathlib import Path

import numpy as np
import pytest

import accelc
from accelc.conformance.cases import CONVOLUTIONAL, Case
from toolkit import cli

pytestmark = pytest.mark.usefixtures("own_home")

WITHOUT_WAITING = """
from accelc.cli import main
from accelc.measure import peak, rounds
rounds._PAUSE_SECONDS = rounds._LONGEST_WAIT_SECONDS = peak._SECONDS_FOR_EACH = 0
rounds._TURN_SECONDS, peak._SQUARES, peak._STREAMED = 0.005, (64,), 256
main()
"""
"""For the commands that time. Wine's own processes make the machine look busy for good."""


def variants_of(done):
    assert done.returncode == 0, done.stderr
    return {variant["target"]: variant for variant in json.loads(done.stdout)["variants"]}


def test_without_directml_a_variant_is_prepared_and_an_adopted_python_finishes_it(windows_python):
    arguments = ["compile", CONVOLUTIONAL.save("model.onnx"), "-t", "dml", "-o", "out", "--json"]
    refused = cli(*arguments, "--require-device")
    assert (refused.returncode, "DirectML needs Windows" in refused.stderr, Path("out").exists()) == (3, True, False)

    done = cli(*arguments)
    assert variants_of(done)["dml"].items() >= {"status": "prepared", "device": None, "measurements": None}.items()
    assert "not yet run on dml" in done.stderr

    assert "Computes correctly (onnxruntime-directml" in cli("setup", "dml", "--python", windows_python).stdout
    (tuned,) = accelc.tune("out", budget=0).manifest.variants
    assert (tuned.status, tuned.provider, tuned.cpu_nodes) == ("tuned", "dml", ())
    assert tuned.device.endswith("(software adapter)")
    with accelc.load("out", target="dml") as session:
        CONVOLUTIONAL.assert_right(session.run(CONVOLUTIONAL.feeds()), CONVOLUTIONAL.feeds())


def test_a_model_that_the_driver_refuses_gets_the_cause_and_keeps_its_other_variants(directml):
    model = Case.parse("(float[4] x, float[4] z) => (float[4] y) { y = Add(x, z) }").save("sum.onnx")
    with pytest.raises(accelc.EngineError, match=r"(?s)on dml.*80004005.*driver refused a shader"):
        accelc.compile(model, target=["dml", "cpu"], engine="ort", budget=0, out="out")
    with accelc.load("out") as session:
        assert session.target == "cpu"


@pytest.mark.xdist_group("on_windows")
def test_on_windows_doctor_tune_run_and_bench_work_on_an_artifact(on_windows):
    def command(*arguments):
        return on_windows("-c", WITHOUT_WAITING, *arguments, "--json")

    checkup = command("doctor")
    assert [target["name"] for target in checkup["targets"] if target["available"]] == ["cpu", "dml"]
    assert {"torch", "tvm"} <= {omission["module"] for omission in checkup["omissions"]}

    with pytest.warns(accelc.AccelcWarning, match="prepared"):
        accelc.compile(CONVOLUTIONAL.save("model.onnx"), target="dml", out="模型 é")
    assert [variant["status"] for variant in command("tune", "模型 é", "--budget", "0")["variants"]] == ["tuned"]

    np.savez("in.npz", **CONVOLUTIONAL.feeds())
    assert command("run", "模型 é", "--inputs", "in.npz", "-o", "out.npz")["target"] == "dml"
    with np.load("out.npz") as outputs:
        CONVOLUTIONAL.assert_right(dict(outputs), CONVOLUTIONAL.feeds())

    rows = [row for row in command("bench", "模型 é")["results"] if row["target"] == "dml"]
    assert {(row["provider"], row["status"], row["median_ms"] > 0) for row in rows} == {("dml", "ok", True)}


@pytest.mark.xdist_group("on_windows")
def test_on_windows_an_onnx_file_is_compiled_packed_and_run_among_spaces_and_accents(on_windows, monkeypatch):
    def command(*arguments):
        return on_windows("-m", "accelc", *arguments, "--json")

    Path("mes modèles à moi").mkdir()
    monkeypatch.chdir("mes modèles à moi")
    CONVOLUTIONAL.save("réseau un.onnx")
    np.savez("in.npz", **CONVOLUTIONAL.feeds())
    compiling = "compile", "réseau un.onnx", "-t", "cpu", "--budget", "0", "-o", "déjà vu", "--json"
    (variant,) = on_windows("-c", WITHOUT_WAITING, *compiling)["variants"]
    assert (variant["status"], variant["engine"]) == ("tuned", "ort")
    command("pack", "déjà vu", "-o", "prêt à partir.zip")
    command("run", "prêt à partir.zip", "--inputs", "in.npz", "-o", "out.npz")
    with np.load("out.npz") as outputs:
        CONVOLUTIONAL.assert_right(dict(outputs), CONVOLUTIONAL.feeds())


HANG = """
import _winapi, json, os, time
from accelc.workers.worker import DeadlineError, Worker

with Worker() as worker:
    process = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, worker.call(os.getpid))
    worker.timeout = 0.5
    try:
        worker.call(time.sleep, 3600)
    except DeadlineError as error:
        print(json.dumps([error.message, _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_OBJECT_0]))
"""


@pytest.mark.xdist_group("on_windows")
def test_on_windows_a_hung_worker_is_killed(on_windows):
    assert on_windows("-c", HANG) == ["No answer within 0.5 s.", True]
