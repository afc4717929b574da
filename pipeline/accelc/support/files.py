"""Files known by their content."""

import hashlib
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from accelc.runtime.files import atomic_write
from accelc.runtime.manifest import Manifest


@dataclass(frozen=True)
class File:
    path: Path
    sha256: str

    @classmethod
    def at(cls, path: Path) -> "File":
        with path.open("rb") as stream:
            return cls(path, hashlib.file_digest(stream, "sha256").hexdigest())

    def is_whole(self) -> bool:
        return self.path.is_file() and File.at(self.path) == self


Files = Mapping[str, File]
"""A folder in waiting: each relative name, with forward slashes, and where its content lies now."""


def files_in(folder: Path, manifest: Manifest, names: Iterable[str]) -> dict[str, File]:
    return {name: File(folder / name, manifest.files[name].sha256) for name in names}


def size_of(files: Files) -> int:
    return sum(file.path.stat().st_size for file in files.values())


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def copy_files(files: Files, folder: Path) -> None:
    # Copies, since ONNX refuses external data that is behind a link of either kind.
    for name, file in files.items():
        with atomic_write(folder / name) as partial:
            shutil.copyfile(file.path, partial)
