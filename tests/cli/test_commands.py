"""The installed command, as a user meets it."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

import accelc
from accelc.cli import app
from accelc.cli.output import OutputFlags
from accelc.support import progress
from toolkit import ACCELC, assert_dense, cli, has_ended, rows, save_dense, snapshot, wait_until


def invoke(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def test_compile_prints_one_json_document_whatever_the_locale_and_folder():
    Path("模型 é").mkdir()
    model = save_dense("模型 é/[red]net.onnx")
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = cli("compile", model, "-t", "cpu", "--budget", "0", "-o", "模型 é/[b]out", "--json", env=plain)
    assert done.returncode == 0, done.stderr
    manifest = json.loads(done.stdout)
    assert manifest == json.loads(Path("模型 é/[b]out/manifest.json").read_text())
    (variant,) = manifest["variants"]
    expected = {"target": "cpu", "engine": "ort", "precision": "fp32", "status": "tuned", "shapes": {"x": [2, 64]}}
    assert variant.items() >= expected.items()
    assert Path("模型 é/[b]out", variant["graph"]).is_file()
    assert "[b]out" in cli("inspect", "模型 é/[b]out", env=plain).stdout


def test_the_table_says_how_it_went():
    done = invoke("compile", save_dense("dense.onnx"), "-t", "cpu", "--budget", "1h", "--provider", "openvino")
    assert done.exit_code == 0
    for words in (
        "ort (default)",
        "Winner: openvino",
        "of the default engine (ort)",
        "Largest error",
        "generated inputs",
    ):
        assert words in done.stdout
    assert str(Path("artifacts/dense")) in done.stdout
    assert "Best so far" in done.stderr
    assert_dense(accelc.load("artifacts/dense").run({"x": rows(2)}), rows(2))


def test_the_next_command_can_be_pasted_into_a_shell():
    done = invoke(
        "compile", save_dense("dense.onnx"), "-t", "cpu", "--engine", "ort", "--budget", "0", "-o", "it's a (net)"
    )
    *_, verdict, against_default, against_framework, _, _, command = done.stdout.splitlines()
    assert verdict.startswith("Winner: ort (default), ")
    assert "the default engine (ort)" in against_default
    assert "x the speed of the source framework (ONNX Runtime)" in against_framework
    np.savez("INPUTS.npz", x=rows(2))
    words = [word.strip('"') for word in shlex.split(command, posix=os.name != "nt")]
    assert "z: float32 [2, 96]" in invoke(*words[1:]).stdout


@pytest.mark.parametrize("verbose", [False, True])
def test_a_file_gets_each_line_of_progress_once(capsys, verbose):
    with OutputFlags(verbose=verbose).working():
        for doing in ("Exporting", "Exporting", "Checking", "Exporting", "Writing"):
            progress.step(doing)
    assert [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines()] == [
        "Exporting",
        "Checking",
        "Writing",
    ]


def test_an_application_hears_once_of_a_step_that_goes_on(caplog):
    with caplog.at_level("INFO", "accelc.progress"):
        for doing in ("Waiting", "Waiting", "Timing", "Timing"):
            progress.step(doing)
    assert caplog.messages == ["Waiting", "Timing"]


def test_run_saves_outputs_by_name(dense_artifact):
    np.savez("in.npz", x=rows(5))
    done = invoke("run", dense_artifact, "--inputs", "in.npz", "-o", "out.npz", "--json")
    assert json.loads(done.stdout)["outputs"][0] == {"name": "z", "shape": [5, 96], "dtype": "float32"}
    assert_dense(dict(np.load("out.npz")), rows(5))


def test_models_lists_the_built_ins():
    listed = {model["name"] for model in json.loads(invoke("models", "--json").stdout)["models"]}
    assert listed >= {"resnet", "resnet18", "mobilenet", "distilbert", "mlp"}
    assert "resnet50" in invoke("models").stdout


def test_bench_of_a_model_starts_with_its_framework():
    done = invoke("bench", save_dense("dense.onnx"), "-t", "cpu", "--json", "-o", "results.json")
    document = json.loads(done.stdout)
    assert document["results"] == json.loads(Path("results.json").read_text())["results"]
    assert (document["format_version"], done.exit_code) == (1, 0)
    source, *engines = document["results"]
    assert source["label"] == "source"
    assert [row["engine"] for row in engines] == ["ort", "openvino", "tvm"]
    assert all(row["status"] == "ok" and row["median_ms"] > 0 and row["batch"] == 2 for row in document["results"])


def test_bench_gives_no_time_for_what_did_not_run(dense_artifact):
    source, default, artifact = json.loads(invoke("bench", dense_artifact, "--json").stdout)["results"]
    assert (source["status"], "median_ms" in source) == ("unavailable", False)
    assert (default["label"], artifact["label"], artifact["status"]) == ("default", "artifact", "ok")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("compile resnt -t cpu", "Did you mean 'resnet'"),
        ("compile resnet -t cpuu", "Did you mean 'cpu'"),
        ("compile resnet -t cpu --engine tvn", "Did you mean 'tvm'"),
        ("compile resnet --budget soon", "--budget cannot be 'soon'"),
        ("compile resnet --tolerance -1", "--tolerance"),
        ("compile resnet --logs in.npz", "is a file"),
        ("compile resnet -o in.npz/out", "is a file"),
        ("compile resnet -o .", "not an artifact"),
        ("compile broken.onnx -t cpu", "broken.onnx"),
        ("inspect nowhere", "does not exist"),
        ("tune .", "not an artifact"),
        ("bench artifact --batch 9", "batch size 9"),
        ("run artifact --inputs in.npz", "[2, 64]"),
        ("run artifact --inputs missing.npz", "missing.npz"),
        ("run artifact --inputs in.npz -o in.npz", "overwrite"),
    ],
)
def test_bad_input_gets_a_short_error(dense_artifact, arguments, words):
    np.savez("in.npz", x=np.zeros((2, 7), np.float32))
    Path("broken.onnx").write_bytes(save_dense("whole.onnx").read_bytes()[:300])
    done = invoke(*arguments.split())
    assert (done.exit_code, done.stdout) == (2, "")
    error = done.stderr[done.stderr.index("Error: ") :]
    assert words in error
    assert len(error.splitlines()) <= 4


def test_verbose_adds_the_traceback_and_json_carries_the_error():
    done = invoke("inspect", "nowhere", "--verbose", "--json")
    assert "Traceback" in done.stderr
    assert json.loads(done.stdout)["exit_status"] == 2


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize(("blow", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_an_interrupted_compile_loses_nothing_and_leaves_nobody_behind(dense_artifact, blow, status):
    def trials():
        return [line for path in Path("tuning_logs").rglob("*.jsonl") for line in path.read_text().splitlines()]

    before = snapshot(dense_artifact)
    command = [
        *ACCELC,
        "compile",
        save_dense("other.onnx", seed=3),
        "-t",
        "cpu",
        "--budget",
        "1h",
        "-o",
        dense_artifact,
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as run:
        finished = wait_until(trials)
        family = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.Signals[blow])
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == status
    assert family
    wait_until(lambda: all(map(has_ended, family)))
    assert trials()[: len(finished)] == finished
    assert snapshot(dense_artifact) == before
