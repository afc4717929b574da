"""accelc's own kernels as a GPU target's engine: alone on a device, beside a rival, and for a device that is absent."""

import json
import shutil
import sys
import time
import zipfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import accelc
from accelc import AccelcWarning, InputError
from accelc.cli import app
from accelc.conformance.cases import Case
from accelc.engines.base import Route, Space
from accelc.engines.ort.engine import OrtEngine
from accelc.engines.tvm.engine import TvmEngine
from accelc.measure import peak
from accelc.runtime.devices import cpu_device
from accelc.runtime.errors import UnavailableError
from accelc.targets import survey as surveys
from accelc.targets.doctor import examine
from accelc.targets.environments import register
from accelc.targets.registry import CUDA, DML, WEBGPU
from accelc.targets.survey import Survey, survey
from accelc.tuning import sites
from accelc.tuning.builds import Builder
from accelc.workers.interpreter import THIS_PYTHON
from target_options import installed
from toolkit import assert_dense, edit_manifest, rows, save_dense

pytestmark = pytest.mark.xdist_group("own_kernels")


def invoke(*arguments, status=0):
    done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.stderr
    return done


def assert_runs_our_kernels_untuned(artifact, because):
    with pytest.warns(AccelcWarning, match=f"untuned.*{because}"):
        session = accelc.load(artifact)
    with session:
        assert (session.engine, session.tuned) == ("tvm", False)
        assert_dense(session.run({"x": rows(2)}), rows(2))


def leave_only_our_routes(patch, **changes):
    """As on a machine without vendors' builds. Our devices are found with these changes."""
    installed("lavapipe")
    find = surveys.find_devices

    def find_ours(engine, *arguments):
        if engine != "tvm":
            raise UnavailableError("Its build is not installed.")
        return [replace(device, **changes) for device in find(engine, *arguments)]

    patch.setattr(surveys, "find_devices", find_ours)


@pytest.fixture
def alone(monkeypatch):
    leave_only_our_routes(monkeypatch)


@pytest.fixture(scope="module")
def _tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        leave_only_our_routes(patch)
        model = save_dense(folder / "dense.onnx")
        return accelc.compile(model, target="webgpu", budget=0, out=folder / "artifact", logs=folder / "logs").path


@pytest.fixture
def tuned(_tuned, tmp_path):
    return shutil.copytree(_tuned, tmp_path / "tuned")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    options = {"engine": "tvm", "arch": ["gfx1201", "SM_86", "gfx90a"], "out": folder / "artifact", "logs": folder}
    with pytest.warns(AccelcWarning, match="is prepared"):
        return accelc.compile(save_dense(folder / "dense.onnx"), target=["rocm", "cuda", "dml"], **options)


@pytest.mark.skipif(sys.platform != "linux", reason="It is about Linux.")
def test_routes_of_other_systems_are_not_mentioned_and_ours_are_proven_by_computing(alone, own_home):
    dml, webgpu = examine((DML, WEBGPU)).targets
    assert [(finding.provider, finding.device) for finding in dml.findings] == [("dml", None)]
    assert [(finding.provider, finding.computed) for finding in webgpu.findings] == [
        ("vulkan", True),
        ("webgpu", False),
    ]


def test_our_cuda_route_does_not_take_the_environment_of_onnx_runtimes(cuda_stub, own_home):
    register("cuda", "cuda", Path(sys.executable))
    (route,) = (route for route in survey(CUDA).working if route.engine == "tvm")
    assert (route.interpreter, route.device.name) == (THIS_PYTHON, "Stub RTX")


def test_alone_it_is_the_default_and_bench_and_verify_work(alone, tuned):
    (variant,) = json.loads(invoke("inspect", tuned, "--json").stdout)["variants"]
    assert (variant["engine"], variant["status"], variant["architectures"]) == ("tvm", "tuned", ["wgsl"])
    assert variant["measurements"]["winner"]["over_default"]["value"] == 1
    assert [outcome["provider"] for outcome in variant["measurements"]["eliminated"]] == ["webgpu"]
    assert [replay["status"] for replay in json.loads(invoke("verify", tuned, "--json").stdout)["variants"]] == ["ok"]
    timed = [row for row in json.loads(invoke("bench", tuned, "--json").stdout)["results"] if row["target"] == "webgpu"]
    assert [(row["role"], row["engine"], row["status"], row["software"]) for row in timed] == [
        (role, "tvm", "ok", True) for role in ("default", "artifact")
    ]
    assert not any(row.get("peak_gflops") for row in timed)


def test_alone_it_gets_its_kernel_search_once_and_is_charged_for_it(alone, tuned, monkeypatch):
    searches, search = [], Builder.search_kernels

    def cut_short(builder, space, until, *others):
        searches.append((space.route.key, until - time.monotonic() > 500))
        search(builder, space, time.monotonic(), *others)

    monkeypatch.setattr(Builder, "search_kernels", cut_short)
    (variant,) = accelc.tune(tuned, budget=600).variants
    assert searches == [(("tvm", "vulkan"), True)]
    assert variant.measurements.search_seconds > 0
    assert variant.measurements.finalists == ()


def test_with_another_driver_its_own_kernels_stay_tuned(tuned):
    edit_manifest(tuned, lambda manifest: manifest["variants"][0]["tuned_on"].update(driver="1.0"))
    with accelc.load(tuned, strict=True) as session:
        assert (session.engine, session.tuned) == ("tvm", True)
        assert_dense(session.run({"x": rows(2)}), rows(2))


def test_a_profile_has_each_kernel_and_a_peak_unless_the_adapter_is_software(tuned, monkeypatch):
    with monkeypatch.context() as patch:
        leave_only_our_routes(patch)
        shown = invoke("inspect", tuned, "--profile").stdout
    assert "say nothing about a GPU" in shown
    assert "Measured peak" not in shown

    leave_only_our_routes(monkeypatch, software=False)
    for name, value in {"_SQUARES": (64,), "_STREAMED": 256, "_SECONDS_FOR_EACH": 0}.items():
        monkeypatch.setattr(peak, name, value)
    (profile,) = json.loads(invoke("inspect", tuned, "--profile", "--json").stdout)["profiles"]
    (product,) = (layer for layer in profile["layers"] if layer["operators"][0] == "Gemm")
    assert product["flops"] >= 2 * 2 * 64 * 96
    assert min(product["ms"], profile["peak"]["gflops"]) > 0
    assert not profile["launches_only"]


def test_a_step_and_its_evaluation_both_run_our_kernels(alone, monkeypatch):
    torch.manual_seed(0)
    network, batch = nn.Linear(8, 3), {"x": rows(4)[:, :8], "labels": np.arange(4) % 3}
    options = {"train": True, "optimizer": "sgd", "target": "webgpu", "budget": 0}
    artifact = accelc.compile(network, torch.zeros(4, 8), **options)
    monkeypatch.setitem(accelc.runtime.runner.RUNNERS, "ort", ".absent:Runner")
    with artifact.load_trainer() as trainer:
        batch = {spec.name: array for spec, array in zip(artifact.manifest.inputs, batch.values(), strict=True)}
        x, labels = map(torch.from_numpy, batch.values())
        expected = nn.functional.cross_entropy(network(x), labels).item()
        assert trainer.evaluate(batch)["loss"] == pytest.approx(expected, rel=1e-4)
        assert trainer.step(batch) == pytest.approx(expected, rel=1e-4)
        assert trainer.evaluate(batch)["loss"] < expected


def test_fp16_competes_only_on_a_device_that_has_it(alone):
    (route,) = survey(WEBGPU).working
    without = replace(route, device=replace(route.device, gpu=replace(route.device.gpu, half=False)))
    assert [TvmEngine().gains_from("fp16", each) for each in (route, without)] == [True, False]


def test_float64_is_computed_in_fp32_with_a_notice(alone):
    case = Case.parse("(double[4] x) => (double[4] y) { y = Mul(x, x) }")
    with pytest.warns(AccelcWarning, match="float64 values in fp32"):
        artifact = accelc.compile(case.save("double.onnx"), target="webgpu", budget=0)
    with artifact.load() as session:
        case.assert_right(session.run(case.feeds()), case.feeds())


@pytest.fixture
def rival(monkeypatch):
    """Gives `cuda` an ONNX Runtime that works, on the CPU."""
    route = Route("cuda", "ort", "cpu", device=cpu_device())

    def with_rival(target, index):
        return Survey(target, (route, *(own for own in survey(target, index).routes if own.engine == "tvm")))

    monkeypatch.setattr(sites, "survey", with_rival)
    monkeypatch.setattr(OrtEngine, "space", lambda _, route, *__: Space(route, route.default))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("image", "reject"), ("address", "lost"), ("memory", "no memory"), ("", "needs 2 MiB, and Small has 1")],
)
def test_a_fault_costs_only_that_candidate_and_is_named(cuda_stub, rival, monkeypatch, fault, cause):
    cuda_stub.have(("Small", "sm_89", 4, 1 if not fault else 1024))
    cuda_stub.fail(fault)
    if fault in ("image", ""):  # these show only once the whole model is loaded
        monkeypatch.setattr(Builder, "search_kernels", lambda *_: None)
    model = Case.parse("(float[2, 1024] x) => (float[2, 512] y) { y = MatMul(x, w) }", w=(1024, 512))
    (variant,) = accelc.compile(model.save("model.onnx"), target="cuda", budget=600).variants
    (ours,) = variant.measurements.eliminated
    assert (variant.engine, ours.engine, ours.status) == ("ort", "tvm", "failed")
    assert cause in ours.reason


def test_code_that_is_asked_for_ships_whichever_engine_wins_and_tuning_keeps_it(cuda_stub, rival, prepared):
    folder = shutil.copytree(prepared.path, "copy")
    (variant,) = accelc.tune(folder, target="cuda", budget=0).new_variants
    assert (variant.status, variant.engine, variant.architectures) == ("tuned", "ort", ("sm_89", "sm_86"))
    assert variant.untuned[-1].engine == "tvm"


def test_each_architecture_gets_real_code_in_its_own_target(prepared):
    held = {variant.target: variant.architectures for variant in prepared.variants}
    assert held == {"rocm": ("gfx1201", "gfx90a"), "cuda": ("sm_86",), "dml": ("wgsl",)}
    for variant in prepared.variants:
        assert (variant.status, variant.engine) == ("prepared", "tvm")
        with zipfile.ZipFile(prepared.path / variant.files["library"]) as library:
            kernels = {name: library.read(name) for name in library.namelist() if not name.endswith(".json")}
        assert {name.partition("/")[0] for name in kernels} == set(variant.architectures)
        assert all((b"@compute" if variant.target == "dml" else b"\x7fELF") in code for code in kernels.values())
    assert "own kernels for: gfx1201, gfx90a." in invoke("inspect", prepared.path).stdout
    requirements = [(prepared.path / f"variants/{v.name}/requirements.txt").read_text() for v in prepared.variants]
    assert requirements == ["numpy>=2\n", "numpy>=2\n", f"numpy>=2\nwgpu=={metadata.version('wgpu')}\n"]


def test_a_prepared_variant_is_checked_when_it_is_loaded(prepared, cuda_stub):
    """The stub's kernels compute nothing."""
    with pytest.raises(accelc.CheckError, match="With default settings"):
        accelc.load(prepared, "cuda")
    cuda_stub.have(("Old", "sm_75", 14, 4096))
    with pytest.raises(UnavailableError, match="kernels are for sm_86, and Old is sm_75"):
        accelc.load(prepared, "cuda")


@pytest.mark.skipif(sys.platform == "win32", reason="It is about other systems.")
def test_a_dml_variant_does_not_run_on_another_systems_vulkan(prepared, own_home):
    installed("lavapipe")
    with pytest.raises(UnavailableError, match="DirectML"):
        accelc.load(prepared, "dml")


def test_what_was_prepared_without_its_device_runs_on_it_and_is_then_tuned(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("VK_DRIVER_FILES", "absent.json")
        with pytest.warns(AccelcWarning, match="is prepared"):
            artifact = accelc.compile(save_dense("dense.onnx"), target="webgpu", engine="tvm")
    leave_only_our_routes(monkeypatch)
    assert_runs_our_kernels_untuned(artifact, "prepared without")
    assert [(variant.status, variant.engine) for variant in accelc.tune(artifact, budget=0).variants] == [
        ("tuned", "tvm")
    ]


def test_an_architecture_brings_its_target_along(dense_artifact):
    with pytest.warns(AccelcWarning, match="is prepared"):
        (variant,) = accelc.tune(dense_artifact, provider="hip", arch="gfx1030").new_variants
    assert (variant.target, variant.architectures) == ("rocm", ("gfx1030",))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"arch": "radeon"}, "no architecture 'radeon'"),
        ({"arch": "avx2", "target": "dml"}, "is for the target cpu, and not for dml"),
        ({"arch": "gfx1199"}, "LLVM cannot compile .* gfx1199"),
        ({"arch": "sm_99"}, "NVRTC cannot compile .* sm_99"),
        ({"arch": "sm_89", "target": "dml"}, "is for the target cuda, and not for dml"),
        ({"arch": "sm_89", "engine": "ort"}, "rules out"),
    ],
)
def test_a_bad_architecture_is_refused_before_the_model_is_read(options, problem):
    with pytest.raises(InputError, match=problem):
        accelc.compile("absent.onnx", **options)
