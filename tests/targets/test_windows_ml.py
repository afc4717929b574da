"""The providers of Windows ML's catalogue, against a fake of it. The WebGPU plugin takes the same route for real."""

import json
import sys
from pathlib import Path

import pytest

import accelc
from accelc.conformance.cases import DYNAMIC, RECURRENT, Case, ints
from accelc.conformance.in_worker import feed_back
from accelc.engines.registry import engines
from accelc.targets.environments import register
from accelc.targets.registry import DML
from accelc.targets.survey import survey
from conformance.rig import Rig
from fake_vendors import AMDGPU, OPENVINO, QNN, RTX, make_python, take_events
from toolkit import cli

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The fake is made of links.")


@pytest.fixture
def python(own_home, tmp_path):
    return make_python(tmp_path / "windows ml", "windows-ml")


def with_downloaded(python, provider, name):
    Path(python.parents[1], f"{name}.msix").touch()
    for each in ("dml", provider):
        register("dml", each, python)


def test_nothing_is_downloaded_until_the_user_agrees(python):
    def findings(done):
        (target,) = json.loads(done.stdout)["targets"]
        return [item for item in target["providers"] if item["provider"] != "dml"]

    unasked = cli("setup", "dml", "--windows-ml", "--python", python, "--json")
    assert "Windows can download AMD's provider" in unasked.stderr
    assert [item["provider"] for item in findings(unasked)] == ["amdgpu", "tensorrt-rtx", "openvino", "qnn"]
    assert all("not been downloaded" in item["reason"] and "--windows-ml" in item["hint"] for item in findings(unasked))
    assert take_events(python, "download") == []

    agreed = cli("setup", "dml", "--windows-ml", "--python", python, "--json", "--yes")
    assert take_events(python, "download") == [AMDGPU, RTX, OPENVINO, QNN]  # and not that for an NPU
    assert [(item["provider"], item["device"]["index"], item["computed"]) for item in findings(agreed)] == [
        ("amdgpu", 1, True),
        ("amdgpu", 3, True),
        ("tensorrt-rtx", 2, True),
        ("tensorrt-rtx", 5, True),
        ("openvino", 0, True),
        ("qnn", 4, True),
    ]


def test_a_download_that_fails_is_an_error_with_its_cause(python):
    done = cli("setup", "dml", "--windows-ml", "--python", python, "--yes", env={"FAKE_FAULT": "paused"})
    assert (done.returncode, "Windows Update is paused" in done.stderr) == (3, True)


@pytest.mark.parametrize(
    ("provider", "name", "index", "wanted"),
    [
        (
            "amdgpu",
            AMDGPU,
            3,
            {"device_id": "0", "profile": "migraphx", "hip_graph_enable": "1", "exhaustive_tune": "1"},
        ),
        ("tensorrt-rtx", RTX, 2, {"device_id": "1", "enable_cuda_graph": "1"}),
        ("openvino", OPENVINO, 0, {"EXECUTION_MODE_HINT": "ACCURACY", "CACHE_DIR": "/"}),
        ("qnn", QNN, 4, {"backend_type": "gpu"}),
    ],
)
def test_each_gets_its_own_index_for_the_card_and_keeps_its_precision(python, provider, name, index, wanted):
    with_downloaded(python, provider, name)
    (route,) = (route for route in survey(DML, index).working if route.provider == provider)
    rig = Rig(route, Path.cwd())
    candidate = (space := rig.space(RECURRENT)).default
    for tweak in space.tweaks:
        candidate = tweak.applied_to(candidate)
    with rig.load(RECURRENT, candidate) as runner:
        RECURRENT.assert_right(runner.run(RECURRENT.feeds()), RECURRENT.feeds())
    (session,) = take_events(python, "session")
    assert {key: session[name][key][: len(text)] for key, text in wanted.items()} == wanted


def test_qualcomms_refuses_what_it_would_cut_to_32_bits_or_leave_to_the_cpu(python):
    with_downloaded(python, "qnn", QNN)
    (route,) = (route for route in survey(DML, 4).working if route.provider == "qnn")
    rig = Rig(route, Path.cwd())
    with rig.load(Case.parse("(int64[1] x) => (int64[1] y) { y = Mul(x, x) }")) as runner:
        assert runner.run({"x": ints(5)})["y"] == 25
        with pytest.raises(accelc.InputError, match="32 bits"):
            runner.run({"x": ints(2**20)})
    with pytest.raises(accelc.EngineError, match="takes none of the graph's operators: MatMul"), rig.load(DYNAMIC):
        pass


def test_intels_is_guarded_as_openvino_is_on_a_gpu():
    assert engines()["ort"].lapses("openvino") == engines()["openvino"].lapses("opencl")


def test_directml_offers_only_the_adapters_that_windows_numbers(python):
    register("dml", "dml", python)
    (route,) = (route for route in survey(DML).working if route.provider == "dml")
    assert (route.device.index, route.device.name) == (1, "Fake Card")
    (route,) = (route for route in survey(DML, 0).working if route.provider == "dml")
    assert route.device.name == "Fake Arc"


def test_directml_is_not_searched_for_a_setting_that_does_nothing_from_python(python):
    register("dml", "dml", python)
    (route,) = (route for route in survey(DML, 0).working if route.provider == "dml")
    searched = {key for tweak in Rig(route, Path.cwd()).space(RECURRENT).tweaks for key in tweak.settings}
    assert searched == {"metacommands", "graph_fusion", "graph_capture"}


def test_one_competes_with_directml_and_ships_with_its_cache_and_packages(python):
    with_downloaded(python, "amdgpu", AMDGPU)
    artifact = accelc.compile(RECURRENT.save("model.onnx"), target="dml", provider="amdgpu", budget=0, out="out")
    (variant,) = artifact.manifest.variants
    assert (variant.provider, variant.device, list(variant.files)) == ("amdgpu", "Fake Card", ["cache"])
    assert [outcome.provider for outcome in variant.measurements.finalists] == ["dml"]
    assert variant.tuned_on.driver == "AMD's provider 1.8.55.0"
    assert "windowsml==2.5.96" in Path("out/variants", variant.name, "requirements.txt").read_text().split()
    with accelc.load("out") as session:
        RECURRENT.assert_right(session.run(RECURRENT.feeds()), RECURRENT.feeds())
    assert take_events(python, "work") == ["compile"]

    (route,) = (route for route in survey(DML).working if route.provider == "amdgpu")
    with Rig(route, Path.cwd()).load(RECURRENT) as runner:
        runner.loaded.call(feed_back, RECURRENT.feeds(), 1)
    assert take_events(python, "outputs on") == [1]
