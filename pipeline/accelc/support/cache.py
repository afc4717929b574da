"""Where accelc keeps what belongs to the user rather than to one project, and what it keeps there between runs."""

import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import platformdirs

from accelc.runtime.files import atomic_write
from accelc.runtime.records import from_json, to_json
from accelc.support.files import File, Files, copy_files

Record = TypeVar("Record")

DAY = 24 * 3600
_MOST_BYTES = 10 << 30


def data_folder() -> Path:
    """Holds vendor environments."""
    home = os.environ.get("ACCELC_HOME")
    return Path(home).expanduser().absolute() if home else platformdirs.user_data_path("accelc", appauthor=False)


def cache_folder() -> Path:
    """Holds exports and builds. Deleting it costs only time."""
    if os.environ.get("ACCELC_HOME"):
        return data_folder() / "cache"
    return platformdirs.user_cache_path("accelc", appauthor=False)


class Cache:
    """One folder of records, each with its files. Every write is atomic, so two runs can share it."""

    def __init__(self, kind: str, key: str) -> None:
        self.folder = cache_folder() / kind / key
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.touch()

    def find(self, name: str, kind: type[Record]) -> tuple[Record, dict[str, File]] | None:
        """None if it was never added, or if any of its files is missing or damaged."""
        try:
            index = json.loads((self.folder / f"{name}.json").read_bytes())
            record = from_json(kind, index["record"])
            files = {path: File(self.folder / path, sha256) for path, sha256 in index["files"].items()}
        except (OSError, ValueError, LookupError, TypeError):
            return None
        damaged = [file for file in files.values() if not file.is_whole()]
        for file in damaged:
            file.path.unlink(missing_ok=True)
        return None if damaged else (record, files)

    def add(self, name: str, record: object, files: Files) -> None:
        copy_files({path: file for path, file in files.items() if file.path != self.folder / path}, self.folder)
        index = {"record": to_json(record), "files": {path: file.sha256 for path, file in files.items()}}
        with atomic_write(self.folder / f"{name}.json") as partial:
            partial.write_text(json.dumps(index), encoding="utf-8")
        evict(self.folder.parent)

    def forget(self, name: str) -> None:
        (self.folder / f"{name}.json").unlink(missing_ok=True)


def evict(folder: Path, unused_seconds: float = 30 * DAY, most_bytes: int = _MOST_BYTES) -> None:
    """Removes the least recently used, but none used within a day, which another run may still be reading."""
    entries = []
    for entry in folder.iterdir():
        with suppress(FileNotFoundError):  # another run is evicting it, or finishing a file
            size = sum(path.stat().st_size for path in (entry, *entry.rglob("*")))
            entries.append((time.time() - entry.stat().st_mtime, size, entry))
    total = 0
    for age, size, entry in sorted(entries):
        total += size
        if age > unused_seconds or (total > most_bytes and age > DAY):
            shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink(missing_ok=True)
