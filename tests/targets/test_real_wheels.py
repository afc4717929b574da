"""The vendors' real wheels with no GPU: as they are, and over a driver that reports success and computes nothing."""

import json
import mmap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import accelc
import fake_vendors
from accelc.conformance.cases import ATTENTION, CONVOLUTIONAL, Case, ints
from accelc.conformance.in_worker import feed_back
from accelc.engines.base import Candidate
from accelc.runtime.errors import AccelcWarning
from accelc.runtime.runner import Plan
from accelc.support.files import files_in
from accelc.targets.environments import interpreter_at, register
from accelc.targets.registry import parse_target
from accelc.workers.runner import RemoteRunner, find_devices
from conformance.rig import Rig
from target_options import installed
from toolkit import cli

TARGET_OF = {"rocm": "rocm", "migraphx": "rocm", "cuda": "cuda"}


@pytest.fixture
def wheels(own_home):
    if any(parse_target(name)[0].absence() is None for name in ("rocm", "cuda")):
        pytest.skip("This machine has a GPU for them.")
    for provider, target in TARGET_OF.items():
        register(target, provider, installed(f"{provider}/bin/python"))
    register("cuda", "tensorrt", installed("cuda/bin/python"))


def over_stub(provider):
    plain = interpreter_at(installed(f"{provider}/bin/python"))
    stubs = {"LD_LIBRARY_PATH": str(installed(f"{provider}/stubs"))}
    interpreter = replace(plain, environment=plain.environment | stubs)
    route = next(route for route in parse_target(TARGET_OF[provider])[0].routes if route.provider == provider)
    return Rig(
        replace(route, device=find_devices("ort", provider, interpreter)[0], interpreter=interpreter), Path.cwd()
    )


def test_doctor_and_bench_say_unavailable_and_why_and_give_no_time(wheels):
    causes = {"rocm": "libhipblas.so", "migraphx": "libmigraphx_c.so", "cuda": "libcuda.so", "tensorrt": "libcuda.so"}
    targets = {target["name"]: target for target in json.loads(cli("doctor", "--json").stdout)["targets"]}
    assert [name for name, target in targets.items() if target["available"]] == ["cpu", "webgpu", "opencl"]
    assert all(targets[name]["software"] and targets[name]["driver"] for name in ("webgpu", "opencl"))
    findings = [*targets["rocm"]["providers"], *targets["cuda"]["providers"]]
    rows = json.loads(cli("bench", CONVOLUTIONAL.save("model.onnx"), "-t", "rocm", "-t", "cuda", "--json").stdout)
    rows = [row for row in rows["results"] if row["target"] != "cpu"]
    assert {(row["status"], row.get("median_ms")) for row in rows} == {("unavailable", None)}
    for entries in (findings, rows):
        reasons = {entry["provider"]: entry["reason"] for entry in entries if entry["engine"] == "ort"}
        assert [provider for provider, library in causes.items() if library not in reasons[provider]] == []


def test_each_prepared_graph_is_right_on_its_wheels_own_cpu_provider(wheels):
    with pytest.warns(AccelcWarning, match="prepared"):
        manifest = accelc.compile(ATTENTION.save("model.onnx"), target=["rocm", "cuda", "dml"], out="out").manifest
    variants = {variant.target: variant for variant in manifest.variants}
    pythons = {f"{provider}/bin/python": target for provider, target in TARGET_OF.items()} | {"windows/python": "dml"}
    for python, target in pythons.items():
        variant = variants[target]
        assert (variant.status, variant.cpu_nodes, variant.measurements) == ("prepared", (), None)
        files = files_in(Path("out"), manifest, variant.needs)
        with RemoteRunner(Plan("ort", "cpu", variant.graph), files, interpreter_at(installed(python))) as runner:
            ATTENTION.assert_right(runner.run(ATTENTION.feeds()), ATTENTION.feeds())


@pytest.mark.parametrize("provider", ["rocm", "cuda"])
def test_the_real_provider_takes_every_tweak_and_the_whole_of_its_graph(provider):
    rig = over_stub(provider)
    space = rig.space(CONVOLUTIONAL)
    tweaked = space.default
    for tweak in space.tweaks:
        tweaked = tweak.applied_to(tweaked)
    for case, candidate in ((CONVOLUTIONAL, tweaked), (ATTENTION, space.default)):
        with rig.load(case, candidate) as runner:
            assert runner.cpu_nodes() == {}
    with rig.load(Case.parse("(float[2, 2] x) => (y) { r = Relu(x) y = Det(r) }"), space.default) as runner:
        assert runner.cpu_nodes() == {"Det": 1}


@pytest.mark.parametrize("provider", ["rocm", "cuda"])
def test_buffers_go_to_the_real_providers_memory_and_back(provider):
    copy = Case.parse("(float[2, 3] x) => (y) { y = Reshape(x, shape) }", shape=ints(2, 3))
    with over_stub(provider).load(
        copy, Candidate(provider, "ort", provider, settings={"optimisation": "none"})
    ) as runner:
        steps = runner.loaded.call(feed_back, copy.feeds(), 2)
    np.testing.assert_array_equal(steps, [copy.feeds()["x"]] * 3)


def test_the_real_migraphx_starts_with_its_options_and_refuses_those_of_amds_builds():
    device = over_stub("migraphx").route.device
    assert (device.driver, device.features) == ("HIP 7.0.0", ())


@pytest.mark.parametrize("build", ["migraphx", "cuda"])
def test_the_fakes_know_only_options_that_the_real_wheels_hold(build):
    """For MIGraphX and TensorRT, which cannot load a graph over the stub."""
    unseen = {key.encode() for options in fake_vendors.BUILDS[build].options.values() for key in options}
    for path in installed(build).glob("lib/*/site-packages/onnxruntime/capi/libonnxruntime_providers_*.so"):
        with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            unseen = {key for key in unseen if content.find(key + b"\0") < 0}
    assert unseen == set()
