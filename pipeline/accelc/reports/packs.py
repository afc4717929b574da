"""What `pack` and `verify` have to say."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from accelc.artifact.pack import Pack
from accelc.artifact.verify import Verification
from accelc.artifact.write import requirements_of
from accelc.reports.figures import one_line
from accelc.reports.terminal import table
from accelc.support.files import File
from accelc.tuning.lanes import engine_name


def describe_pack(pack: Pack) -> dict[str, Any]:
    described = {
        "path": str(pack.path),
        "format": "wheel" if pack.wheel else "zip",
        "size": pack.path.stat().st_size,
        "sha256": File.at(pack.path).sha256,
        "variants": [variant.name for variant in pack.manifest.variants],
    }
    return described | ({"name": pack.wheel.name, "version": pack.wheel.version} if pack.wheel else {})


def pack_report(pack: Pack) -> str:
    manifest, wheel = pack.manifest, pack.wheel
    held = ", ".join(variant.name + " (prepared)" * (variant.status == "prepared") for variant in manifest.variants)
    lines = [f"Wrote {pack.path}, {pack.path.stat().st_size / 1e6:.1f} MB, with {one_line(held)}."]
    if wheel:
        extras = [f"[{extra}]" for extra in wheel.extras] or [""]
        lines += ["Its targets' engines cannot share an environment, so install one of them:"] * bool(wheel.extras)
        lines += [f'  pip install "{pack.path}{extra}"' for extra in extras]
        lines.append(f"  import {wheel.name}; {wheel.name}.{'load_trainer' if manifest.trains else 'load'}()")
    elif not manifest.trains:
        lines += ["Once it is unpacked:", f"  pip install -r {one_line(requirements_of(manifest.variants[-1]))}"]
        lines.append("  python run.py --inputs IN.npz -o OUT.npz")
    if not manifest.model.generated_inputs:
        lines.append("It holds the samples that were given with --inputs.")
    return "\n".join(lines)


def verification_report(verification: Verification) -> RenderableType:
    grid = table("Variant", "Engine", "Device", "Result", "Error", "Bound", numeric=("Error", "Bound"))
    notes = []
    for replay in verification.variants:
        result = replay.status + ", untuned" * bool(replay.untuned_because)
        error = "" if replay.error is None else f"{replay.error:.1e}"
        cells = [replay.name, engine_name(replay.engine, replay.provider), replay.device or "", result, error]
        grid.add_row(*(Text(one_line(cell)) for cell in (*cells, f"{replay.tolerance:g}")))
        notes += [f"{replay.name}: {note}" for note in (replay.untuned_because, replay.reason) if note]
    if all(replay.status == "unavailable" for replay in verification.variants):
        notes.append("No variant runs here, so only the checksums were verified.")
    heading = Text(f"All {verification.files} files have their checksums.")
    return Group(heading, grid, *(Text(one_line(note)) for note in notes))
