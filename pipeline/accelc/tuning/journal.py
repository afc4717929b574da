"""Append-only files of one JSON record a line, which survive crashes, editors and other runs."""

import codecs
import json
import os
import warnings
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from accelc.runtime.errors import AccelcWarning
from accelc.runtime.records import from_json, to_json

Record = TypeVar("Record")

FORMAT_VERSION = 1


def append(path: Path, record: object) -> None:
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


def read(path: Path, kind: type[Record]) -> list[Record]:
    """Every record that can be read. The other lines stay in the file, and are named in a warning."""
    if not path.exists():
        return []
    records, unreadable = [], []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        try:
            data = json.loads(line)
            if not isinstance(data, dict) or data.get("format_version") != FORMAT_VERSION:
                raise ValueError("it is not of a format version that this accelc reads")
            records.append(from_json(kind, data))
        except ValueError as error:
            unreadable.append(f"line {number} ({error})")
    if unreadable:
        more = f" and {len(unreadable) - 1} more" if len(unreadable) > 1 else ""
        warnings.warn(f"Skipped {unreadable[0]}{more} in {path}.", AccelcWarning, stacklevel=2)
    return records
