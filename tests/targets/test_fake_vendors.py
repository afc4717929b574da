"""ROCm, MIGraphX, CUDA and TensorRT as far as they can go without a GPU: against the fakes of `fake_vendors`."""

import json
import logging
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import accelc
from accelc.conformance.cases import CONVOLUTIONAL, RECURRENT
from accelc.conformance.in_worker import feed_back
from accelc.graph.edits import constant, nodes_of
from accelc.runtime.errors import AccelcWarning, EngineError, UnavailableError
from accelc.support import progress
from accelc.targets.doctor import examine
from accelc.targets.environments import interpreter_at, register
from accelc.targets.registry import parse_target
from accelc.workers.runner import find_devices
from conformance.rig import Rig
from fake_vendors import CUDA, MIGRAPHX, ROCM, SLOW_SECONDS, TENSORRT, make_python, take_events
from toolkit import cli

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The fakes are of the builds for Linux.")

# By the name of the case: the build, the target, and the provider as accelc and as ONNX Runtime call it.
VENDORS = {
    "rocm": ("rocm", "rocm", "rocm", ROCM),
    "migraphx-old": ("migraphx-old", "rocm", "migraphx", MIGRAPHX),
    "migraphx-rocm-7.0": ("migraphx-rocm-7.0", "rocm", "migraphx", MIGRAPHX),
    "migraphx-rocm-7.2": ("migraphx-rocm-7.2", "rocm", "migraphx", MIGRAPHX),
    "migraphx": ("migraphx", "rocm", "migraphx", MIGRAPHX),
    "migraphx-plugin": ("migraphx-plugin", "rocm", "migraphx", MIGRAPHX),
    "cuda": ("cuda", "cuda", "cuda", CUDA),
    "tensorrt": ("cuda", "cuda", "tensorrt", TENSORRT),
}
# What each tweak, in order, must change in the provider's own options.
CHANGES = {
    "rocm": [
        {"tunable_op_enable": "1", "tunable_op_tuning_enable": "1"},
        {"miopen_conv_exhaustive_search": "1"},
        {"enable_hip_graph": "1"},
    ],
    "migraphx-old": [{"migraphx_exhaustive_tune": "True"}],
    "migraphx-rocm-7.0": [{"migraphx_exhaustive_tune": "True"}],
    "migraphx-rocm-7.2": [{"migraphx_hip_graph_enable": "1"}, {"migraphx_exhaustive_tune": "True"}],
    "migraphx": [{"migraphx_exhaustive_tune": "True"}],
    "migraphx-plugin": [{"hip_graph_enable": "1"}, {"exhaustive_tune": "1"}],
    "cuda": [
        {"enable_cuda_graph": "1"},
        {"prefer_nhwc": "1"},
        {"fuse_conv_bias": "1"},
        {"cudnn_conv_algo_search": "HEURISTIC"},
    ],
    "tensorrt": [{"trt_cuda_graph_enable": "True"}, {"trt_builder_optimization_level": "5"}],
}


@pytest.fixture(scope="module")
def rig_for(tmp_path_factory):
    made = {}

    def rig_for(case):
        if case not in made:
            build, target, provider, _ = VENDORS[case]
            interpreter = interpreter_at(make_python(tmp_path_factory.mktemp(case), build))
            route = next(route for route in parse_target(target)[0].routes if route.provider == provider)
            made[case] = replace(route, device=find_devices("ort", provider, interpreter)[0], interpreter=interpreter)
        python = Path(made[case].interpreter.name)
        (python.parents[1] / "events.jsonl").unlink(missing_ok=True)
        return Rig(made[case], Path.cwd()), python

    return rig_for


def run_right(runner):
    for seed in range(2):
        CONVOLUTIONAL.assert_right(runner.run(CONVOLUTIONAL.feeds(seed)), CONVOLUTIONAL.feeds(seed))


@pytest.mark.parametrize("case", VENDORS)
def test_every_candidate_is_spelled_as_its_provider_wants_and_in_full_precision(rig_for, case):
    rig, python = rig_for(case)
    space = rig.space(CONVOLUTIONAL)
    for candidate in (space.default, *(tweak.applied_to(space.default) for tweak in space.tweaks)):
        with rig.load(CONVOLUTIONAL, candidate) as runner:
            run_right(runner)
            assert runner.cpu_nodes() == {}
    sessions = take_events(python, "session")
    default, *tweaked = (session[VENDORS[case][3]] for session in sessions)
    changes = [
        {key: value for key, value in options.items() - default.items() if "/" not in value} for options in tweaked
    ]
    assert changes == CHANGES[case]
    assert (rig.route.device.name, default["device_id"]) == ("Fake Card", "1")
    if CUDA in sessions[0]:
        assert sessions[0][CUDA]["use_tf32"] == "0"
    assert (sessions[0]["NVIDIA_TF32_OVERRIDE"] == "0") == (case == "tensorrt")
    lowering = [value for key, value in default.items() if "fp16" in key]
    assert lowering in ([["0"], ["False"]] if case not in ("rocm", "cuda") else [[]])


@pytest.mark.parametrize("case", VENDORS)
def test_buffers_lie_on_the_chosen_device_and_what_does_not_change_is_sent_once(rig_for, case):
    rig, python = rig_for(case)
    feeds = RECURRENT.feeds()
    with rig.load(RECURRENT) as runner:
        for before, after in pairwise(runner.loaded.call(feed_back, feeds, 3)):
            RECURRENT.assert_right({"y": after}, feeds | {"x": before})
    assert take_events(python, "outputs on") == [1]
    assert take_events(python, "bound") == ["x", "weight", "x", "x"]


@pytest.mark.parametrize("case", [case for case in VENDORS if case != "cuda"])
def test_what_was_tuned_or_compiled_is_not_done_again(rig_for, case, tmp_path):
    rig, python = rig_for(case)
    space = rig.space(CONVOLUTIONAL)
    candidate = space.tweaks[0].applied_to(space.default)
    with rig.load(CONVOLUTIONAL, candidate) as runner:
        run_right(runner)
        caches = runner.save_caches(tmp_path)
    assert len(take_events(python, "work")) == 1
    with rig.load(CONVOLUTIONAL, candidate, caches) as runner:
        run_right(runner)
    assert take_events(python, "work") == ["compile"] * (case == "migraphx-old")  # whose cache is not safe to use
    assert take_events(python, "restored") == [{"Gemm": {"NN_1_40_128": 7}}] * (case == "rocm")


def test_tuned_kernels_of_another_rocblas_are_dropped_with_a_warning(rig_for, tmp_path, monkeypatch):
    rig, _ = rig_for("rocm")
    space = rig.space(CONVOLUTIONAL)
    candidate = space.tweaks[0].applied_to(space.default)
    with rig.load(CONVOLUTIONAL, candidate) as runner:
        run_right(runner)
        caches = runner.save_caches(tmp_path)
    monkeypatch.setenv("FAKE_FAULT", "other-rocblas")
    with pytest.warns(AccelcWarning, match="ROCBLAS_VERSION"), rig.load(CONVOLUTIONAL, candidate, caches) as runner:
        run_right(runner)


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("cuda", {"use_tf32": True}, "CUDA has no setting 'use_tf32'"),
        ("tensorrt", {"build_effort": 6}, "cannot be 6"),
        ("rocm", {"tunable_ops": 1}, "cannot be 1"),
        ("migraphx", {"hip_graph": True}, "has no setting 'hip_graph'"),
    ],
)
def test_settings_that_a_provider_lacks_are_refused(rig_for, case, settings, words):
    rig, _ = rig_for(case)
    with pytest.raises(EngineError, match=words), rig.load(RECURRENT, rig.candidate(RECURRENT, **settings)):
        pass


@pytest.mark.parametrize("case", ["rocm", "cuda"])
def test_a_provider_that_gives_way_to_the_cpu_is_unavailable_with_the_cause(rig_for, case, monkeypatch):
    rig, _ = rig_for(case)
    monkeypatch.setenv("FAKE_FAULT", "no-libraries")
    with pytest.raises(UnavailableError, match=r"libfake\.so\.9"), rig.load(RECURRENT):
        pass


def test_a_variable_that_would_lower_migraphxs_precision_is_refused(rig_for, monkeypatch):
    rig, _ = rig_for("migraphx")
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    with pytest.raises(UnavailableError, match="unset ORT_MIGRAPHX_FP16_ENABLE"), rig.load(RECURRENT):
        pass


def test_two_builds_compete_and_the_artifact_loads_through_its_environment_with_its_cache(rig_for, own_home):
    pythons = {provider: rig_for(provider)[1] for provider in ("rocm", "migraphx")}
    for provider, python in pythons.items():
        register("rocm", provider, python)
    model = CONVOLUTIONAL.save("model.onnx")
    (variant,) = accelc.compile(model, target="rocm", provider="migraphx", budget=0, out="artifact").manifest.variants
    assert (variant.provider, variant.device, list(variant.files)) == ("migraphx", "Fake Card", ["cache"])
    assert [outcome.provider for outcome in variant.measurements.finalists] == ["rocm"]
    take_events(pythons["migraphx"], "work")
    with accelc.load("artifact") as session:
        run_right(session)
    assert take_events(pythons["migraphx"], "work") == []


@pytest.mark.parametrize(("case", "kind"), [("migraphx-plugin", "zip"), ("tensorrt", "wheel")])
def test_a_slow_compilers_cache_ships_in_a_pack(rig_for, own_home, case, kind):
    _, target, provider, _ = VENDORS[case]
    register(target, provider, python := rig_for(case)[1])
    accelc.compile(RECURRENT.save("net.onnx"), target=target, engine="ort", budget=0, out="net")
    assert take_events(python, "work") == ["compile"]
    assert cli("pack", "net", "--format", kind, "-o", "dist").returncode == 0
    (pack,) = Path("dist").iterdir()
    shutil.unpack_archive(pack, "app", "zip")
    start = ["-m", "net"] if kind == "wheel" else [next(Path("app").absolute().rglob("run.py"))]
    take_events(python, "session")
    subprocess.run([python, *start, "--check", "--strict"], cwd="app", check=True)
    assert (bool(take_events(python, "session")), take_events(python, "work")) == (True, [])


def test_a_compiler_that_outlasts_the_budget_is_waited_for_once(rig_for, own_home, monkeypatch, caplog):
    register("rocm", "rocm", rig_for("rocm")[1])
    register("rocm", "migraphx", python := rig_for("migraphx-rocm-7.2")[1])
    monkeypatch.setenv("FAKE_FAULT", "slow")
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_SIGNS", 1)
    with caplog.at_level(logging.INFO, "accelc.progress"):
        options = {"engine": "ort", "budget": SLOW_SECONDS / 2, "out": "artifact"}
        accelc.compile(RECURRENT.save("model.onnx"), target="rocm", **options)
    lines = [line for path in Path("tuning_logs/rocm").glob("*.jsonl") for line in path.read_text().splitlines()]
    first = next(result for result in map(json.loads, lines) if result["candidate"]["provider"] == "migraphx")
    assert (first["status"], take_events(python, "work").count("compile")) == ("ok", 1)
    assert re.search(r"is compiling, which can take minutes \(\d+ s so far\)", caplog.text)


def test_a_setting_that_only_replays_shares_its_slow_compilers_cache(rig_for, own_home):
    register("rocm", "migraphx", python := rig_for("migraphx-rocm-7.2")[1])
    accelc.compile(RECURRENT.save("model.onnx"), target="rocm", engine="ort", budget="1h", out="artifact")
    tried = [session[MIGRAPHX] for session in take_events(python, "session")]
    assert any("migraphx_hip_graph_enable" in options for options in tried)
    assert take_events(python, "work") == ["compile"] * 2  # the default, and the exhaustive search


def test_a_cache_that_its_compiler_cannot_read_is_left_out(rig_for, own_home, monkeypatch):
    register("rocm", "migraphx", rig_for("migraphx")[1])
    monkeypatch.setenv("FAKE_FAULT", "bad-cache")
    with pytest.warns(AccelcWarning, match="caches of ort/migraphx .* are left out.*cannot be read"):
        artifact = accelc.compile(RECURRENT.save("model.onnx"), target="rocm", engine="ort", budget=0, out="artifact")
    assert [(variant.provider, variant.files) for variant in artifact.variants] == [("migraphx", {})]


def test_a_prepared_variant_runs_where_migraphx_is_the_only_provider(rig_for, own_home):
    with pytest.warns(AccelcWarning, match="prepared"):
        accelc.compile(CONVOLUTIONAL.save("model.onnx"), target="rocm", engine="ort", out="artifact")
    register("rocm", "migraphx", python := rig_for("migraphx")[1])
    with pytest.warns(AccelcWarning, match="untuned on rocm"), accelc.load("artifact") as session:
        run_right(session)
    assert take_events(python, "work") == ["compile"]


def compile_in_int8(target):
    """Gives the variant, each of whose ways to run is in the form for GPUs."""
    random = np.random.default_rng(0)
    np.save("real.npy", random.standard_normal((100, 3, 8, 8), np.float32))
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[1, 3, 8, 8] x) => (float[1, 64] y) { a = Conv(x, w, b) f = Flatten(a) y = MatMul(f, v) }""")
    for key, shape in {"w": (16, 3, 3, 3), "b": (16,), "v": (576, 64)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), key))
    onnx.save(model, "net.onnx")
    options = {"precision": "int8", "calibration": "real.npy", "engine": "ort", "budget": 0, "out": "net"}
    artifact = accelc.compile("net.onnx", target=target, **options)
    (variant,) = (variant for variant in artifact.variants if variant.precision == "int8")
    for plan in variant.plans:
        conversions = nodes_of(ir.load(artifact.path / plan.graph), "QuantizeLinear", "DequantizeLinear")
        zeros = [constant(node.inputs[2]) for node in conversions]
        assert {(zero.dtype.name, zero.any()) for zero in zeros} == {("int8", False)}
    return variant


@pytest.mark.parametrize("case", ["migraphx", "tensorrt"])
def test_int8_is_prepared_without_the_card_for_the_provider_that_has_it(rig_for, own_home, case):
    _, target, provider, name = VENDORS[case]
    with pytest.warns(AccelcWarning, match="prepared"):
        variant = compile_in_int8(target)
    assert (variant.status, {plan.provider for plan in variant.plans}) == ("prepared", {provider})
    register(target, provider, python := rig_for(case)[1])
    with pytest.warns(AccelcWarning, match="checked on the samples.*in int8"):
        accelc.load("net", precision="int8").close()
    (session,) = take_events(python, "session")
    assert session[name].get("trt_int8_enable") == ("True" if case == "tensorrt" else None)


@pytest.mark.parametrize("case", ["migraphx", "tensorrt"])
def test_int8_is_tried_in_the_form_that_the_provider_takes(rig_for, own_home, case):
    _, target, provider, name = VENDORS[case]
    register(target, provider, python := rig_for(case)[1])
    variant = compile_in_int8(target)
    flags = {session[name].get("trt_int8_enable") for session in take_events(python, "session") if name in session}
    assert (variant.provider, flags) == (provider, {"False", "True"} if case == "tensorrt" else {None})


def test_doctor_computes_on_each_device_and_sees_wrong_numbers(rig_for, own_home, monkeypatch):
    register("rocm", "rocm", rig_for("rocm")[1])
    monkeypatch.setenv("FAKE_FAULT", "wrong")
    (diagnosis,) = examine((parse_target("rocm")[0],)).targets
    assert diagnosis.working is None
    assert [(item.device.name, "wrong" in item.reason) for item in diagnosis.findings[:2]] == [
        ("Fake Card", True),
        ("Fake Graphics", True),
    ]


def test_an_adopted_python_is_tried_and_a_clash_in_it_is_named_with_its_repair(own_home, tmp_path):
    python = make_python(tmp_path / "模型 é", "cuda", onnxruntime="1.32.0")
    done = cli("setup", "CUDA", "--python", python, "--json")
    answer = json.loads(done.stdout)
    assert answer["environments"][0]["providers"] == ["cuda", "tensorrt"]
    assert answer["targets"][0].items() >= {"available": True, "device": "Fake Card", "driver": "CUDA 12.8"}.items()
    (clash,) = answer["clashes"]
    assert "onnxruntime and onnxruntime-gpu" in clash["reason"]
    assert "uninstall -y onnxruntime onnxruntime-gpu" in clash["hint"]
