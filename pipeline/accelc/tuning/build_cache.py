"""Native code and engine caches from earlier runs, so that a repeat does not compile again."""

import json
import os
import shutil
import time

from filelock import FileLock

from accelc.runtime.files import atomic_write
from accelc.support.cache import cache_folder
from accelc.support.files import File, Files, copy_files

_INDEX = "index.json"
_ENTRIES_KEPT = 8
_IN_USE_SECONDS = 6 * 3600  # another run may still be reading an entry this young


def fetch(key: str) -> dict[str, File] | None:
    """The files by role, if all of them are there and unchanged."""
    folder = cache_folder() / "builds" / key
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        files = {role: File(folder / name, sha256) for role, (name, sha256) in index.items()}
        intact = all(File.at(file.path) == file for file in files.values())
        os.utime(folder)
    except (FileNotFoundError, ValueError):
        return None
    return files if intact else None


def store(key: str, files: Files) -> None:
    root = cache_folder() / "builds"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_suffix(".lock")):
        for old in sorted(root.iterdir(), key=lambda entry: entry.stat().st_mtime)[:-_ENTRIES_KEPT]:
            if time.time() - old.stat().st_mtime > _IN_USE_SECONDS:
                shutil.rmtree(old)
        names = {role: f"{file.sha256[:16]}/{file.path.name}" for role, file in files.items()}
        copy_files({names[role]: file for role, file in files.items()}, root / key)
        with atomic_write(root / key / _INDEX) as partial:
            partial.write_text(json.dumps({role: (names[role], file.sha256) for role, file in files.items()}))


def forget(key: str) -> None:
    (cache_folder() / "builds" / key / _INDEX).unlink(missing_ok=True)
