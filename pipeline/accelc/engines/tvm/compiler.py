"""Joins the front end, the search and a device's templates. They import TVM, so they are imported only when used."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from accelc.engines.base import WHOLE, Candidate, Compiled, KernelRecord, Share
from accelc.runtime.devices import Device
from accelc.runtime.runners.tvm_native import import_without_torch

from .cpu import Processor, instruction_set
from .gpu import TRAITS, Gpu

if TYPE_CHECKING:
    from .frontend import DeviceTraits
    from .frontend.network import LoweredNetwork
    from .ops import Op
    from .search import Rig, Schedule

CPU_TEMPLATES_VERSION = 2
GPU_TEMPLATES_VERSION = 1
"""Raise one of these when a change to a template makes its recorded schedules invalid or their times misleading, or
when cached builds must be made again."""
_NO_DOUBLES = "On a GPU, the tvm engine computes this model's float64 values in fp32."


class TvmCompiler(ABC):
    def search(
        self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], seconds: float, share: Share = WHOLE
    ) -> Iterator[KernelRecord]:
        deadline = time.monotonic() + seconds
        network = self._lowered(graph, candidate)
        from .search import search

        yield from search(network, self._rig(candidate), known, deadline, share, _largest_winograd(candidate))

    def _lowered(self, graph: Path, candidate: Candidate) -> "LoweredNetwork":
        import_without_torch("tvm")
        from .frontend.pipeline import lower

        return lower(graph, self._traits(candidate))

    @abstractmethod
    def _traits(self, candidate: Candidate) -> "DeviceTraits": ...

    @abstractmethod
    def _rig(self, candidate: Candidate) -> "Rig": ...


@dataclass(frozen=True)
class CpuCompiler(TvmCompiler):
    def kind_of(self, device: Device) -> str:
        return f"{instruction_set(device.features).name}-{device.threads}threads-{_edition(CPU_TEMPLATES_VERSION)}"

    def build(self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], folder: Path) -> Compiled:
        network = self._lowered(graph, candidate)
        from .cpu.linker import link

        schedules = _best(network, self._rig(candidate), known, candidate)
        files = link(network, schedules, _processor(candidate), folder)
        return Compiled(files, _keys(network), network.notices(), _spreads(schedules))

    def _traits(self, candidate: Candidate) -> "DeviceTraits":
        return _processor(candidate).traits

    def _rig(self, candidate: Candidate) -> "Rig":
        from .cpu.rig import CpuRig

        return CpuRig(_processor(candidate))


@dataclass(frozen=True)
class GpuCompiler(TvmCompiler):
    gpus: tuple[Gpu, ...]
    """The first is the one that is searched, and that kernel records are for. The others keep default schedules."""
    provider: str = ""
    device_index: int = 0

    def kind_of(self, device: Device) -> str:
        """Drivers come and go, but what is fast on a card stays much the same."""
        return f"{self.provider}-{device.name or self.gpus[0].architecture}-{_edition(GPU_TEMPLATES_VERSION)}"

    def build(self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], folder: Path) -> Compiled:
        network = self._lowered(graph, candidate)
        from .gpu.linker import link
        from .gpu.rig import GpuRig

        schedules = {
            gpu: _best(network, GpuRig(gpu), known if gpu == self.gpus[0] else (), candidate) for gpu in self.gpus
        }
        has_doubles = any(view.dtype == "float64" for launch in network.launches for view in launch.tensors)
        notices = network.notices() + (_NO_DOUBLES,) * has_doubles
        return Compiled(link(network, schedules, folder), _keys(network), notices, _spreads(*schedules.values()))

    def _traits(self, candidate: Candidate) -> "DeviceTraits":
        return TRAITS

    def _rig(self, candidate: Candidate) -> "Rig":
        from .gpu.rig import GpuRig

        return GpuRig(self.gpus[0], self.provider, self.device_index)


def _edition(templates: int) -> str:
    """A machine may have a launcher and no TVM. That costs only this engine's candidates, when they are built."""
    version = next((found.version for found in metadata.distributions(name="apache-tvm")), "")
    return f"tvm{version}-templates{templates}"


def _processor(candidate: Candidate) -> Processor:
    return Processor.here(int(candidate.settings["threads"]))


def _best(
    network: "LoweredNetwork", rig: "Rig", known: Sequence[KernelRecord], candidate: Candidate
) -> "dict[Op, Schedule]":
    from .search import best_schedules

    return best_schedules(network, rig, known, _largest_winograd(candidate))


def _largest_winograd(candidate: Candidate) -> float:
    return float(candidate.settings.get("largest_winograd", math.inf))


def _spreads(*choices: "dict[Op, Schedule]") -> bool:
    return any("winograd" in schedule for chosen in choices for schedule in chosen.values())


def _keys(network: "LoweredNetwork") -> tuple[str, ...]:
    return tuple(sorted({launch.op.key for launch in network.launches}))
