"""Takes out of a report whatever could name its owner or their machine. Drivers put such things in their messages."""

import getpass
import os
import platform
import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from accelc.conformance.report import Report

_ADDRESS = re.compile(r"\b[a-z][a-z0-9+]+://\S+", re.IGNORECASE)
_START = r"(?:(?<!\w)[A-Za-z]:(?=[\\/])|\\(?=\\)|(?<!\w)(?:~|\.\.?)?(?=/[^\s/]))"
_QUOTED_PATH = re.compile(rf"""(['"`]){_START}.*?\1""")
# A folder's name may hold spaces, so a path runs on while another separator follows within its clause.
_PATH = re.compile(rf"""(?:{_START}|<path>)(?:[\\/]+(?:[^\\/:;'"<>]*(?=[\\/])|[^\s\\/:;,'"<>()]*))+""")
_RELATIVE_PATH = re.compile(r"[^\s\\/]*[\\/]+[^\s\\/]+[\\/]\S*")  # with one separator, it may be `ort/dml`


def anonymous(report: Report) -> Report:
    routes = [
        replace(
            route, device=scrubbed(route.device), driver=scrubbed(route.driver),
            versions={package: scrubbed(version) for package, version in route.versions.items()},
            results={name: replace(result, reason=scrubbed(result.reason)) for name, result in route.results.items()},
        )
        for route in report.routes
    ]  # fmt: skip
    absent = [replace(absence, reason=scrubbed(absence.reason)) for absence in report.absent]
    return replace(
        report, system=scrubbed(report.system), cpu=scrubbed(report.cpu), routes=tuple(routes), absent=tuple(absent)
    )


def scrubbed(text: str) -> str:
    text = _ADDRESS.sub("<address>", text)
    for folder in _folders():
        text = re.sub(r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", folder))), "<path>", text, flags=re.IGNORECASE)
    for pattern in (_QUOTED_PATH, _PATH, _RELATIVE_PATH):
        text = pattern.sub("<path>", text)
    for name in _names():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text


def _folders() -> list[str]:
    """Those whose ends no pattern could find, if they hold spaces."""
    folders = {str(folder) for folder in (_home(), Path.cwd(), sys.prefix, tempfile.gettempdir())}
    return sorted((folder for folder in folders if " " in folder), key=len, reverse=True)


def _names() -> list[str]:
    names = {platform.node(), platform.node().partition(".")[0], _home().name}
    names |= {os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "USERNAME", "USERDOMAIN", "SUDO_USER")}
    with suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names.add(getpass.getuser())
    return sorted(filter(None, names), key=len, reverse=True)


def _home() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises where there is none)
