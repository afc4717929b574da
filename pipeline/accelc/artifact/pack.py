"""Packs an artifact as a zip or a wheel, whose bytes depend on the artifact alone."""

import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from accelc.artifact.archives import artifact_folder, other_files
from accelc.artifact.commit import manifest_bytes
from accelc.artifact.contents import Content, keeping_only
from accelc.artifact.wheels import Wheel, wheel_of
from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.files import atomic_write
from accelc.runtime.manifest import MANIFEST, Manifest, Variant, read_manifest
from accelc.support import progress
from accelc.targets.registry import parse_target

FORMATS = ("zip", "wheel")


@dataclass(frozen=True)
class Pack:
    path: Path
    manifest: Manifest
    wheel: Wheel | None = None


def pack(artifact: Path, out: Path, kind: str, targets: Sequence[str], name: str | None, version: str | None) -> Pack:
    """`out` is a zip's file, or a folder for either kind."""
    if kind not in FORMATS:
        raise InputError(f"There is no format {kind!r}.", did_you_mean(kind, FORMATS))
    if kind == "zip" and (name or version):
        raise InputError("--name and --version are a wheel's.", "Add --format wheel, or name the zip with -o.")
    with artifact_folder(artifact) as folder:
        whole = read_manifest(folder)
        progress.step("Checking the files")
        manifest, members = _members(folder, whole, _chosen(whole, targets))
        wheel = wheel_of(manifest, members, name, version) if kind == "wheel" else None
        path = _destination(out, wheel.file_name if wheel else f"{_stem(manifest)}.zip")
        if path.resolve() in {artifact.resolve(), *(artifact.resolve() / file for file in whole.files)}:
            raise InputError(f"{path} would overwrite the artifact that is packed.", "Choose another with -o.")
        progress.step(f"Writing {path}")
        _write_zip(path, wheel.members if wheel else members)
    return Pack(path, manifest, wheel)


@contextmanager
def editing(artifact: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder as it is. A zip is unpacked, and packed again if the block commits a change, even if it then fails."""
    path = Path(artifact)
    if not path.is_file():
        yield path
        return
    if path.suffix.lower() == ".whl":
        raise InputError(f"{path} is a wheel, which cannot be changed.", f"Make a zip of it: accelc pack {path}")
    with artifact_folder(path) as shared, TemporaryDirectory(prefix="accelc-") as own:
        before = read_manifest(shared)
        if others := other_files(path, before):
            problem = f"{path} also holds {others[0]}, which packing it again would lose."
            raise InputError(problem, "Unpack it, and tune the folder.")
        folder = Path(shutil.copytree(shared, own, dirs_exist_ok=True))
        try:
            yield folder
        finally:
            if (after := read_manifest(folder)) != before:
                _write_zip(path, _members(folder, after, after.variants)[1])


def _chosen(manifest: Manifest, targets: Sequence[str]) -> list[Variant]:
    held = dict.fromkeys(variant.target for variant in manifest.variants)
    wanted = [parse_target(text)[0].name for text in targets]
    if absent := [target for target in wanted if target not in held]:
        raise InputError(
            f"This artifact has no {absent[0]} variant; it has {', '.join(held)}.",
            f"`accelc tune ARTIFACT --target {absent[0]}` adds one.",
        )
    return [variant for variant in manifest.variants if variant.target in (wanted or held)]


def _members(folder: Path, whole: Manifest, variants: Sequence[Variant]) -> tuple[Manifest, dict[str, Content]]:
    manifest, contents = keeping_only(folder, whole, variants)
    return manifest, {MANIFEST: manifest_bytes(manifest), **dict(sorted(contents.items()))}


def _stem(manifest: Manifest) -> str:
    return Path(manifest.model.name.replace("\\", "/")).name or "model"


def _destination(out: Path, file_name: str) -> Path:
    is_file = out.suffix.lower() in (".zip", ".whl") and not out.is_dir()
    if is_file and out.suffix.lower() == ".zip" and file_name.endswith(".zip"):
        return out
    if is_file or out.is_file():
        hint = "Give -o a folder, or for a zip, a name that ends in .zip. A wheel's name is fixed by its content."
        raise InputError(f"{out} cannot be the folder for {file_name}.", hint)
    return out / file_name


def _write_zip(path: Path, members: Mapping[str, Content]) -> None:
    """Nothing is compressed: weights hardly shrink, and compressed bytes vary with zlib's version."""
    with atomic_write(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, content in members.items():
            member = zipfile.ZipInfo(name)  # dated 1980
            member.create_system, member.external_attr = 3, 0o100644 << 16
            if isinstance(content, bytes):
                archive.writestr(member, content)
            else:
                member.file_size = content.stat().st_size
                with content.open("rb") as source, archive.open(member, "w") as destination:
                    shutil.copyfileobj(source, destination, 1 << 20)
