"""The TVM engine as the tuner sees it."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from accelc.engines.base import WHOLE, Candidate, Compiled, KernelRecord, Share
from accelc.engines.tvm.cpu import Cpu, instruction_set
from accelc.runtime.devices import Device, package_version
from accelc.runtime.runners.tvm_native import import_without_torch

if TYPE_CHECKING:
    from accelc.engines.tvm.network import Network

TEMPLATES_VERSION = 2
"""Raise this when a change to a kernel makes its recorded schedules invalid or their times misleading, or
when cached builds must be made again."""


@dataclass(frozen=True)
class TvmCompiler:
    def kind_of(self, device: Device) -> str:
        family = instruction_set(device.features).name
        return f"{family}-{device.threads}threads-tvm{package_version('apache-tvm')}-templates{TEMPLATES_VERSION}"

    def search(
        self,
        graph: Path,
        candidate: Candidate,
        known: Sequence[KernelRecord],
        seconds: float,
        share: Share = WHOLE,
    ) -> Iterator[KernelRecord]:
        deadline = time.monotonic() + seconds
        network, cpu = _lowered(graph, candidate)
        from accelc.engines.tvm.search import search

        yield from search(network, cpu, known, deadline, share)

    def build(self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], folder: Path) -> Compiled:
        network, cpu = _lowered(graph, candidate)
        from accelc.engines.tvm.linking import link
        from accelc.engines.tvm.search import best_schedules

        schedules = best_schedules(network, cpu, known, float(candidate.settings.get("largest_winograd", math.inf)))
        return Compiled(link(network, schedules, cpu, folder), tuple({step.kernel.name for step in network.steps}))


def _lowered(graph: Path, candidate: Candidate) -> tuple["Network", Cpu]:
    import_without_torch("tvm")
    from accelc.engines.tvm.lowering import lower

    cpu = Cpu.here(int(candidate.settings["threads"]))
    return lower(graph, cpu), cpu
