"""From which batch size a device pays."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from accelc.bench.results import Row


@dataclass(frozen=True)
class Crossover:
    machine: str
    model: str
    mode: str
    precision: str
    target: str
    device: str | None
    batches: tuple[int, ...]
    """The sizes at which both the device and the CPU ran."""
    batch: int | None
    """The smallest from which the device is ahead of everything on the CPU, beyond noise, and stays ahead."""


def crossovers(rows: Sequence["Row"]) -> list[Crossover]:
    """One for each device that ran a model at several batch sizes."""
    sweeps: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        if row.status == "ok" and row.over_cpu is not None:
            sweeps[row.machine, row.job, row.sample_shapes, row.precision, row.target, row.device].append(row)
    return [_crossover(sweep) for sweep in sweeps.values() if len({row.batch for row in sweep}) > 1]


def _crossover(sweep: Sequence["Row"]) -> Crossover:
    batches = sorted({row.batch for row in sweep})
    ahead = {row.batch for row in sweep if row.over_cpu and row.over_cpu.low > 1}
    batch = next((size for index, size in enumerate(batches) if ahead.issuperset(batches[index:])), None)
    row = sweep[0]
    return Crossover(row.machine.id, row.model, row.mode, row.precision, row.target, row.device, tuple(batches), batch)
