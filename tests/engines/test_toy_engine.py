"""An engine and a target can be added from outside, without a change to any of accelc's packages."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from toolkit import assert_dense, cli, rows, save_dense


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("toy")), prepend=os.pathsep)


def printed(*arguments):
    done = cli(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_toy_target_is_compiled_for_run_verified_and_benched(monkeypatch):
    (variant,) = printed("compile", save_dense("dense.onnx"), "-t", "beads", "-o", "net", "--budget", "30")["variants"]
    assert [variant[key] for key in ("target", "engine", "device", "status")] == ["abacus", "toy", "Abacus", "tuned"]
    measured = variant["measurements"]
    labels = {each["label"] for each in (measured["winner"], *measured["finalists"], *measured["eliminated"])}
    assert labels == {"default", "beads=2"}
    assert onnx.load(Path("net", variant["graph"])).doc_string == "rewritten for the abacus"

    np.savez("in.npz", x=rows(2))
    printed("run", "net", "--inputs", "in.npz", "-o", "out.npz")
    assert_dense(dict(np.load("out.npz")), rows(2))
    assert [replay["status"] for replay in printed("verify", "net")["variants"]] == ["ok"]
    benched = [(row["engine"], row["role"], row["status"]) for row in printed("bench", "net")["results"]]
    assert ("toy", "artifact", "ok") in benched

    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].partition(os.pathsep)[2])
    without = cli("run", "net", "--inputs", "in.npz")
    assert (without.returncode, "no engine 'toy'" in without.stderr) == (3, True)


def test_a_toy_engine_competes_on_one_of_accelc_s_own_targets():
    arguments = "compile", save_dense("dense.onnx"), "-t", "cpu", "--engine", "toy", "--budget", "0"
    (variant,) = printed(*arguments)["variants"]
    assert (variant["engine"], [each["engine"] for each in variant["measurements"]["finalists"]]) == ("toy", ["ort"])
