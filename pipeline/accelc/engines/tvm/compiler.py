"""The TVM engine as the tuner sees it."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from accelc.engines.base import WHOLE, Candidate, KernelRecord, Share
from accelc.runtime.devices import Device, package_version
from accelc.runtime.runners.tvm_native import import_without_torch

from .cpu import Cpu, instruction_set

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
        import_without_torch("tvm")
        from .lowering import lower
        from .search import search

        yield from search(lower(graph), _cpu_for(candidate), known, deadline, share)

    def build(self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], folder: Path) -> dict[str, Path]:
        import_without_torch("tvm")
        from .linking import link
        from .lowering import lower
        from .search import best_schedules

        network, cpu = lower(graph), _cpu_for(candidate)
        schedules = best_schedules(network, cpu, known, float(candidate.settings.get("largest_winograd", math.inf)))
        return link(network, schedules, cpu, folder)


def _cpu_for(candidate: Candidate) -> Cpu:
    return Cpu.here(int(candidate.settings["threads"]))
