"""The two files of accelc's own kernels: a library of code with its layouts, and the constants that only they need."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import COPY_AGAIN, UPGRADE, EngineError, advice
from ..runner import Plan

FORMAT_VERSION = 2
LAYOUT = "layout.json"
LIBRARY, CONSTANTS, REST = "library", "weights", "rest"
"""Their roles in a plan, and that of a graph for ONNX Runtime, which takes the inputs and the kernels' outputs."""


def write_library(path: Path, members: Mapping[str, bytes]) -> None:
    """Without dates, so that equal code gives equal files."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def read_library(root: Path, plan: Plan) -> dict[str, bytes]:
    if not {LIBRARY, CONSTANTS} <= plan.files.keys():
        raise EngineError("The tvm engine has no compiled code for this graph.", advice("Run: accelc tune ARTIFACT"))
    path = root / plan.files[LIBRARY]
    try:
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise EngineError(f"{path} cannot be read: {error}", COPY_AGAIN) from error


def read_layout(member: bytes | None, library: Path) -> dict[str, Any]:
    if member is None:
        raise EngineError(f"{library} cannot be read: it has no {LAYOUT}.", COPY_AGAIN)
    layout: dict[str, Any] = json.loads(member)
    if layout.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise EngineError(f"{library} comes from a later release of accelc.", UPGRADE)
    return layout
