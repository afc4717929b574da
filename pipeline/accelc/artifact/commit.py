"""Changes an artifact's folder so that a failure at any point leaves the earlier artifact whole.

Whatever `load` reads is named by its content, so new files go in beside the old. Renaming the manifest into place
commits the change, and only then are the old files removed.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from accelc.runtime.errors import InputError
from accelc.runtime.files import atomic_write
from accelc.runtime.manifest import MANIFEST, Manifest, read_manifest
from accelc.runtime.partials import partial_beside, remove_abandoned
from accelc.runtime.records import to_json
from accelc.support.cache import cache_folder
from accelc.support.files import File, Files, short_hash


def earlier_manifest(folder: Path, logs: Path | None = None) -> Manifest | None:
    """None if the folder is free. Refuses one that holds anything but an artifact and the run's own `logs`."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, where a folder is needed for the artifact.", "Choose another with -o.")
    if nearest != folder or all(logs and entry.resolve() == logs.resolve() for entry in folder.iterdir()):
        return None
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} is not an artifact, and is not empty; it was left untouched.", "Choose another with -o."
        )
    try:
        return read_manifest(folder)
    except InputError as error:
        raise InputError(
            f"{error.message} The folder was left untouched.", error.hint or "Choose another with -o."
        ) from error


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    locks = cache_folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with FileLock(locks / short_hash(str(folder.resolve()))):
        yield


def commit(folder: Path, manifest: Manifest, files: Files, earlier: Manifest | None) -> None:
    if earlier is not None:
        try:
            _write(folder, manifest, files)
        except BaseException:
            _remove(folder, manifest.files.keys() - read_manifest(folder).files.keys())
            raise
        _remove(folder, earlier.files.keys() - manifest.files.keys())
        return
    folder = folder.resolve()
    staging = partial_beside(folder)
    try:
        _write(staging, manifest, files)
        if folder.exists():  # empty, and perhaps someone's working folder, so it is filled and not replaced
            for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == MANIFEST):
                shutil.move(entry, folder)
        else:
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def manifest_bytes(manifest: Manifest) -> bytes:
    return f"{json.dumps(to_json(manifest), indent=2, allow_nan=False)}\n".encode()


def _write(folder: Path, manifest: Manifest, files: Files) -> None:
    # Nothing is renamed until everything is written; the manifest, entered first, is renamed last.
    with ExitStack() as renames:
        renames.enter_context(atomic_write(folder / MANIFEST)).write_bytes(manifest_bytes(manifest))
        for name, file in files.items():
            path = folder / name
            if not path.is_file() or File.at(path).sha256 != file.sha256:
                shutil.copyfile(file.path, renames.enter_context(atomic_write(path)))


def _remove(folder: Path, names: set[str]) -> None:
    """Removes these files, and those that a killed run left half written. Users' own files stay."""
    for inner in list(folder.glob("**/")):
        remove_abandoned(inner)
    for path in (folder / name for name in names):
        try:
            path.unlink(missing_ok=True)
        except PermissionError:  # on Windows, a running application still has it open
            continue
        while (path := path.parent) != folder and path.is_dir() and not any(path.iterdir()):
            path.rmdir()
