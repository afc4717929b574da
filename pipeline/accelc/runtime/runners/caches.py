"""What an engine compiles or tunes for itself. It travels as one archive, since only the engine knows its files."""

import zipfile
from pathlib import Path

from ..errors import engine_errors
from ..runner import Plan


def unpack_cache(root: Path, plan: Plan, cache: Path) -> None:
    with engine_errors("The cache cannot be read"), zipfile.ZipFile(root / plan.files["cache"]) as archive:
        archive.extractall(cache)


def pack_cache(cache: Path, folder: Path) -> dict[str, Path]:
    """As `Runner.save_caches`."""
    if not (paths := sorted(path for path in cache.rglob("*") if path.is_file())):
        return {}
    with zipfile.ZipFile(folder / "cache.zip", "w", strict_timestamps=False) as archive:
        for path in paths:
            archive.write(path, path.relative_to(cache))
    return {"cache": folder / "cache.zip"}
