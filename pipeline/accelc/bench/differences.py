"""What differs between two runs of a bench: in the machine, and in the times."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from accelc.bench.results import Results, Row
from accelc.engines.base import engine_name

_MOST_DRIFT = 0.25
_NAMING = ("model", "mode", "batch", "target", "device", "engine", "provider", "precision", "label")

Verdict = Literal["slower", "broken", "faster", "mended", "same", "added", "removed"]


@dataclass(frozen=True)
class Change:
    what: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Move:
    verdict: Verdict
    old: Row | None
    new: Row | None
    speedup: float | None = None
    """The old time over the new."""
    noise: float | None = None
    """By what fraction the times could differ and count as the same."""

    @property
    def row(self) -> Row:
        return next(row for row in (self.new, self.old) if row is not None)


@dataclass(frozen=True)
class Differences:
    changes: list[Change]
    moves: list[Move]
    finished: bool
    """Whether the new run was."""

    @property
    def pairs(self) -> list[Move]:
        return [move for move in self.moves if move.old and move.new]

    @property
    def regressions(self) -> int:
        return sum(move.verdict in ("slower", "broken") for move in self.moves)


def differences_between(old: Results, new: Results, threshold: float) -> Differences:
    """A time has moved if it differs by more than `threshold`, a fraction, and by more than the noise of both runs."""
    pairs, removed, added = _paired(old.results, new.results)
    drifts = {_timed_together(after): drift for before, after in pairs if (drift := _drift(before, after))}
    moves = [_move(before, after, threshold, drifts.get(_timed_together(after), 1.0)) for before, after in pairs]
    moves += [Move("added", None, row) for row in added] + [Move("removed", row, None) for row in removed]
    facts = [("accelc", old.accelc_version, new.accelc_version), *_machine_facts(old, new)]
    facts += [fact for before, after in pairs for fact in (*_machine_facts(before, after), *_facts(before, after))]
    facts += _device_facts(old.results, new.results)
    return Differences([Change(*fact) for fact in dict.fromkeys(facts) if fact[1] != fact[2]], moves, new.finished)


def _paired(old: Sequence[Row], new: Sequence[Row]) -> tuple[list[tuple[Row, Row]], list[Row], list[Row]]:
    """Rows of one machine and device first; then across them, as when a card has been replaced."""
    keys: list[Callable[[Row], Hashable]] = [
        lambda row: (_identity(row), row.machine.id, row.device),
        lambda row: (_identity(row), row.machine.id),
        _identity,
    ]
    waiting, partners = list(old), dict[int, Row]()
    for key in keys:
        for number, row in enumerate(new):
            if number not in partners and (found := next((item for item in waiting if key(item) == key(row)), None)):
                partners[number] = found
                waiting.remove(found)
    pairs = [(partners[number], row) for number, row in enumerate(new) if number in partners]
    successors = [(row, _successor(row, new)) for row in waiting]
    pairs += [(row, found) for row, found in successors if found]
    removed = [row for row, found in successors if not found]
    return pairs, removed, [row for row in new if all(row is not after for _, after in pairs)]


def _successor(before: Row, new: Sequence[Row]) -> Row | None:
    """What answers for a row that is gone through no choice of the user's."""
    alike = [
        row for row in new if (row.model, row.mode) == (before.model, before.mode) and row.batch in (0, before.batch)
    ]
    on_target = [row for row in alike if row.target == before.target]
    if unopened := [row for row in on_target if row.status != "ok" and not row.shapes]:
        return unopened[0]
    looked = next((row for row in alike if row.every_device and row.machine.id == before.machine.id), None)
    if looked is None or on_target or before.software or before.status != "ok":
        return None
    reason = "Its device was not found. `accelc doctor` says why."
    return replace(before, status="unavailable", reason=reason, median_ms=None, device=None, machine=looked.machine)


def _identity(row: Row) -> Hashable:
    return row.job, row.batch, row.sample_shapes, row.target, row.precision, row.engine, row.provider, row.role


def _timed_together(row: Row) -> Hashable:
    return row.machine.id, row.job, row.batch, row.sample_shapes


def _drift(before: Row, after: Row) -> float | None:
    """An unchanged framework on the CPU is a control: its speed-up is that of the machine's mood."""
    is_control = (after.role, after.target) == ("framework", "cpu") and before.versions == after.versions
    if not (is_control and before.median_ms and after.median_ms):
        return None
    return min(max(before.median_ms / after.median_ms, 1 / (1 + _MOST_DRIFT)), 1 + _MOST_DRIFT)


def _move(before: Row, after: Row, threshold: float, drift: float) -> Move:
    if not (before.status == after.status == "ok" and before.median_ms and after.median_ms):
        if before.status == "ok" or (after.status == "wrong" and before.status != "wrong"):
            return Move("broken", before, after)
        return Move("mended" if after.status == "ok" else "same", before, after)
    speedup = before.median_ms / after.median_ms
    factor = 1 + max(threshold, math.hypot(before.noise or 0, after.noise or 0))
    if after.target == "cpu" or after.software:
        factor *= max(1, drift if speedup > 1 else 1 / drift)
    verdict: Verdict = "faster" if speedup > factor else "slower" if speedup < 1 / factor else "same"
    return Move(verdict, before, after, round(speedup, 4), round(factor - 1, 4))


Fact = tuple[str, str | None, str | None]


def _machine_facts(old: Results | Row, new: Results | Row) -> Iterator[Fact]:
    for what, name in {"CPU": "cpu", "cores": "cores", "system": "system", "Python": "python"}.items():
        yield what, str(getattr(old.machine, name)), str(getattr(new.machine, name))


def _device_facts(old: Sequence[Row], new: Sequence[Row]) -> Iterator[Fact]:
    def devices(rows: Sequence[Row], target: str) -> str | None:
        return ", ".join(sorted({row.device for row in rows if row.target == target and row.device})) or None

    for target in dict.fromkeys(row.target for row in (*old, *new) if row.target != "cpu"):
        yield f"{target} device", devices(old, target), devices(new, target)


def _facts(before: Row, after: Row) -> Iterator[Fact]:
    if before.device and after.device:
        yield f"{after.target} driver", before.driver, after.driver
    if before.versions and after.versions:
        for package in before.versions | after.versions:
            yield package, before.versions.get(package), after.versions.get(package)
    if before.status == after.status == "ok":
        yield f"{after.model} with {engine_name(after.engine, after.provider)}", before.label, after.label


def differences_document(differences: Differences) -> dict[str, Any]:
    rows = [
        {
            **{name: getattr(move.row, name) for name in _NAMING},
            "verdict": move.verdict,
            "speedup": move.speedup,
            "noise": move.noise,
            **{
                side: row and {"status": row.status, "median_ms": row.median_ms, "reason": row.reason}
                for side, row in (("old", move.old), ("new", move.new))
            },
        }
        for move in differences.moves
    ]
    changes = [asdict(change) for change in differences.changes]
    return {"changes": changes, "rows": rows, "regressions": differences.regressions, "finished": differences.finished}
