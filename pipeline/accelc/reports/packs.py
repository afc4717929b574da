"""What `pack` and `verify` have to say."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from accelc.artifact.pack import Pack
from accelc.artifact.verify import Verification
from accelc.engines.base import engine_name
from accelc.reports.text import TextTable, command, error, lines, one_line
from accelc.support.files import File
from accelc.tuning.variants import requirements_of


def describe_pack(pack: Pack) -> dict[str, Any]:
    described = {
        "path": str(pack.path),
        "format": "wheel" if pack.wheel else "zip",
        "size": pack.path.stat().st_size,
        "sha256": File.at(pack.path).sha256,
        "variants": [variant.name for variant in pack.manifest.variants],
    }
    return described | ({"name": pack.wheel.name, "version": pack.wheel.version} if pack.wheel else {})


def pack_report(pack: Pack) -> RenderableType:
    manifest, wheel = pack.manifest, pack.wheel
    held = ", ".join(variant.name + " (prepared)" * (variant.status == "prepared") for variant in manifest.variants)
    parts: list[RenderableType] = [lines(f"Wrote {pack.path}, {pack.path.stat().st_size / 1e6:.1f} MB, with {held}.")]
    if wheel:
        if wheel.extras:
            parts.append(lines("Its targets' engines cannot share an environment, so install one of them:"))
        extras = [f"[{extra}]" for extra in wheel.extras] or [""]
        parts += [command("pip", "install", f"{pack.path}{extra}") for extra in extras]
        parts.append(Text(f"  import {wheel.name}; {wheel.name}.{'load_trainer' if manifest.trains else 'load'}()"))
    elif not manifest.trains:
        parts.append(lines("Once it is unpacked:"))
        parts.append(command("pip", "install", "-r", one_line(requirements_of(manifest.variants[-1]))))
        parts.append(command("python", "run.py", "--inputs", "IN.npz", "-o", "OUT.npz"))
    if not manifest.model.generated_inputs:
        parts.append(lines("It holds the samples that were given with --inputs."))
    return Group(*parts)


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
