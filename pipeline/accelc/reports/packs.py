"""What `pack` and `verify` have to say."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from accelc.artifact.documents import example_arguments
from accelc.artifact.pack import Pack
from accelc.artifact.verify import Verification
from accelc.engines.base import engine_name
from accelc.reports.text import TextTable, command, error, lines, one_line
from accelc.support.files import File
from accelc.tuning.variants import requirements_of


def describe_pack(pack: Pack) -> dict[str, Any]:
    described = {
        "path": str(pack.path),
        "format": pack.options.kind,
        "size": _size(pack),
        "sha256": File.at(pack.path).sha256 if pack.path.is_file() else None,
        "files": list(map(str, pack.files or [pack.path])),
        "variants": [variant.name for variant in pack.manifest.variants],
    }
    return described | ({"name": pack.wheel.name, "version": pack.wheel.version} if pack.wheel else {})


def pack_report(pack: Pack) -> RenderableType:
    manifest, wheel = pack.manifest, pack.wheel
    held = ", ".join(variant.name + " (prepared)" * (variant.status == "prepared") for variant in manifest.variants)
    parts: list[RenderableType] = [lines(f"Wrote {pack.path}, {_size(pack) / 1e6:.1f} MB, with {held}.")]
    if wheel:
        if wheel.extras:
            parts.append(lines("Its targets' engines cannot share an environment, so install one of them:"))
        extras = [f"[{extra}]" for extra in wheel.extras] or [""]
        parts += [command("pip", "install", f"{pack.path}{extra}") for extra in extras]
        kind = "_trainer" * manifest.trains + "_generator" * bool(manifest.model.generation)
        parts.append(Text(f"  import {wheel.name}; {wheel.name}.load{kind}()"))
    elif pack.options.kind == "c":
        build = str(pack.path / "build")
        parts += [command("cmake", "-S", str(pack.path), "-B", build), command("cmake", "--build", build)]
        parts.append(command(str(pack.path / "build" / "example"), "--check"))
    elif pack.options.kind == "onnx":
        parts.append(lines(f"{' and '.join(file.name for file in pack.files[1:])}, beside it, open and check it."))
    elif not manifest.trains:
        parts.append(lines("Once it is unpacked:"))
        parts.append(command("pip", "install", "-r", one_line(requirements_of(manifest.variants[-1]))))
        parts.append(command("python", "run.py", *example_arguments(manifest.model)))
    may_be_the_users = not manifest.model.generated_inputs or any(each.reduction for each in manifest.variants)
    if pack.options.samples and may_be_the_users and not manifest.model.generation:
        parts.append(
            lines("It holds samples from --inputs or --calibration, if you gave any. --no-samples keeps them out.")
        )
    return Group(*parts)


def _size(pack: Pack) -> int:
    return sum(file.stat().st_size for file in (pack.files if pack.path.is_dir() else [pack.path]))


def verification_report(verification: Verification) -> RenderableType:
    rows, notes = [], []
    for replay in verification.variants:
        names = [replay.name, engine_name(replay.engine, replay.provider), replay.device or ""]
        result = replay.status + ", untuned" * bool(replay.untuned_because)
        rows.append([*names, result, error(replay.error), f"{replay.tolerance:g}"])
        notes += [f"{replay.name}: {note}" for note in (replay.untuned_because, replay.reason) if note]
    if all(replay.status == "unavailable" for replay in verification.variants):
        notes.append("No variant runs here, so only the checksums were verified.")
    table = TextTable(["Variant", "Engine", "Device", "Result", "Error", "Bound"], rows, ("Error", "Bound"))
    return Group(lines(f"All {verification.files} files have their checksums."), table, lines(*notes))
