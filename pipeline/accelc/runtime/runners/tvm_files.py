"""The two files of a TVM variant: a library of code with its layouts, and packed weights."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import EngineError
from ..runner import Plan

FORMAT_VERSION = 1
LAYOUT = "layout.json"


def write_library(path: Path, members: Mapping[str, bytes]) -> None:
    """Without dates, so that equal code gives equal files."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def read_library(root: Path, plan: Plan) -> dict[str, bytes]:
    if not {"library", "weights"} <= plan.files.keys():
        raise EngineError("The tvm engine has no compiled code for this graph.", "Run: accelc tune ARTIFACT")
    path = root / plan.files["library"]
    try:
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise EngineError(f"{path} cannot be read: {error}", "Compile the model again.") from error


def read_layout(member: bytes | None, library: Path) -> dict[str, Any]:
    if member is None:
        raise EngineError(f"{library} cannot be read: it has no {LAYOUT}.", "Compile the model again.")
    layout: dict[str, Any] = json.loads(member)
    if layout.get("format_version") != FORMAT_VERSION:
        raise EngineError(f"{library} comes from another release of accelc.", "Run: accelc tune ARTIFACT")
    return layout


def require_size(weights: Path, size: int) -> None:
    if not weights.is_file() or weights.stat().st_size != size:
        raise EngineError(f"{weights} is missing, or does not have its {size} bytes.", "Compile the model again.")
