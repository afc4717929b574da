"""Workshops for the TVM engine's kernels, on the processor and on software GPUs."""

import os
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator

from accelc.engines.base import Candidate
from accelc.engines.tvm.compiler import GpuCompiler
from accelc.engines.tvm.cpu import AVX2, AVX512, NEON, Processor
from accelc.engines.tvm.cpu import linker as cpu_linker
from accelc.engines.tvm.cpu import templates as cpu_templates
from accelc.engines.tvm.engine import TvmEngine
from accelc.engines.tvm.frontend import DeviceTraits
from accelc.engines.tvm.frontend.pipeline import lower
from accelc.engines.tvm.gpu import TRAITS, Gpu
from accelc.engines.tvm.gpu import linker as gpu_linker
from accelc.engines.tvm.gpu import templates as gpu_templates
from accelc.runtime.errors import UnavailableError
from accelc.runtime.runner import Plan
from accelc.runtime.runners.tvm import TvmRunner
from accelc.runtime.runners.tvm_gpu import GpuRunner
from accelc.runtime.tensors import AxisRange, Signature, TensorSpec
from target_options import missing


@dataclass
class Workshop:
    """Makes small graphs from ONNX's text form, compiles them, and compares them with ONNX's NumPy reference."""

    folder: Path
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    tolerance: float = 3e-5
    """Of the largest result."""
    settings: dict = field(default_factory=dict)
    """Of the candidate, beside its default's."""
    winograd_sides = (2, 3, 4, 5, 6)
    space = TvmEngine().space(replace(TvmEngine.routes[0], device=TvmRunner.devices("llvm")[0]), {})

    def floats(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def graph(self, body, feeds, constants=None, outputs="y", shapes=None):
        """`shapes` has those of the inputs whose axes are open, with a name for each such axis."""
        header = '<ir_version: 10, opset_import: ["": 20, "custom": 1]>'
        model = onnx.parser.parse_model(f"{header} test () => () {{ {body} }}")
        for name, array in feeds.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(
                onnx.helper.make_tensor_value_info(name, kind, (shapes or {}).get(name, array.shape))
            )
        for name, array in (constants or {}).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
        path = self.folder / "graph.onnx"
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path

    def plan(self, files, threads=2):
        names = {role: path.name for role, path in files.items()}
        return Plan("tvm", "llvm", "graph.onnx", settings={"threads": threads}, files=names)

    @property
    def candidate(self):
        return replace(self.space.default, settings=self.space.default.settings | self.settings)

    @property
    def compiler(self):
        return self.space.compiler

    def build(self, graph, records=()):
        return self.compiler.build(graph, self.candidate, records, self.folder).files

    def load(self, files, threads=2):
        return TvmRunner(self.folder, self.plan(files, threads))

    def compare(self, graph, files, feeds):
        self.compare_runner(graph, self.load(files), feeds)

    def compare_runner(self, graph, runner, feeds):
        expected = ReferenceEvaluator(str(graph)).run(None, feeds)
        results = runner.run(feeds).values()
        for result, wanted in zip(results, expected, strict=True):
            wanted = np.asarray(wanted)
            largest = np.abs(wanted[np.isfinite(wanted)].astype(float)).max()
            np.testing.assert_allclose(result, wanted, rtol=0, atol=self.tolerance * largest, strict=True)

    def check(self, body, feeds, constants=None, outputs="y"):
        """Also gives the names of the operators' classes, in order."""
        graph = self.graph(body, feeds, constants, outputs)
        self.compare(graph, self.build(graph), feeds)
        return [type(launch.op).__name__ for launch in self.lower(graph).launches]

    def check_open(self, body, shapes, sizes, constants=None, outputs="y", made=None, largest=600):
        """Compiles once, for the first of `sizes`, and compares at each. `made` makes the inputs that are no floats."""

        def feeds_of(each):
            fixed = {name: [each.get(axis, axis) for axis in shape] for name, shape in shapes.items()}
            return {name: (made or {}).get(name, self.floats)(*shape) for name, shape in fixed.items()}

        example = feeds_of(sizes[0])
        graph = self.graph(body, example, constants, outputs, shapes)
        inputs = tuple(TensorSpec(name, shape, example[name].dtype) for name, shape in shapes.items())
        compiler = self.compiler.for_inputs(
            Signature(inputs, (), {axis: AxisRange(1, largest) for axis in sizes[0]}), example
        )
        runner = self.load(compiler.build(graph, self.candidate, (), self.folder).files)
        for each in sizes:
            self.compare_runner(graph, runner, feeds_of(each))
        return runner

    def wander(self, graph, feeds, device, moves, start=None):
        """Compares it a few moves from each kernel's default schedule, or from the one that `start` picks."""
        network, schedules = self.lower(graph, device), {}
        for op in dict.fromkeys(launch.op for launch in network.launches):
            template = self.template(op, device)
            schedule = (start and start(template)) or template.default()
            for _ in range(moves):
                method = schedule.get("winograd")
                options = [other for other in template.alternatives(schedule) if other.get("winograd") == method]
                schedule = options[self.random.integers(len(options))] if options else schedule
            schedules[op] = schedule
        self.compare(graph, self.link(network, schedules, device), feeds)
        return network, schedules

    def check_schedules(self, seed, body, feeds, constants=None, start=None):
        """On one of its `devices`, and with schedules, that the seed picks."""
        graph = self.graph(body, feeds, constants)
        return self.wander(graph, feeds, self.devices[seed % len(self.devices)], seed % 4, start)[1]

    @property
    def devices(self):
        """LLVM splits vectors that are too wide, so every family's tiles run on this processor.

        A tiny cache makes small tensors split as large ones do.
        """
        here = Processor.here(threads=3)
        own = here.instructions.llvm_cpu
        kinds = ((AVX512, 4096, 3), (AVX2, 2048, 1), (NEON, here.cache, 32))
        return [
            Processor(replace(family, llvm_cpu=own, is_x86=here.instructions.is_x86), threads, cache)
            for family, cache, threads in kinds
        ]

    def lower(self, graph, cpu=None):
        return lower(graph, cpu.traits if cpu else DeviceTraits())

    def template(self, op, cpu):
        return cpu_templates.template_for(op, cpu)

    def link(self, network, schedules, cpu):
        return cpu_linker.link(network, schedules, cpu, self.folder)


@dataclass
class GpuWorkshop(Workshop):
    provider: str = "vulkan"
    architecture: str = ""
    """Picks among the devices of a stub or an emulator."""
    winograd_sides = (2, 4)

    def __post_init__(self):
        """A card can stand in for the software devices."""
        if self.provider in EVERYWHERE:
            self.provider = os.environ.get("ACCELC_TEST_PROVIDER", self.provider)

    @property
    def device(self):
        if self.architecture:
            return next(d for d in GpuRunner.devices(self.provider) if d.gpu.architecture == self.architecture)
        return software_gpu(self.provider)

    @property
    def gpu(self):
        return Gpu.of(self.device.gpu)

    @property
    def devices(self):
        """The number of units decides how work is shared out, and so stands for small and large cards."""
        return [replace(self.gpu, units=units, shared_bytes=32 * 1024) for units in (1, 128, 12)]

    @property
    def candidate(self):
        return Candidate("webgpu", "tvm", self.provider, settings=self.settings)

    @property
    def compiler(self):
        return GpuCompiler((self.gpu,), self.provider, self.device.index)

    def plan(self, files):
        names = {role: path.name for role, path in files.items()}
        return Plan("tvm", self.provider, "graph.onnx", self.device.index, files=names)

    def load(self, files):
        return GpuRunner(self.folder, self.plan(files))

    def lower(self, graph, gpu=None):
        return lower(graph, TRAITS)

    def template(self, op, gpu):
        return gpu_templates.template_for(op, gpu)

    def link(self, network, schedules, gpu):
        return gpu_linker.link(network, {gpu: schedules}, self.folder)


@cache
def software_gpu(provider):
    try:
        return GpuRunner.devices(provider)[0]
    except UnavailableError as error:
        missing(error.message)


def workshop_on(provider, folder):
    return Workshop(folder) if provider == "llvm" else GpuWorkshop(folder, provider=provider)


EVERYWHERE = ("llvm", "vulkan", "opencl")
"""The providers that run without a GPU."""
