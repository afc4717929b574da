from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

from accelc.engines.tvm.engine import TvmEngine
from accelc.engines.tvm.frontend import DeviceTraits
from accelc.runtime.runner import Plan
from accelc.runtime.runners.tvm import TvmRunner
from accelc.runtime.runners.tvm_native import import_without_torch

import_without_torch("tvm")


@dataclass
class Workshop:
    """Makes small graphs from ONNX's text form, compiles them, and compares them with ONNX's NumPy reference."""

    folder: Path
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    space = TvmEngine().space(replace(TvmEngine.routes[0], device=TvmRunner.devices("llvm")[0]), {})

    def floats(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def graph(self, body, feeds, constants=None, outputs="y"):
        header = '<ir_version: 10, opset_import: ["": 20, "custom": 1]>'
        model = onnx.parser.parse_model(f"{header} test () => () {{ {body} }}")
        for name, array in feeds.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
        for name, array in (constants or {}).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
        path = self.folder / "graph.onnx"
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path

    def plan(self, files, threads=2):
        names = {role: path.name for role, path in files.items()}
        return Plan("tvm", "llvm", "graph.onnx", settings={"threads": threads}, files=names)

    def build(self, graph, records=()):
        return self.space.compiler.build(graph, self.space.default, records, self.folder).files

    def load(self, files, threads=2):
        return TvmRunner(self.folder, self.plan(files, threads))

    def compare(self, graph, files, feeds):
        expected = ReferenceEvaluator(str(graph)).run(None, feeds)
        results = self.load(files).run(feeds).values()
        for result, wanted in zip(results, expected, strict=True):
            wanted = np.asarray(wanted)
            largest = np.abs(wanted[np.isfinite(wanted)].astype(float)).max()
            np.testing.assert_allclose(result, wanted, rtol=0, atol=3e-5 * largest, strict=True)

    def check(self, body, feeds, constants=None, outputs="y"):
        """Also gives the names of the operators' classes, in order."""
        from accelc.engines.tvm.frontend.pipeline import lower

        graph = self.graph(body, feeds, constants, outputs)
        self.compare(graph, self.build(graph), feeds)
        return [type(launch.op).__name__ for launch in lower(graph, DeviceTraits()).launches]

    def wander(self, graph, feeds, cpu, moves, start=None):
        """Compares it a few moves from each kernel's default schedule, or from the one that `start` picks."""
        from accelc.engines.tvm.cpu.linker import link
        from accelc.engines.tvm.cpu.templates import template_for
        from accelc.engines.tvm.frontend.pipeline import lower

        network, schedules = lower(graph, cpu.traits), {}
        for op in dict.fromkeys(launch.op for launch in network.launches):
            template = template_for(op, cpu)
            schedule = (start and start(template)) or template.default()
            for _ in range(moves):
                method = schedule.get("winograd")
                options = [other for other in template.alternatives(schedule) if other.get("winograd") == method]
                schedule = options[self.random.integers(len(options))] if options else schedule
            schedules[op] = schedule
        self.compare(graph, link(network, schedules, cpu, self.folder), feeds)
        return network, schedules


@pytest.fixture
def pick(workshop, seed):
    workshop.random = np.random.default_rng(seed)
    return lambda *options: options[workshop.random.integers(len(options))]


@pytest.fixture
def workshop(tmp_path):
    return Workshop(tmp_path)
