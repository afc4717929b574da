"""Refuses, by its size alone, what cannot fit in memory."""

import math
from collections.abc import Iterable
from pathlib import Path

from accelc.measure.machine import physical_memory
from accelc.runtime.errors import InputError

# Samples are held by the framework, by accelc and by each competitor at once.
_COPIES_OF_AN_INPUT = 16
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.is_file()]
    return min([physical_memory(), *(int(limit) for limit in limits if limit.isdigit())])


def require_memory(what: str, needed: int, hint: str | None = None) -> None:
    if needed > memory_bytes():
        raise InputError(f"{what} needs {_size(needed)} of memory, and this machine has {_size(memory_bytes())}.", hint)


def require_room_for_inputs(what: str, shapes: Iterable[tuple[int, ...]]) -> None:
    size = 4 * sum(map(math.prod, shapes))
    require_memory(
        f"{what} is {_size(size)} a sample, so checking it",
        size * _COPIES_OF_AN_INPUT,
        "Give a smaller shape or batch.",
    )


def require_room_for_file(path: Path) -> None:
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    require_memory(f"Loading {path}", sum(file.stat().st_size for file in files))


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count < 10**24 else "over 10^24 bytes"
