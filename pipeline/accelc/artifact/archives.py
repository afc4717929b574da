"""Opens a zip or a wheel of an artifact, wherever a folder is taken."""

import os
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from accelc.runtime.errors import AccelcError, InputError, file_errors, message_of
from accelc.runtime.forks import TemporaryFolder
from accelc.runtime.manifest import MANIFEST, Manifest, read_manifest

_LARGEST_MANIFEST = 64 << 20
_CHUNK_BYTES = 1 << 20
_COPY_AGAIN = "Copy the artifact again, or pack it anew."

_unpacked: dict[Path, tuple[object, TemporaryFolder]] = {}
_turn = threading.Lock()


def is_artifact(path: Path) -> bool:
    """Other kinds of model are zips too."""
    if not path.is_file():
        return (path / MANIFEST).exists()
    if path.suffix.lower() == ".whl" or not zipfile.is_zipfile(path):
        return path.suffix.lower() in (".zip", ".whl")
    with _damage_in(path), zipfile.ZipFile(path) as archive:
        return _manifest_among(_members(archive)) is not None


@contextmanager
def artifact_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder as it is, and an archive unpacked. Errors in the block name the archive, and not its copy.

    The copy lasts as long as the process, since a session may outlive the block.
    """
    path = Path(path)
    if not path.is_file():
        yield path
        return
    with file_errors(), _turn:
        status = path.stat()
        key, edition = path.resolve(), (status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size)
        if key not in _unpacked or _unpacked[key][0] != edition:
            copy = TemporaryFolder()
            try:
                with called(path, Path(copy.name)):
                    _unpack(path, Path(copy.name))
            except BaseException:
                copy.cleanup()
                raise
            if key in _unpacked:
                _unpacked[key][1].cleanup()
            _unpacked[key] = edition, copy
        folder = Path(_unpacked[key][1].name)
    with called(path, folder):
        yield folder


def manifest_of(path: str | os.PathLike[str]) -> Manifest:
    with artifact_folder(path) as folder:
        return read_manifest(folder)


def other_files(path: Path, manifest: Manifest) -> list[str]:
    """What an archive holds beside its artifact."""
    with _damage_in(path), zipfile.ZipFile(path) as archive:
        members = _members(archive)
    root = (_manifest_among(members) or "").removesuffix(MANIFEST)
    own = {root + name for name in (MANIFEST, *manifest.files)}
    return [name for name in members if name not in own and not name.endswith(("/", ".pyc"))]


def _unpack(path: Path, folder: Path) -> None:
    """Writes only what the manifest lists, and no more of each file than it allows. Checksums are the reader's job."""
    with _damage_in(path), zipfile.ZipFile(path) as archive:
        members = _members(archive)
        for name in members:
            if name.startswith("/") or ".." in name.split("/") or ":" in name:
                raise InputError(f"{path} is refused: its path {name!r} leaves the archive.")
        if len(members) < len(archive.infolist()):
            raise InputError(f"{path} is refused: it has two files of one name.", _COPY_AGAIN)
        if (found := _manifest_among(members)) is None:
            raise InputError(f"{path} is not an artifact: it has no {MANIFEST}.", "`accelc pack` makes a zip of one.")
        root = found.removesuffix(MANIFEST)

        def extract(name: str, limit: int) -> None:
            if (member := members.get(root + name)) is None:
                raise InputError(f"{path} is damaged: {name} is missing.", _COPY_AGAIN)
            if member.file_size > limit:
                raise InputError(f"{path} is damaged: {name} has changed.", _COPY_AGAIN)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, (folder / name).open("wb") as destination:
                while chunk := source.read(_CHUNK_BYTES):
                    destination.write(chunk)

        extract(MANIFEST, _LARGEST_MANIFEST)
        for name, checksum in read_manifest(folder).files.items():
            extract(name, 2 * checksum.size + 3)  # text may have gained a byte-order mark and carriage returns


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    # Windows PowerShell writes backslashes.
    return {member.filename.replace("\\", "/"): member for member in archive.infolist()}


def _manifest_among(names: dict[str, zipfile.ZipInfo]) -> str | None:
    """At the top, or in the one folder that a wheel has, or that a file manager adds."""
    if MANIFEST in names:
        return MANIFEST
    nested = [name for name in names if PurePosixPath(name).parts[1:] == (MANIFEST,)]
    return nested[0] if len(nested) == 1 else None


@contextmanager
def _damage_in(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeDecodeError) as error:
        with path.open("rb") as stream:
            if stream.read(2) != b"PK":
                raise InputError(f"{path} is not an artifact: it is neither a folder nor a zip.") from error
        cause = message_of(error) if zipfile.is_zipfile(path) else "it is cut short"
        raise InputError(f"{path} is damaged: {cause}.", _COPY_AGAIN) from error


@contextmanager
def called(archive: Path, folder: Path) -> Iterator[None]:
    """Errors in the block name the archive in the place of its copy."""
    try:
        yield
    except AccelcError as error:
        error.message = error.message.replace(str(folder), str(archive))
        error.args = (error.message, error.hint)
        raise
