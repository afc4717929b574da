"""accelc's own kernels, as the tuner sees them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from accelc.engines.base import Engine, Route, Space, Tweak
from accelc.engines.kernel_times import KernelTime, NamedNodes
from accelc.engines.tvm.compiler import CpuCompiler
from accelc.engines.tvm.cpu import instruction_set
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Arrays

if TYPE_CHECKING:
    import onnx_ir as ir


class TvmEngine(Engine):
    routes = (Route("cpu", "tvm", "llvm", ("apache-tvm-ffi", "apache-tvm-ffi-orcjit"), ("fold",)),)

    def space(self, route: Route, operators: Mapping[str, int], stateful: bool = False) -> Space:
        """One candidate: its choices are made kernel by kernel, in the compiler's own search."""
        default = replace(route.default, settings={"threads": route.device.threads})
        return Space(route, default, remedy=Tweak({"largest_winograd": 2}), compiler=CpuCompiler())

    def gains_from(self, precision: str, route: Route) -> bool:
        return precision == "int8" and instruction_set(route.device.features).dot is not None

    def time_kernels(self, runner: Any, root: Path, plan: Plan, feeds: Arrays, runs: int) -> Iterator[KernelTime]:
        return (KernelTime(tuple(names), median(seconds)) for names, seconds in runner.profile(feeds, runs))

    def nodes_of(self, kernel: KernelTime, nodes: NamedNodes) -> "list[ir.Node]":
        return [nodes.by_result[name] for name in kernel.names if name in nodes.by_result]
