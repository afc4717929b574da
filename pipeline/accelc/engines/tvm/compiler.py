"""Joins the front end, the search and a device's templates. They import TVM, so they are imported only when used."""

import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Self

from accelc.engines.base import WHOLE, Candidate, Compiled, KernelRecord, Share, log_stem
from accelc.runtime.devices import Device
from accelc.runtime.kernels.format_1 import import_without_torch
from accelc.runtime.tensors import Arrays, AxisRange, Signature

from .cpu import InstructionSet, Processor, instruction_set
from .gpu import TRAITS, Gpu
from .ops import Op
from .sizes import OpenAxis

if TYPE_CHECKING:
    from .frontend import DeviceTraits
    from .frontend.network import LoweredNetwork
    from .search import Rig, Schedule

CPU_TEMPLATES_VERSION = 2
GPU_TEMPLATES_VERSION = 1
"""Raise one of these when a change to a template makes its recorded schedules invalid or their times misleading, or
when cached builds must be made again."""
_NO_DOUBLES = "On a GPU, the tvm engine computes this model's float64 values in fp32."


@dataclass(frozen=True)
class TvmCompiler(ABC):
    axes: tuple[tuple[tuple[str, int], OpenAxis], ...] = field(default=(), kw_only=True)

    def for_inputs(self, signature: Signature, example: Arrays) -> Self:
        named: dict[str, OpenAxis] = {}
        places = [
            (spec.name, *each)
            for spec in signature.inputs
            for each in enumerate(spec.shape)
            if isinstance(each[1], str)
        ]
        for name, place, axis in places:
            limits = signature.ranges.get(str(axis), AxisRange())
            named.setdefault(str(axis), OpenAxis(str(axis), limits, example[name].shape[place]))
        return replace(self, axes=tuple(((name, place), named[str(axis)]) for name, place, axis in places))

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

        return lower(graph, self._traits(candidate), dict(self.axes))

    @abstractmethod
    def _traits(self, candidate: Candidate) -> "DeviceTraits": ...

    @abstractmethod
    def _rig(self, candidate: Candidate) -> "Rig": ...


@dataclass(frozen=True)
class CpuCompiler(TvmCompiler):
    other: InstructionSet | None = None
    """What to write code for, in the place of this machine's processor."""

    def kind_of(self, device: Device) -> str:
        return f"{self._family(device)}-{device.threads}threads-{_edition(CPU_TEMPLATES_VERSION)}"

    def borrowed(self, device: Device, logs: Mapping[str, Callable[[], list[KernelRecord]]]) -> list[KernelRecord]:
        """From other numbers of threads, the nearest first, and from other releases of TVM."""
        pattern = re.compile(rf"{self._family(device)}-(\d+)threads-.*-templates{CPU_TEMPLATES_VERSION}-")
        counts = {name: int(found[1]) for name in logs if (found := pattern.match(name))}
        nearest = sorted(counts, key=lambda name: abs(math.log(counts[name] / device.threads)))
        return [record for name in nearest for record in _leaders(logs[name](), {"threads": counts[name]})]

    def _family(self, device: Device) -> str:
        return (self.other or instruction_set(device.features)).name

    def _processor(self, candidate: Candidate) -> Processor:
        threads = int(candidate.settings["threads"])
        return Processor.typical(self.other, threads) if self.other else Processor.here(threads)

    def build(self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], folder: Path) -> Compiled:
        network = self._lowered(graph, candidate)
        from .cpu.linker import link

        schedules = _best(network, self._rig(candidate), known, candidate)
        cpu = self._processor(candidate)
        features = cpu.instructions.features(schedules)
        return Compiled(
            link(network, schedules, cpu, folder), _keys(network), network.notices(), _spreads(schedules), features
        )

    def _traits(self, candidate: Candidate) -> "DeviceTraits":
        traits = self._processor(candidate).traits
        is_unlimited = _largest_winograd(candidate) == math.inf
        return traits if is_unlimited else replace(traits, winograd_pixels=math.inf, pairs=False)

    def _rig(self, candidate: Candidate) -> "Rig":
        from .cpu.rig import CpuRig

        return CpuRig(self._processor(candidate))


@dataclass(frozen=True)
class GpuCompiler(TvmCompiler):
    gpus: tuple[Gpu, ...]
    """The first is the one that is searched, and that kernel records are for. The others keep default schedules."""
    provider: str = ""
    device_index: int = 0

    def kind_of(self, device: Device) -> str:
        """Drivers come and go, but what is fast on a card stays much the same."""
        return f"{self.provider}-{device.name or self.gpus[0].architecture}-{_edition(GPU_TEMPLATES_VERSION)}"

    def borrowed(self, device: Device, logs: Mapping[str, Callable[[], list[KernelRecord]]]) -> list[KernelRecord]:
        """From other releases of TVM."""
        card = log_stem(self.kind_of(device)).partition("-tvm")[0]
        alike = (name for name in logs if re.match(rf"{re.escape(card)}-tvm.*-templates{GPU_TEMPLATES_VERSION}-", name))
        return [record for name in alike for record in _leaders(logs[name](), {})]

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


def _leaders(records: Sequence[KernelRecord], marks: Mapping[str, int]) -> list[KernelRecord]:
    """Each kernel's fastest schedule, without its time, which would not hold here."""
    timed = sorted((each for each in records if each.seconds and not each.busy), key=lambda each: -(each.seconds or 0))
    schedules = {record.kernel: {**marks, **record.schedule} for record in timed}
    return [KernelRecord(kernel, schedule, None) for kernel, schedule in schedules.items()]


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
