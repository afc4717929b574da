"""Packs an artifact for someone else. The bytes depend on nothing but the artifact and this release."""

import os
import shutil
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from accelc.artifact.archives import artifact_folder, called, other_files
from accelc.artifact.c_library import c_library, library_name
from accelc.artifact.contents import Content, checked_contents, contents_of, keeping_only
from accelc.artifact.customers import for_python, with_included
from accelc.artifact.onnx_file import onnx_file
from accelc.artifact.samples import with_made_up_samples
from accelc.artifact.wheels import Wheel, package_name, wheel_of
from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.files import atomic_write, write_output
from accelc.runtime.manifest import Manifest, Variant, read_manifest
from accelc.support import progress
from accelc.targets.registry import parse_target

FORMATS = ("zip", "wheel", "onnx", "c")


@dataclass(frozen=True)
class PackOptions:
    kind: str = "zip"
    targets: Sequence[str] = ()
    precision: str | None = None
    name: str | None = None
    version: str | None = None
    samples: bool = True
    include: Sequence[Path] = ()

    def __post_init__(self) -> None:
        if self.kind not in FORMATS:
            raise InputError(f"There is no format {self.kind!r}.", did_you_mean(self.kind, FORMATS))
        if (self.name and self.kind not in ("wheel", "c")) or (self.version and self.kind != "wheel"):
            problem = "--name and --version are a wheel's, and --name a C library's too."
            raise InputError(problem, "Add --format wheel, or name the file with -o.")
        if self.include and self.kind == "onnx":
            raise InputError("--format onnx is one file, and cannot take --include.")
        for path in self.include:
            if not path.is_file():
                raise InputError(
                    f"--include takes files, and {path} {'is a folder' if path.exists() else 'does not exist'}."
                )


@dataclass(frozen=True)
class Pack:
    options: PackOptions
    path: Path
    manifest: Manifest
    """With the variants that it holds."""
    wheel: Wheel | None = None
    files: tuple[Path, ...] = ()
    """For other languages, all that was written."""


def pack(artifact: Path, out: Path, options: PackOptions) -> Pack:
    """`out` is a zip's or an ONNX file's name, or a folder. A C library is that folder itself."""
    with artifact_folder(artifact) as folder, TemporaryDirectory(prefix="accelc-") as temporary:
        whole, workspace = read_manifest(folder), Path(temporary)
        progress.step("Checking the files")
        manifest, contents = _selected(folder, whole, options, workspace)
        if whole.model.generation and options.kind not in ("zip", "wheel"):
            problem = f"--format {options.kind} takes no generator, whose loop is Python."
            raise InputError(problem, "Make a zip or a wheel.")
        name, own = package_name(options.name, whole.model.name), {artifact, *(artifact / file for file in whole.files)}
        if options.kind in ("zip", "wheel"):
            package = name if options.kind == "wheel" else ""
            manifest, members = for_python(folder, manifest, contents, workspace, options.include, package)
            wheel = wheel_of(manifest, members, name, options.version) if package else None
            path = _destination(out, wheel.file_name if wheel else f"{_stem(manifest)}.zip")
            _refuse_overwriting([path], own)
            progress.step(f"Writing {path}")
            _write_zip(path, wheel.members if wheel else members)
            return Pack(options, path, manifest, wheel)
        if options.kind == "c":
            name = library_name(name, was_given=bool(options.name))
            variant, members = c_library(manifest, contents, name, workspace)
            path = out
            files = {path / file: each for file, each in with_included(members, options.include).items()}
            marks = [path / f"{name}.h", path / "kernels.inc"]
        else:
            variant, members = onnx_file(folder, manifest, contents, name, workspace)
            path = _destination(out, f"{name}.onnx")
            files = {path.with_suffix(suffix): each for suffix, each in members.items()}
            marks = [path]
        _refuse_overwriting([path, *files], own)
        _write_files(path, files, is_folder=options.kind == "c", is_earlier_pack=all(map(Path.is_file, marks)))
    return Pack(options, path, replace(manifest, variants=(variant,)), files=tuple(files))


@contextmanager
def editing(artifact: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder as it is. A zip is unpacked, and packed again if the block commits a change, even if it then fails."""
    path = Path(artifact)
    if not path.is_file():
        yield path
        return
    if path.suffix.lower() == ".whl":
        raise InputError(f"{path} is a wheel, which cannot be changed.", f"Make a zip of it: accelc pack {path}")
    with artifact_folder(path) as shared, TemporaryDirectory(prefix="accelc-") as own, called(path, Path(own)):
        before = read_manifest(shared)
        if others := other_files(path, before):
            problem = f"{path} also holds {others[0]}, which packing it again would lose."
            raise InputError(problem, "Unpack it, and tune the folder.")
        folder = Path(shutil.copytree(shared, own, dirs_exist_ok=True))
        try:
            yield folder
        finally:
            if (after := read_manifest(folder)) != before:
                with TemporaryDirectory(prefix="accelc-") as workspace:
                    part = _selected(folder, after, PackOptions(), Path(workspace))
                    _write_zip(path, for_python(folder, *part, Path(workspace))[1])


def _in_precision(manifest: Manifest, variants: Sequence[Variant], precision: str | None) -> list[Variant]:
    """A generator's network that lacks it on a target keeps fp32 there."""
    served = {(each.target, manifest.export_of(each).part) for each in variants if each.precision == precision}

    def stands_in(variant: Variant) -> bool:
        part = manifest.export_of(variant).part
        return bool(part) and variant.precision == "fp32" and (variant.target, part) not in served

    return [variant for variant in variants if precision in (None, variant.precision) or stands_in(variant)]


def _selected(
    folder: Path, whole: Manifest, options: PackOptions, workspace: Path
) -> tuple[Manifest, dict[str, Content]]:
    held = dict.fromkeys(variant.target for variant in whole.variants)
    wanted = [parse_target(text)[0].name for text in options.targets]
    if absent := [target for target in wanted if target not in held]:
        raise InputError(
            f"This artifact has no {absent[0]} variant; it has {', '.join(held)}.",
            f"`accelc tune ARTIFACT --target {absent[0]}` adds one.",
        )
    variants = [variant for variant in whole.variants if variant.target in (wanted or held)]
    precisions = dict.fromkeys(variant.precision for variant in variants)
    if options.precision not in (None, *precisions):
        problem = f"This artifact has no {options.precision} variant; it has {', '.join(precisions)}."
        raise InputError(problem, f"Compile it with --precision {options.precision}.")
    contents = checked_contents(folder, whole)
    manifest = keeping_only(whole, _in_precision(whole, variants, options.precision))
    if not options.samples and not manifest.model.generation:  # whose samples are never the user's
        progress.step("Making up samples")
        manifest, made_up = with_made_up_samples(folder, manifest, workspace)
        contents |= made_up
    return manifest, contents_of(folder, manifest, whole, contents)


def _refuse_overwriting(paths: Collection[Path], artifact: Collection[Path]) -> None:
    own = {path.resolve() for path in artifact}
    for path in paths:
        if path.resolve() in own:
            raise InputError(f"{path} would overwrite the artifact that is packed.", "Choose another with -o.")


def _write_files(path: Path, files: Mapping[Path, Content], is_folder: bool, is_earlier_pack: bool) -> None:
    """Someone's own README or CMakeLists.txt is never replaced."""
    if is_folder and path.is_file():
        raise InputError(f"{path} is a file, and a C library is a folder.", "Choose another with -o.")
    if not is_earlier_pack and (taken := next((file for file in files if file.exists()), None)):
        raise InputError(
            f"{taken} exists, and is no part of an earlier pack of this model.", "Choose another place with -o."
        )
    progress.step(f"Writing {path}")
    with ExitStack() as renames:
        for file, content in files.items():
            partial = renames.enter_context(atomic_write(file))
            shutil.copyfile(content, partial) if isinstance(content, Path) else partial.write_bytes(content)
    if is_folder and path / "sample.bin" not in files:
        (path / "sample.bin").unlink(missing_ok=True)  # an earlier pack's, which may be the user's data


def _stem(manifest: Manifest) -> str:
    return Path(manifest.model.name.replace("\\", "/")).name or "model"


def _destination(out: Path, file_name: str) -> Path:
    is_file = out.suffix.lower() in (".zip", ".whl", ".onnx") and not out.is_dir()
    if is_file and out.suffix.lower() == Path(file_name).suffix != ".whl":
        return out
    if is_file or out.is_file():
        hint = "Give -o a folder, or a name that ends as its format's does. A wheel's name is fixed by its content."
        raise InputError(f"{out} cannot be the folder for {file_name}.", hint)
    return out / file_name


def _write_zip(path: Path, members: Mapping[str, Content]) -> None:
    """Nothing is compressed: weights hardly shrink, and compressed bytes vary with zlib's version."""
    with write_output(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, content in members.items():
            member = zipfile.ZipInfo(name)  # dated 1980
            member.create_system, member.external_attr = 3, 0o100644 << 16
            if isinstance(content, bytes):
                archive.writestr(member, content)
            else:
                member.file_size = content.stat().st_size
                with content.open("rb") as source, archive.open(member, "w") as destination:
                    shutil.copyfileobj(source, destination, 1 << 20)
