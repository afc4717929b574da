"""`accelc inspect --profile` finds the model's layers behind each engine's kernels."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from rich.console import Console

from accelc.bench.profile import Layer, Profile, layers_of
from accelc.graph.store import open_graph
from accelc.measure import kernels as profiler
from accelc.measure.flops import sized
from accelc.measure.peak import Peak
from accelc.reports.profile import profile_report
from accelc.runtime.runner import Plan
from toolkit import cli, edit_manifest

NETWORK = """
    <ir_version: 10, opset_import: ["": 20]>
    network (float[1, 16, 64, 64] x) => (float[1, 10] y) {
        [wide] a = Conv<pads=[1, 1, 1, 1]>(x, w) [relu] b = Relu(a)
        [pool] c = MaxPool<kernel_shape=[8, 8], strides=[8, 8]>(b) [flat] d = Flatten(c) [head] y = MatMul(d, dense)
    }"""
CONV_FLOPS, RELU_FLOPS = 2 * 64 * 64 * 32 * 16 * 9, 64 * 64 * 32
FEEDS = {"x": np.ones((1, 16, 64, 64), np.float32)}


def save_network(path):
    model, random = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in (("w", (32, 16, 3, 3)), ("dense", (32 * 8 * 8, 10))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(("engine", "provider"), [("tvm", "llvm"), ("ort", "cpu"), ("openvino", "openvino")])
def test_each_engine_gives_the_layers_with_their_work(workshop, monkeypatch, engine, provider):
    path = save_network(workshop.folder / "graph.onnx")
    plan = workshop.plan(workshop.build(path)) if engine == "tvm" else Plan(engine, provider, path.name)
    monkeypatch.setattr(profiler, "scratch_folder", lambda: workshop.folder)
    monkeypatch.setattr(profiler, "_MOST_RUNS", 3)
    _, _, kernels = profiler.time_kernels(plan, FEEDS)
    layers = {layer.name: layer for layer in layers_of(sized(open_graph(path), {}), kernels, engine)}
    assert [name for name in layers if name in ("wide", "pool", "head")] == ["wide", "pool", "head"]
    wide = layers["wide"]
    assert (wide.operators, wide.shape, wide.flops) == (("Conv", "Relu"), (1, 32, 64, 64), CONV_FLOPS + RELU_FLOPS)
    assert wide.ms > 0
    assert sum(layer.ms for layer in layers.values()) == pytest.approx(1e3 * sum(k.seconds for k in kernels))


def test_the_command_adds_profiles_to_the_manifest(dense_artifact):
    done = cli("inspect", dense_artifact, "--profile", "--json")
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    (profile,) = document["profiles"]
    assert profile["variant"] == document["variants"][0]["name"]
    assert profile["peak"]["gflops"] > 0
    assert [layer["flops"] for layer in profile["layers"] if "Gemm" in layer["operators"]] == [2 * 2 * 64 * 96]


def test_a_variant_whose_code_cannot_run_here_is_not_profiled(dense_artifact):
    edit_manifest(dense_artifact, lambda manifest: manifest["variants"][0].update(features=["sve9"]))
    done = cli("inspect", dense_artifact, "--profile")
    assert (done.returncode, done.stdout) == (3, "")
    assert "lacks sve9" in done.stderr


def shown(layers, peak=Peak(100.0, 20.0), launches_only=False):  # noqa: B008
    console = Console(width=150, record=True)
    console.print(
        profile_report(
            Profile("v", "A device", "ort", "cpu", "fp32", 5, 4.0, 10**8, peak, peak is None, launches_only, layers)
        )
    )
    return [" ".join(line.split()) for line in console.export_text().splitlines()]


def test_the_report_sets_rates_against_the_peak_and_keeps_names_as_text():
    lines = shown(
        [Layer("[bold]a\x1b", ("Conv", "Relu"), 3.0, (1, 8), 15 * 10**7, 6 * 10**6), Layer("b", ("Pad",), 1.0)]
    )
    assert "[bold]a Conv Relu 1x8 3.00 75% 50.0 50% 2.00" in lines
    assert "By operator: Conv 75%, Pad 25%." in lines
    assert any("4.00 ms, 25.0 GFLOPS, 25% of the peak" in line for line in lines)


def test_the_report_gives_no_rates_for_times_that_are_not_the_devices():
    lines = shown([Layer(f"n{number}", ("Conv",), 1.0, (1,), 10**9) for number in range(50)], None, launches_only=True)
    assert {"n0 Conv 1 1.00 2%", "10 more 10.0 20%"} <= set(lines)
    assert all(any(caveat in line for line in lines) for caveat in ("software adapter", "host takes to start"))
