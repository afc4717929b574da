import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import accelc
from accelc.conformance.cases import RECURRENT, Case, ints
from accelc.conformance.in_worker import feed_back
from accelc.runtime.devices import Device
from accelc.runtime.errors import EngineError, InputError
from accelc.runtime.runner import Plan, runner_class
from accelc.targets import hardware, survey
from accelc.targets.registry import OPENCL
from accelc.workers.runner import find_devices
from conformance import in_worker
from conformance.rig import Rig
from target_options import installed


def load(case, folder="模型 é", **settings):
    Path(folder).mkdir(exist_ok=True)
    case.save(Path(folder, "model.onnx"))
    return runner_class("openvino", "openvino")(
        Path(folder), Plan("openvino", "openvino", "model.onnx", settings=settings)
    )


def test_outputs_keep_their_names_and_inputs_their_values_whatever_is_merged_or_unused():
    case = Case.parse(
        """(float[4] x, float unused, float by, bool[4] flags) => (z, a, same, total, kept, negated) {
            z = Mul(x, by)
            a = Identity(z)
            same = Identity(x)
            total = ReduceSum<keepdims = 0>(x)
            kept = NonZero(flags)
            negated = Not(flags)
        }"""
    )
    runner, all_feeds = load(case), [case.feeds(seed) for seed in range(3)]
    all_feeds[0]["x"].flags.writeable = False
    for seed, outputs in enumerate([runner.run(feeds) for feeds in all_feeds]):
        case.assert_right(outputs, case.feeds(seed))
        assert not np.shares_memory(outputs["same"], all_feeds[seed]["x"])
        np.testing.assert_equal(all_feeds[seed], case.feeds(seed))


def test_an_operator_that_it_lacks_is_named():
    with pytest.raises(EngineError, match="OpenVINO has no operator Det"):
        load(Case.parse("(float[2, 2] x) => (y) { y = Det(x) }"))


def test_integers_that_it_would_cut_short_are_refused():
    with pytest.raises(InputError, match="beyond 32 bits"):
        load(Case.parse("(int64[1] x) => (y) { y = Add(x, x) }")).run({"x": ints(2**40)})


def test_it_loads_without_telemetry_or_a_framework():
    code = "import sys, accelc.runtime.runners.openvino; print(*(name.partition('.')[0] for name in sys.modules))"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded & {"openvino", "openvino_telemetry", "torch", "tensorflow"} == {"openvino"}


@pytest.fixture
def intel_gpus(tmp_path, monkeypatch, own_home):
    """After a Radeon, two of Intel's that are alike. OpenVINO lists those first."""
    installed("system-and-toolchains.done")
    source = Path(__file__).parents[1] / "stub_driver/opencl_gpus.c"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", tmp_path / "layer.so"], check=True)
    monkeypatch.setenv("OPENCL_LAYERS", str(tmp_path / "layer.so"))
    monkeypatch.setenv("POCL_DEVICES", "pthread pthread pthread")
    # OpenVINO's headers name these, though its plain kernels do not use them.
    alone = "-Dget_max_sub_group_size()=1 -Dget_sub_group_local_id()=0 -Dsub_group_broadcast(x,lane)=(x)"
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", alone)
    monkeypatch.setattr(hardware, "gpu_makers", lambda: {hardware.AMD, hardware.INTEL})


def test_without_an_intel_gpu_it_is_neither_asked_nor_mentioned(monkeypatch, own_home):
    monkeypatch.setattr(hardware, "gpu_makers", lambda: {hardware.AMD})
    monkeypatch.setattr(survey, "find_devices", lambda engine, *_: [Device(engine)])
    found = survey.survey(OPENCL)
    assert ([route.engine for route in found.working], found.failing) == (["tinygrad", "tvm"], [])


FROM_CACHE = """
from dataclasses import replace
from pathlib import Path
from accelc.runtime.manifest import read_manifest
from accelc.runtime.runners.openvino_gpu import OpenVinoGpuRunner

plan = replace(read_manifest(Path("out")).variants[0].plan(), device_index=2)
print(OpenVinoGpuRunner(Path("out"), plan)._compiled.get_property("LOADED_FROM_CACHE"))
"""


def test_on_an_intel_gpu_it_competes_under_opencls_index_and_its_cache_ships(intel_gpus):
    assert [device.index for device in find_devices("openvino", "opencl")] == [1, 2]
    assert find_devices("tvm", "opencl")[0].name == "AMD Radeon Stub"
    artifact = accelc.compile(RECURRENT.save("model.onnx"), target="opencl:2", engine="openvino", budget=0, out="out")
    (variant,) = artifact.manifest.variants
    assert (variant.engine, variant.tuned_on.index, list(variant.files)) == ("openvino", 2, ["cache"])
    assert [outcome.engine for outcome in variant.measurements.finalists] == ["tinygrad"]
    assert subprocess.check_output([sys.executable, "-c", FROM_CACHE], text=True).split() == ["True"]


def test_on_a_gpu_state_stays_there_and_a_mask_can_be_gathered(intel_gpus, tmp_path):
    (route,) = (route for route in OPENCL.routes if route.engine == "openvino")
    case = Case.parse(
        """(float[2, 2] x, bool[2, 2] mask) => (float[2, 2] y, float[2, 2] same) {
            rows = GatherND(mask, order)
            negated = Neg(x)
            y = Where(rows, negated, x)
            same = Identity(x)
        }""",
        order=ints(1, 0).reshape(2, 1),
    )
    feeds = case.feeds() | {"mask": np.array([[True, False], [True, True]])}
    with Rig(replace(route, device=Device("", 1)), tmp_path).load(case) as runner:
        case.assert_right(runner.run(feeds), feeds)
        first, second, third = runner.loaded.call(feed_back, feeds, 2)
        assert "y" not in runner.loaded.call(in_worker.outputs_on_the_host, feeds)
    np.testing.assert_array_equal([second, third], [first * [[-1, -1], [-1, 1]], first])
