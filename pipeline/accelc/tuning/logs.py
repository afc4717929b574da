"""What earlier searches found, in the user's logs and in those that ship with accelc.

A log is an append-only file of one JSON record a line, which survives crashes, editors and other runs.
"""

import codecs
import json
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from filelock import FileLock

from accelc.engines.base import Candidate, KernelRecord, Space, log_stem
from accelc.runtime.devices import Device
from accelc.runtime.errors import AccelcWarning
from accelc.runtime.records import from_json, to_json
from accelc.runtime.tensors import Shape
from accelc.sources.export import Export
from accelc.support.files import short_hash

Record = TypeVar("Record")

FORMAT_VERSION = 1
_PACKAGED = Path(__file__).with_name("shipped")
SHIPPED = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3] / "tuning_logs" / "shipped"


@dataclass(frozen=True)
class TrialKey:
    """Results carry over where all of this is equal. Weights are no part of it."""

    target: str
    engine: str
    provider: str
    precision: str
    structure: str
    shapes: dict[str, Shape]
    device: Device
    compiler: str = ""
    """For an engine that compiles, which edition of its kernels."""
    former_structure: str = field(default="", compare=False)

    @classmethod
    def of(cls, space: Space, export: Export) -> "TrialKey":
        default, device = space.default, space.route.device
        graph = export.main(default.precision).graph
        compiler = space.compiler.kind_of(device) if space.compiler else ""
        names = default.target, default.engine, default.provider, default.precision
        return cls(*names, graph.structure, export.signature.shapes, device, compiler, graph.former_structure)


@dataclass(frozen=True)
class Result:
    """What a trial gave. The latest that other programs did not disturb stands for its candidate."""

    model: str
    candidate: Candidate
    status: Literal["ok", "wrong", "failed", "timeout", "unfinished"]
    """`unfinished` holds only search time: the budget ran out, or a kernel search is under way."""
    seconds: float
    """The search time that it took."""
    key: TrialKey
    date: str
    budget: float
    trial_timeout: float
    speedup: float | None = None
    median_ms: float | None = None
    against: str | None = None
    """The candidate that `speedup` is over, which was timed in the same rounds."""
    error: float | None = None
    reason: str | None = None
    interval: tuple[float, ...] = ()
    """The lowest and the highest that `speedup` may really be."""
    busy: bool = False
    """Whether other programs disturbed it. It is then measured again on a quiet machine."""
    final: bool = False
    """Whether it comes from a final comparison, and not from the search."""
    label: str = ""

    def is_ahead_of(self, other: "Result") -> bool:
        """Beyond both intervals."""
        return min((self.speedup or 0, *self.interval)) > max((other.speedup or 0, *other.interval))


class Logs:
    """Reads each file once, and sees its own additions. With `fresh` it sees nothing else."""

    def __init__(self, folder: Path, fresh: bool = False) -> None:
        self._folder = folder
        self._read_from = [] if fresh else list(dict.fromkeys([SHIPPED.resolve(), folder.resolve()]))
        self._reading = threading.Lock()
        self._trials: dict[str, list[Result]] = {}
        self._kernels: dict[str, list[KernelRecord]] = {}

    def trials(self, key: TrialKey) -> list[Result]:
        """Oldest first."""
        keys = [replace(key, structure=name) for name in dict.fromkeys((key.former_structure, key.structure)) if name]
        return [
            replace(result, key=key)
            for each in keys
            for result in self._records(self._trials, _trials_file(each), Result)
            if _same(result.key, each)
        ]

    def add_trial(self, record: Result) -> None:
        name = _trials_file(record.key)
        self._records(self._trials, name, Result).append(record)
        append_record(self._folder / name, record)

    def kernels(self, kind: str) -> list[KernelRecord]:
        return list(self._records(self._kernels, _kernels_file(kind), KernelRecord))

    def known_to(self, space: Space) -> list[KernelRecord]:
        """The records for its compiler's kind of device, and the schedules that it borrows from other kinds."""
        if (compiler := space.compiler) is None:
            return []
        device = space.route.device
        names = sorted(
            {f"kernels/{path.name}" for folder in self._read_from for path in folder.glob("kernels/*.jsonl")}
        )
        own = _kernels_file(compiler.kind_of(device))
        others = {
            Path(name).name: partial(self._records, self._kernels, name, KernelRecord) for name in names if name != own
        }
        return self.kernels(compiler.kind_of(device)) + compiler.borrowed(device, others)

    def add_kernel(self, kind: str, record: KernelRecord) -> None:
        self._records(self._kernels, _kernels_file(kind), KernelRecord).append(record)
        append_record(self._folder / _kernels_file(kind), record)

    def _records(self, loaded: dict[str, list[Record]], name: str, kind: type[Record]) -> list[Record]:
        with self._reading:
            if name not in loaded:
                loaded[name] = [record for folder in self._read_from for record in read_records(folder / name, kind)]
            return loaded[name]


def _same(logged: TrialKey, key: TrialKey) -> bool:
    """Two cards of one kind are the same device. A package that the engine no longer uses makes no difference."""
    versions = {name: version for name, version in logged.device.versions.items() if name in key.device.versions}
    return replace(logged, device=replace(logged.device, index=key.device.index, versions=versions)) == key


def _trials_file(key: TrialKey) -> str:
    return f"{key.target}/{key.structure}.jsonl"


def _kernels_file(kind: str) -> str:
    return f"kernels/{log_stem(kind)}-{short_hash(kind)[:6]}.jsonl"


def append_record(path: Path, record: object) -> None:
    """Returns once the record is on disk."""
    line = json.dumps({"format_version": FORMAT_VERSION, **to_json(record)}, allow_nan=False).encode() + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")), path.open("a+b") as stream:
        if stream.seek(0, os.SEEK_END):
            stream.seek(-1, os.SEEK_END)
            if stream.read(1) != b"\n":  # a crash tore the last line, which must not take this one with it
                line = b"\n" + line
        stream.write(line)
        stream.flush()
        os.fsync(stream.fileno())


def read_records(path: Path, kind: type[Record]) -> list[Record]:
    """Every record that can be read. The other lines stay in the file, and are named in a warning."""
    if not path.exists():
        return []
    records, unreadable = [], []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        try:
            data = json.loads(line)
            version = data.get("format_version") if isinstance(data, dict) else None
            if not isinstance(version, int) or version > FORMAT_VERSION:
                raise ValueError("it comes from a newer accelc" if version else "it has no format version")
            records.append(from_json(kind, data))  # later formats only add fields, which have defaults
        except ValueError as error:
            unreadable.append(f"line {number} ({error})")
    if unreadable:
        more = f" and {len(unreadable) - 1} more" if len(unreadable) > 1 else ""
        warnings.warn(f"Skipped {unreadable[0]}{more} in {path}.", AccelcWarning, stacklevel=2)
    return records


def standing(results: Sequence[Result]) -> Result:
    """Of one candidate's results, oldest first, the one that counts."""
    quiet = [result for result in results if not result.busy]
    return (quiet or [result for result in results if result.status == "ok"] or results)[-1]
