"""accelc's own kernels, as the tuner sees them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from accelc.engines.base import Engine, Route, Space, Tweak
from accelc.engines.kernel_times import KernelTime, NamedNodes
from accelc.engines.tvm.architectures import USUAL
from accelc.engines.tvm.compiler import CpuCompiler, GpuCompiler
from accelc.engines.tvm.cpu import NAMED, InstructionSet, instruction_set
from accelc.engines.tvm.gpu import Gpu
from accelc.runtime.devices import BF16
from accelc.runtime.reduction import BLOCK_BITS
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Arrays

if TYPE_CHECKING:
    import onnx_ir as ir

_REMEDY = Tweak({"largest_winograd": 2})
_WITHOUT_WINOGRAD = Tweak({"largest_winograd": 1})
_WGPU = ("wgpu==0.33.0",)  # the launcher uses its private parts


def _route(target: str, provider: str, packages: tuple[str, ...] = (), *systems: str) -> Route:
    return Route(target, "tvm", provider, packages, ("fold",), systems=systems)


def _for_processor(route: Route, instructions: InstructionSet, compiler: CpuCompiler) -> Space:
    default = replace(route.default, settings={"threads": route.device.threads})
    return Space(route, default, (), _REMEDY, compiler, (instructions.name,), _WITHOUT_WINOGRAD)


class TvmEngine(Engine):
    routes = (
        _route("cpu", "llvm"),
        _route("dml", "d3d12", _WGPU, "win32"),
        _route("dml", "vulkan", _WGPU, "win32"),
        _route("rocm", "hip", (), "linux", "win32"),
        _route("cuda", "cuda", (), "linux", "win32"),
        _route("webgpu", "vulkan", _WGPU, "linux", "win32"),
        _route("webgpu", "d3d12", _WGPU, "win32"),
        _route("webgpu", "metal", _WGPU, "darwin"),
        _route("opencl", "opencl"),
    )
    uses_environments = False  # they have no TVM

    def space(self, route: Route, operators: Mapping[str, int], stateful: bool = False) -> Space:
        """One candidate: its choices are made kernel by kernel, in the compiler's own search."""
        device = route.device
        if route.target == "cpu":
            own = instruction_set(device.features)
            names = [own.name, *route.architectures]
            others = {*names, *["avx2"] * ("avx512" in names)} - {own.name}
            carried = tuple(_for_processor(route, NAMED[name], CpuCompiler(NAMED[name])) for name in sorted(others))
            return replace(_for_processor(route, own, CpuCompiler()), carried=carried)
        gpus = {device.gpu.architecture: Gpu.of(device.gpu)} if device.gpu else {}
        for name in route.architectures or (() if gpus else USUAL[route.target]):
            gpus.setdefault(name, Gpu.typical(name))
        compiler = GpuCompiler(tuple(gpus.values()), route.provider, device.index)
        return Space(route, route.default, (), _REMEDY, compiler, tuple(gpus), _WITHOUT_WINOGRAD)

    def gains_from(self, precision: str, route: Route) -> bool:
        if precision in BLOCK_BITS:
            return True
        if route.target == "cpu":
            own = instruction_set(route.device.features)
            return (precision == "int8" and own.dot is not None) or (precision == "bf16" and BF16 in own.needs)
        return precision == "fp16" and (route.device.gpu is None or route.device.gpu.half)

    def routes_for_code_of(self, route: Route) -> list[Route]:
        """A GPU target's providers all take the same code. A CPU's other architectures have builds of their own."""
        alike = [other for other in self.routes if other.target == route.target != "cpu"]
        return sorted(alike, key=lambda other: other.key != route.key)

    def time_kernels(self, runner: Any, root: Path, plan: Plan, feeds: Arrays, runs: int) -> Iterator[KernelTime]:
        return (KernelTime(tuple(names), median(seconds)) for names, seconds in runner.profile(feeds, runs))

    def nodes_of(self, kernel: KernelTime, nodes: NamedNodes) -> "list[ir.Node]":
        return [nodes.by_result[name] for name in kernel.names if name in nodes.by_result]
