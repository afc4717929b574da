"""The results of a bench, how they are stored, and from which batch size they show that a device pays."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from accelc import __version__
from accelc.bench.published import Quotation
from accelc.runtime.errors import InputError
from accelc.runtime.manifest import Outcome, Ratio
from accelc.runtime.records import from_json, to_json
from accelc.runtime.tensors import Shape
from accelc.support.machine import Machine

FORMAT_VERSION = 1

MODES = {"infer": "inference", "train": "training", "generate": "generation"}

Role = Literal["framework", "default", "tuned", "artifact"]


@dataclass(frozen=True, kw_only=True)
class Row(Outcome):
    """How one engine, artifact or framework did. Ratios are between rows that were timed together, on one machine."""

    model: str
    mode: str
    batch: int
    """Zero for the model's own, where the model could not be opened."""
    target: str
    precision: str
    machine: Machine
    device: str | None = None
    role: Role = "default"
    shapes: dict[str, Shape] = field(default_factory=dict)
    recipe: str | None = None
    """For a training step, its optimiser and loss. For a generator, which network or step it is."""
    workload: str | None = None
    """The quoted workload that this row measures."""
    scaled: str | None = None
    """How it differs from that workload as published."""
    random_weights: bool = False
    generated_inputs: bool = False
    weaknesses: tuple[str, ...] = ()
    """Why its check proves little, such as an output that is constant."""
    software: bool = False
    busy: bool = False
    """Whether other programs were using the processor."""
    every_device: bool = False
    """Whether every real device that was found was timed with it, so that a device without a row was not found."""
    driver: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    date: str = ""
    case: str = ""
    """A hash of what was asked for."""
    setup: str = ""
    """A hash of the weights, machine, drivers and versions. A run resumes past a case only if this is unchanged."""

    calls: int | None = None
    noise: float | None = None
    """How far the medians of single rounds strayed from `median_ms`, as a fraction of it."""
    samples_per_second: float | None = None
    over_native: Ratio | None = None
    """Over the source framework on the same GPU."""
    over_cpu: Ratio | None = None
    """For a GPU, over whatever was fastest on the CPU, in fp32 or its own precision."""
    peak_memory_mb: float | None = None
    """Of the host process that ran it."""
    flops: int | None = None
    bytes: int | None = None
    gflops: float | None = None
    peak_gflops: float | None = None
    peak_gigabytes_per_second: float | None = None
    published_gflops: float | None = None
    share_of_peak: float | None = None
    share_of_published: float | None = None
    first_token_ms: float | None = None
    """A decoder's time for its prompt. Its other times are for one token after that."""
    prompt_tokens_per_second: float | None = None
    tokens_per_second: float | None = None
    share_of_bandwidth: float | None = None

    @property
    def job(self) -> tuple[str, str, str | None]:
        """What is computed, at whatever batch size."""
        return self.model, self.mode, self.recipe

    @property
    def sample_shapes(self) -> tuple[Shape, ...]:
        return tuple(shape[1:] for shape in self.shapes.values())


@dataclass(frozen=True)
class Results:
    machine: Machine
    results: tuple[Row, ...]
    quotations: tuple[Quotation, ...] = ()
    finished: bool = True
    format_version: int = FORMAT_VERSION
    accelc_version: str = __version__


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


def crossovers(rows: Sequence[Row]) -> list[Crossover]:
    """One for each device that ran a model at several batch sizes."""
    sweeps: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        if row.status == "ok" and row.over_cpu is not None:
            sweeps[row.machine, row.job, row.sample_shapes, row.precision, row.target, row.device].append(row)
    return [_crossover(sweep) for sweep in sweeps.values() if len({row.batch for row in sweep}) > 1]


def _crossover(sweep: Sequence[Row]) -> Crossover:
    batches = sorted({row.batch for row in sweep})
    ahead = {row.batch for row in sweep if row.over_cpu and row.over_cpu.low > 1}
    batch = next((size for index, size in enumerate(batches) if ahead.issuperset(batches[index:])), None)
    row = sweep[0]
    return Crossover(row.machine.id, row.model, row.mode, row.precision, row.target, row.device, tuple(batches), batch)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def results_document(results: Results) -> dict[str, Any]:
    """What was not measured is left out, so that no reader can take it for a time."""
    rows = [
        {key: value for key, value in row.items() if value is not None or key == "device"}
        for row in to_json(results.results)
    ]
    head: dict[str, Any] = {"format_version": results.format_version, "accelc_version": results.accelc_version}
    return {**head, **to_json(results), "results": rows, "crossovers": to_json(crossovers(results.results))}


def read_results(path: Path) -> Results:
    hint = "`accelc bench -o FILE.json` writes one."
    if not path.is_file():
        raise InputError(f"{path} {'is a folder, not a result file' if path.exists() else 'does not exist'}.", hint)
    try:
        data = json.loads(path.read_bytes())  # from bytes, it also takes a byte-order mark and UTF-16
        if not isinstance(data, dict) or not isinstance(version := data.get("format_version"), int):
            raise ValueError("it has no format_version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this accelc reads up to {FORMAT_VERSION}.", "Upgrade accelc."
            )
        if not isinstance(rows := data.get("results"), list):
            raise ValueError("it has no results")
        rows = [{"machine": data.get("machine"), **row} if isinstance(row, dict) else row for row in rows]
        results = from_json(Results, data | {"results": rows})
        _check_figures(results.results)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a result file of accelc: {error}.", hint) from error
    return results


def _check_figures(rows: Sequence[Row]) -> None:
    for number, row in enumerate(rows, 1):
        if row.status == "ok" and not row.median_ms:
            raise ValueError(f"result {number} is ok, and has no median_ms")
        for name, figure in _figures(row):
            if not 0 <= figure < math.inf:
                raise ValueError(f"{name} of result {number} cannot be {figure}")


def _figures(row: Row) -> Iterator[tuple[str, float]]:
    for name, value in vars(row).items():
        if isinstance(value, Ratio):
            yield from ((name, figure) for figure in (value.value, value.low, value.high))
        elif isinstance(value, int | float):
            yield name, value
