"""`accelc bench` on real engines, with a model small enough that only the plumbing takes time."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from accelc import AccelcWarning
from accelc.bench import bench, machines, peers, suites
from accelc.bench import rows as bench_rows
from accelc.bench.cases import Matrix, batch_size
from accelc.bench.published import published_gflops
from accelc.bench.result_file import ResultFile
from accelc.bench.results import Row, read_results
from accelc.cli import app
from accelc.measure import peak
from accelc.runtime.devices import cpu_device
from accelc.runtime.errors import UnavailableError
from accelc.runtime.tensors import Signature, TensorSpec
from accelc.sources.builtins import find_builtin
from accelc.sources.options import SourceOptions
from accelc.support.machine import this_machine
from accelc.targets.registry import CPU
from accelc.targets.survey import Survey
from accelc.training.options import TrainingOptions
from accelc.tuning.sites import Site
from accelc.workers.interpreter import Interpreter
from target_options import installed
from toolkit import ROOT, edit_manifest, rows, save_dense


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(peak, "measure_peak", lambda *_: peak.Peak(100, 10))


@pytest.fixture
def only_ort(monkeypatch):
    """Saves looking for the engines that a test does not use."""
    monkeypatch.setattr(Site, "survey", lambda *_: machines.own_cpu())


def invoke(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def rows_of(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)["results"]


def test_a_sweep_has_every_figure_and_times_only_what_ran():
    installed("lavapipe")
    model = save_dense("dense.onnx", batch="N")
    done = invoke(model, "--batch", "1,16", "-t", "webgpu", "-t", "dml", "--engine", "ort", "-o", "results.json")
    assert "webgpu (software)" in done.stdout
    assert "dense, inference, fp32: webgpu" in done.stdout
    document = json.loads(Path("results.json").read_text())
    assert [(row["batch"], row["target"], row["status"]) for row in document["results"]] == [
        (batch, *outcome) for batch in (1, 16) for outcome in [("cpu", "ok"), ("webgpu", "ok"), ("dml", "unavailable")]
    ]
    assert [found["batches"] for found in document["crossovers"]] == [[1, 16]]
    source, gpu, absent = document["results"][3:]
    assert source["flops"] == 16 * (2 * 64 * 96 + 96)
    assert source["share_of_peak"] == pytest.approx(source["flops"] / source["median_ms"] / 1e6 / 100, rel=0.01)
    assert gpu["samples_per_second"] == pytest.approx(16_000 / gpu["median_ms"], rel=0.01)
    assert gpu["median_ms"] <= gpu["p90_ms"] <= gpu["p99_ms"]
    assert gpu["over_framework"]["low"] <= gpu["over_framework"]["value"] <= gpu["over_framework"]["high"]
    assert min(gpu["load_ms"], gpu["first_call_ms"], gpu["peak_memory_mb"]) > 0
    assert (gpu["software"], gpu["cpu_nodes"], "share_of_peak" in gpu) == (True, {}, False)
    assert not {"median_ms", "gflops", "samples_per_second"} & absent.keys()


@pytest.mark.usefixtures("only_ort")
def test_a_training_step_races_the_framework_s_own():
    arguments = ["--mode", "train", "--loss", "mse", "--optimizer", "sgd"]
    source, engine = rows_of(save_dense("dense.onnx"), "-t", "cpu", *arguments)
    assert (source["role"], engine["mode"], engine["recipe"]) == ("framework", "train", "sgd, mse loss")
    assert engine["over_framework"]["value"] > 0
    assert engine["flops"] > 2 * (2 * 2 * 64 * 96)  # forward, and the weight's gradient


@pytest.mark.usefixtures("only_ort")
def test_precisions_share_one_race():
    np.savez("real.npz", x=rows(200))
    arguments = ["--precision", "int8", "--calibration", "real.npz"]
    _, full, narrow = rows_of(save_dense("dense.onnx"), "-t", "cpu", *arguments)
    assert (full["precision"], narrow["precision"], narrow["status"]) == ("fp32", "int8", "ok")
    assert full["error"] < 1e-4 < narrow["error"]
    assert narrow["over_default"]["value"] > 0


@pytest.mark.usefixtures("only_ort")
def test_a_precision_that_an_artifact_lacks_is_a_row(dense_artifact):
    lacking = rows_of(dense_artifact, "--precision", "fp16")[-1]
    assert (lacking["precision"], lacking["status"]) == ("fp16", "unavailable")
    assert "no cpu variant in fp16" in lacking["reason"]


def test_pytorch_s_own_way_to_a_gpu_joins_the_race(monkeypatch):
    """The CPU plays the GPU's part, for both PyTorch and ONNX Runtime."""
    monkeypatch.setattr(Site, "survey", lambda *_: replace(machines.own_cpu(), target=replace(CPU, name="cuda")))
    monkeypatch.setitem(peers.PROVIDERS, "cuda", "cpu")
    Path("net.py").write_text(
        "import torch\ndef net():\n    torch.manual_seed(0)\n    return torch.nn.Linear(4, 3), (torch.randn(2, 4),)"
    )
    source, native, engine = rows_of("net.py:net", "-t", "cuda")
    assert [(row["target"], row["role"]) for row in (source, native)] == [("cpu", "framework"), ("cuda", "framework")]
    assert (native["status"], native["over_native"]["value"], "torch" in native["versions"]) == ("ok", 1, True)
    assert engine["over_native"]["low"] > 0


@pytest.mark.usefixtures("only_ort")
def test_keras_is_timed_with_and_without_xla_and_the_faster_is_the_baseline():
    pytest.importorskip("tf2onnx")
    Path("net.py").write_text(
        "import keras\ndef net():\n    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])"
    )
    done = invoke("net.py:net", "-t", "cpu", "--mode", "train", "-o", "results.json")
    *own, engine = read_results(Path("results.json")).results
    assert [(row.role, row.label, row.status) for row in own] == [("framework", way, "ok") for way in ("source", "XLA")]
    best = min(own, key=lambda row: row.median_ms)
    assert (best.over_framework.value, engine.status) == (1, "ok")
    assert f"fastest as a tf.function {'with' if best.label == 'XLA' else 'without'} XLA" in done.stdout


def test_xla_is_left_out_where_it_would_take_an_engines_memory():
    subject = SimpleNamespace(
        export=SimpleNamespace(signature=Signature((), ()), working_bytes=2**50), origin=("net", None)
    )
    with pytest.raises(UnavailableError, match="no memory"):
        peers.Peer("tensorflow", "cpu", xla=True).start(subject, cpu_device(), None)


def test_a_step_in_fp16_is_timed_beside_fp32_on_a_gpu():
    installed("lavapipe")
    arguments = ["--mode", "train", "--loss", "mse", "--precision", "fp16", "--engine", "ort"]
    _, full, half = rows_of(save_dense("dense.onnx"), "-t", "webgpu", *arguments)
    assert [(row["precision"], row["status"]) for row in (full, half)] == [("fp32", "ok"), ("fp16", "ok")]
    assert full["error"] < 1e-4 < half["error"]
    assert half["over_default"]["value"] > 0


@pytest.mark.usefixtures("only_ort")
def test_a_batch_that_cannot_fit_is_a_row_and_the_rest_go_on():
    found = rows_of(save_dense("dense.onnx", batch="N"), "-t", "cpu", "--batch", "1,1000000000000")
    assert [row["status"] for row in found] == ["ok", "ok", "failed", "failed"]
    assert "of memory" in found[-1]["reason"]


@pytest.mark.parametrize(
    ("fault", "status", "words", "exit_status"), [("segfault", "failed", "died", 0), ("wrong", "wrong", "should be", 1)]
)
def test_a_fault_in_the_middle_of_the_rounds_is_a_row(dense_artifact, monkeypatch, fault, status, words, exit_status):
    faulty = Interpreter("faulty", (sys.executable, str(ROOT / "tests" / "faulty_engines.py")))
    route = replace(CPU.routes[0], device=cpu_device("onnxruntime"), interpreter=faulty)
    monkeypatch.setattr(Site, "survey", lambda *_: Survey(CPU, (route,)))
    edit_manifest(dense_artifact, lambda found: found["variants"][0].update(settings={"fault": fault, "after": 12}))
    done = invoke(shutil.make_archive("net", "zip", dense_artifact), "--json")
    _, default, artifact = json.loads(done.stdout)["results"]
    assert (default["status"], artifact["status"], done.exit_code) == ("ok", status, exit_status)
    assert (words in artifact["reason"], "median_ms" in artifact) == (True, False)


@pytest.mark.usefixtures("only_ort")
def test_an_interrupted_run_resumes_and_a_changed_model_is_measured_anew(monkeypatch):
    arguments, opened = [save_dense("dense.onnx", batch="N"), "-t", "cpu", "--batch", "1,2"], []

    def open_subjects(case, stack, real=bench.open_subjects):
        opened.append(case.batch)
        if opened == [1, 2]:
            raise KeyboardInterrupt
        return real(case, stack)

    monkeypatch.setattr(bench, "open_subjects", open_subjects)
    assert invoke(*arguments).exit_code == 130
    (path,) = Path("bench_results").iterdir()
    interrupted = json.loads(path.read_text())
    assert (interrupted["finished"], len(interrupted["results"])) == (False, 2)
    found = rows_of(*arguments)
    assert (opened, found[:2]) == ([1, 2, 2], interrupted["results"])
    whole = path.read_bytes()
    assert (json.loads(whole)["finished"], json.loads(whole)["results"]) == (True, found)

    os.utime("dense.onnx", (0, 0))
    done = invoke(*arguments[:-1], "2", "-o", path)
    assert (opened, "kept as" in done.stderr) == ([1, 2, 2, 2], True)
    assert path.with_stem(f"{path.stem}.old1").read_bytes() == whole
    assert [row["batch"] for row in json.loads(path.read_text())["results"]] == [1, 1, 2, 2]


@pytest.mark.usefixtures("only_ort")
def test_a_busy_machine_earns_a_warning(dense_artifact, monkeypatch, neighbour):
    monkeypatch.setattr(bench_rows, "_PATIENCE_SECONDS", 0)
    for percent, busy in ((2, False), (170, True)):
        neighbour(lambda load=percent: load / 100 * os.cpu_count())
        done = invoke(dense_artifact, "--json", "-o", f"{percent}.json")
        assert ("This machine is busy" in done.stderr, json.loads(done.stdout)["results"][1]["busy"]) == (busy, busy)


@pytest.mark.usefixtures("only_ort")
def test_a_check_that_proves_little_stands_beside_the_figure():
    graph = "g (float[2, 3] x) => (float[2, 3] y) { y = Sub(x, x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}'), "constant.onnx")
    for row in rows_of("constant.onnx", "-t", "cpu", "-o", "results.json"):
        assert row["weaknesses"] == ["output 'y' is the same for every input"]
    for page in ("page.html", "post.md", "sheet.csv"):
        CliRunner().invoke(app, ["report", "results.json", "-o", page], catch_exceptions=False)
        text = Path(page).read_text(encoding="utf-8")
        assert "is the same for every input" in text
        assert "ok, exact" not in text


def test_namesakes_go_by_what_was_typed(dense_artifact):
    matrix = Matrix((), (), SourceOptions(), TrainingOptions())
    cases = matrix.cases([str(save_dense("dense.onnx")), "artifact", "mlp", "mlp"])
    assert [case.name for case in cases] == ["dense.onnx", "artifact", "mlp"]


def test_a_later_command_replaces_only_the_rows_that_it_measures_again():
    def rows_on(setup, *targets):
        row = Row("ort", "cpu", "failed", model="m", mode="infer", batch=1, target="", precision="fp32", machine=here)
        return [replace(row, target=target, shapes={"x": (1,)}, setup=setup) for target in targets]

    here, file = this_machine(), ResultFile(Path("results.json"), (), again=False)
    file.add(rows_on("first", "cpu", "dml"))
    with pytest.warns(AccelcWarning, match="kept as results.old1.json"):
        file.add(rows_on("second", "cpu", "rocm"))
    assert list(read_results(file.path).results) == [*rows_on("first", "dml"), *rows_on("second", "cpu", "rocm")]
    assert [len(file.finished_rows("", here, setup)) for setup in ("first", "second")] == [0, 2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--suite clasic", "Did you mean 'classic'"),
        ("--mode trian", "Did you mean 'train'"),
        ("mlp resnt", "Did you mean 'resnet'"),
        ("mlp --suite quick", "not both"),
        ("mlp --optimizer sgd", "--mode train"),
        ("--shape 1x3", "A suite has its own"),
        ("artifact --mode train", "compiled for inference"),
        ("mlp -o notes.json", "left untouched"),
        ("mlp -o page.html", "accelc report"),
    ],
)
def test_bad_input_is_refused_before_any_work(dense_artifact, arguments, words):
    Path("notes.json").write_text('{"mine": 1}')
    done = invoke(*arguments.split())
    assert (done.exit_code, words in done.stderr, "Loading" in done.stderr) == (2, True, False)
    assert Path("notes.json").read_text() == '{"mine": 1}'


def test_without_arguments_the_suite_has_inference_and_training_and_needs_no_download():
    matrix = Matrix((), (), SourceOptions(), TrainingOptions())
    cases = suites.suite_for(None, (), matrix).cases(matrix, suites.Room(1 << 30, 2, False))
    assert {case.mode for case in cases} == {"infer", "train"}
    assert all(find_builtin(case.model) and case.options.random_weights for case in cases)


def test_the_classic_suite_keeps_its_published_sizes_where_they_fit_and_says_where_not():
    matrix = Matrix((), (), SourceOptions(), TrainingOptions())
    workstation = suites.Room(memory=64 << 30, cores=8, has_gpu=True)

    def sizes(room):
        return [(case.batch, case.scaled) for case in suites.CLASSIC.cases(matrix, room)]

    assert sizes(workstation) == [(150_000, None), (1000, None), (64, None)]
    assert sizes(replace(workstation, memory=8 << 30))[0] == (30_000, "batch 30,000 in place of 150,000")
    assert sizes(replace(workstation, cores=1, has_gpu=False))[1] == (500, "batch 500 in place of 1,000")


@pytest.mark.parametrize(
    ("device", "gflops"),
    [
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", 61_400),
        ("Intel(R) Arc(TM) A770 Graphics", 19_700),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("AMD Radeon(TM) Graphics", None),
    ],
)
def test_a_published_peak_belongs_to_one_very_name(device, gflops):
    assert published_gflops(device) == gflops


def test_the_channels_of_a_detector_s_one_image_are_no_batch():
    def batch(shape, *outputs):
        specs = [TensorSpec("x", each, np.dtype("float32")) for each in (shape, *outputs)]
        return batch_size(Signature(tuple(specs[:1]), tuple(specs[1:])), {"x": np.zeros(shape)})

    assert batch((3, 32, 32), ("boxes", 4), ("boxes",)) == 1
    assert batch((3, 32, 32), (3, 10)) == batch((3, 1, 32, 32), ("boxes", 7)) == 3
