"""Hidden names for what is being written, which tell whose it is, so that a killed run's can be cleared away."""

import os
import platform
import re
import shutil
import sys
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
_NAME = re.compile(r"\.(?:(?P<host>[0-9a-f]{8})-(?P<process>[0-9]{1,9})-)?[0-9a-f]{12}\.partial")
_LONGEST_WRITE_SECONDS = 24 * 3600


def partial_beside(path: Path) -> Path:
    """A new name in the same folder. What killed runs have left there under such names is removed first."""
    remove_abandoned(path.parent)
    return path.with_name(f".{_HOST}-{os.getpid()}-{uuid.uuid4().hex[:12]}.partial")


def remove_abandoned(folder: Path) -> None:
    for path in folder.glob(".*.partial"):
        with suppress(OSError):  # it is another user's, or another run has just removed it
            if _is_abandoned(path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _is_abandoned(path: Path) -> bool:
    if (name := _NAME.fullmatch(path.name)) is None:
        return False
    if name["host"] is None:  # the first release named no owner
        return True
    has_ended = name["host"] == _HOST and not _is_running(int(name["process"]))
    return has_ended or time.time() - path.stat().st_mtime > _LONGEST_WRITE_SECONDS


def _is_running(process: int) -> bool:
    try:
        if sys.platform == "win32":
            import _winapi

            _winapi.CloseHandle(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, process))
        else:
            os.kill(process, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
