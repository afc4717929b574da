"""The result file of a bench."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from accelc import __version__
from accelc.measure.machine import Machine, this_machine
from accelc.runtime.manifest import Outcome
from accelc.runtime.records import to_json
from accelc.runtime.tensors import Shape

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Row:
    model: str
    machine: Machine
    target: str
    device: str | None
    precision: str
    mode: str
    batch: int
    shapes: dict[str, Shape]
    random_weights: bool
    generated_inputs: bool
    outcome: Outcome


def results_document(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "accelc_version": __version__,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": to_json(this_machine()),
        "results": [_flattened(row) for row in rows],
    }


def _flattened(row: Row) -> dict[str, Any]:
    """What was not measured is left out, so that no reader can take it for a time."""
    flat: dict[str, Any] = to_json(row)
    outcome = flat.pop("outcome")
    return flat | {key: value for key, value in outcome.items() if value is not None}
