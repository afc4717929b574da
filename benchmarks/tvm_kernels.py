"""Times single layers: accelc's own kernels against default ONNX Runtime and OpenVINO, in alternating rounds.

Each layer reads and writes ONNX's layout, which in a network only the first and last do.
"""

import argparse
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from accelc.engines.tvm.engine import TvmEngine
from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.runtime.compare import DEFAULT_TOLERANCE, compare
from accelc.runtime.devices import cpu_device
from accelc.runtime.runner import Plan, runner_class
from accelc.support.timing import time_calls

SAME = "pads=[1, 1, 1, 1]"
LAYERS = {
    "3x3, 56x56x64": (f"Conv<{SAME}>", (1, 64, 56, 56), (64, 64, 3, 3)),
    "3x3, 28x28x128": (f"Conv<{SAME}>", (1, 128, 28, 28), (128, 128, 3, 3)),
    "3x3, 14x14x256": (f"Conv<{SAME}>", (1, 256, 14, 14), (256, 256, 3, 3)),
    "3x3, 7x7x512": (f"Conv<{SAME}>", (1, 512, 7, 7), (512, 512, 3, 3)),
    "1x1, 14x14x1024 to 256": ("Conv", (1, 1024, 14, 14), (256, 1024, 1, 1)),
    "Depthwise 3x3, 56x56x144": (f"Conv<{SAME}, group=144>", (1, 144, 56, 56), (144, 1, 3, 3)),
    "Dense, 128x768 to 3072": ("MatMul", (128, 768), (768, 3072)),
}
PEERS = {"ort": "cpu", "openvino": "openvino"}


def save_layer(path, operator, x, weights):
    text = f"""<ir_version: 10, opset_import: ["": 20]>
        layer (float{list(x.shape)} x) => (float{["?"] * x.ndim} y) {{ z = {operator}(x, w) y = Relu(z) }}"""
    model = onnx.parser.parse_model(text.replace("'", ""))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(onnx.shape_inference.infer_shapes(model), path)


def compile_layer(path, seconds):
    space = TvmEngine().space(replace(TvmEngine.routes[0], device=cpu_device()), {})
    records = list(space.compiler.search(path, space.default, [], seconds))
    files = space.compiler.build(path, space.default, records, path.parent).files
    names = {role: file.name for role, file in files.items()}
    return Plan("tvm", "llvm", path.name, settings=space.default.settings, files=names)


def time_layer(name, seconds, rounds):
    operator, *shapes = LAYERS[name]
    x, weights = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes)
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "layer.onnx")
        save_layer(path, operator, x, weights)
        plans = [compile_layer(path, seconds), *(Plan(*peer, path.name) for peer in PEERS.items())]
        runners = {
            p.engine: stack.enter_context(closing(runner_class(p.engine, p.provider)(path.parent, p))) for p in plans
        }
        calls = {engine: partial(runner.run, {"x": x}) for engine, runner in runners.items()}
        if problem := compare([calls["tvm"]()], [calls["ort"]()], DEFAULT_TOLERANCE).problem:
            raise SystemExit(f"{name}: {problem}")
        timing = Rounds({engine: partial(time_calls, call) for engine, call in calls.items()})
        timing.run(rounds)
    times = {engine: percentile_ms(timing.times[engine], 50) for engine in calls}
    gain = speedup(timing.times["tvm"], timing.times[min(PEERS, key=times.get)])
    cells = [name, *(f"{ms:.2f}" for ms in times.values()), f"{gain.value:.2f} ({gain.low:.2f}-{gain.high:.2f})"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", type=float, default=0, help="seconds of search for each layer")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{cpu_device().label}, {cpu_device().threads} threads, milliseconds\n")
    print("| Layer | accelc | ONNX Runtime | OpenVINO | Over the faster |\n|---|---|---|---|---|")
    for name in LAYERS:
        time_layer(name, arguments.search, arguments.rounds)


if __name__ == "__main__":
    main()
