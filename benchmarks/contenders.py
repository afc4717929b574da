"""The ways of running a model that `peers.py` compares. Each is made in a process of its own, with its own defaults."""

import tempfile
from pathlib import Path

import numpy as np
import psutil

import accelc
from accelc.support.timing import time_calls


class Contender:
    def __init__(self, make, arguments, feeds):
        self.run, self._feeds = make(*arguments), feeds

    def outputs(self):
        return [np.asarray(array) for array in self.run(self._feeds)]

    def time(self, calls):
        return time_calls(lambda: self.run(self._feeds), calls)


def pytorch(model: str, compiled: bool, precision: str = "fp32"):
    import torch
    import torch._inductor.config

    from accelc.sources.options import SourceOptions
    from accelc.sources.origins import locate

    loaded = locate(model, SourceOptions()).load(None, SourceOptions())
    loaded.module.eval()
    torch._inductor.config.freezing = True
    forward = torch.compile(loaded.outputs) if compiled else loaded.outputs

    def run(feeds):
        with torch.no_grad(), torch.autocast("cpu", enabled=precision == "bf16"):
            outputs = forward({name: torch.from_numpy(array) for name, array in feeds.items()})
        return [(tensor.float() if tensor.is_floating_point() else tensor).numpy() for tensor in outputs.values()]

    return run


def onnx_runtime(graph: Path):
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def quantised_dynamically(graph: Path):
    """For a transformer, this is often faster than ONNX Runtime's static quantisation."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(graph, quantised := Path(folder, "quantised.onnx"), op_types_to_quantize=["MatMul"])
        return onnx_runtime(quantised)


def openvino(graph: Path, precision: str = "fp32"):
    from accelc.runtime.runners.openvino import ov  # the package itself, with its telemetry off

    compiled = ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": precision.replace("fp", "f")})
    request = compiled.create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True).to_tuple()


def artifact(folder: Path, precision: str):
    session = accelc.load(folder, target="cpu", precision=precision)
    return lambda feeds: list(session.run(feeds).values())


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss
