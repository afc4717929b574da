"""Joins the front end, the search and the CPU's templates. They import TVM, so they are imported only when used."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from accelc.engines.base import WHOLE, Candidate, Compiled, KernelRecord, Share
from accelc.runtime.devices import Device, package_version
from accelc.runtime.runners.tvm_native import import_without_torch

from .cpu import Processor, instruction_set

if TYPE_CHECKING:
    from .cpu.rig import CpuRig
    from .frontend.network import LoweredNetwork

TEMPLATES_VERSION = 2
"""Raise this when a change to a template makes its recorded schedules invalid or their times misleading, or
when cached builds must be made again."""


@dataclass(frozen=True)
class TvmCompiler:
    def kind_of(self, device: Device) -> str:
        family = instruction_set(device.features).name
        return f"{family}-{device.threads}threads-tvm{package_version('apache-tvm')}-templates{TEMPLATES_VERSION}"

    def search(
        self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], seconds: float, share: Share = WHOLE
    ) -> Iterator[KernelRecord]:
        deadline = time.monotonic() + seconds
        network, rig = _lowered(graph, candidate)
        from .search import search

        yield from search(network, rig, known, deadline, share)

    def build(self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], folder: Path) -> Compiled:
        network, rig = _lowered(graph, candidate)
        from .cpu.linker import link
        from .search import best_schedules

        schedules = best_schedules(network, rig, known, float(candidate.settings.get("largest_winograd", math.inf)))
        keys = sorted({op.key for op in schedules})
        return Compiled(link(network, schedules, rig.cpu, folder), tuple(keys), network.notices())


def _lowered(graph: Path, candidate: Candidate) -> tuple["LoweredNetwork", "CpuRig"]:
    import_without_torch("tvm")
    from .cpu.rig import CpuRig
    from .frontend.pipeline import lower

    cpu = Processor.here(int(candidate.settings["threads"]))
    return lower(graph, cpu.traits), CpuRig(cpu)
