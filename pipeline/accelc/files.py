"""Files known by their content, and writes that are all or nothing."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from accelc.runtime.manifest import Manifest


@dataclass(frozen=True)
class File:
    path: Path
    sha256: str

    @classmethod
    def at(cls, path: Path) -> "File":
        with path.open("rb") as stream:
            return cls(path, hashlib.file_digest(stream, "sha256").hexdigest())


Files = Mapping[str, File]
"""A folder in waiting: each relative name, with forward slashes, and where its content lies now."""


def files_in(folder: Path, manifest: Manifest, names: Iterable[str]) -> dict[str, File]:
    return {name: File(folder / name, manifest.files[name].sha256) for name in names}


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        yield partial
        with partial.open("rb+") as stream:
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename is None or str(partial) in (str(error.filename), str(error.filename2)):
            error.filename, error.filename2 = str(path), None  # the name that the user knows
        raise
    finally:
        partial.unlink(missing_ok=True)


def copy_files(files: Files, folder: Path) -> None:
    # Copies, since ONNX refuses external data that is behind a link of either kind.
    for name, file in files.items():
        with atomic_write(folder / name) as partial:
            shutil.copyfile(file.path, partial)
