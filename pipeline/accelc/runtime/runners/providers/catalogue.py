"""Windows ML's catalogue of vendors' providers. Windows downloads them, shares them and keeps them up to date."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ...errors import UnavailableError, advice, message_of
from ...forks import abandon

PACKAGE = "windowsml"
SETUP_HINT = advice(
    "On Windows 11 24H2 or later, run: accelc setup dml --windows-ml",
    "Install windowsml[with-ort], and call ensure_ready() on that provider in its EpCatalog.",
)


def is_installed() -> bool:
    return find_spec(PACKAGE) is not None


def entry_for(name: str) -> Any | None:
    """None unless Windows offers that provider for this machine's hardware. The catalogue spells some otherwise."""
    return _entries().get(name.lower()) if is_installed() else None


def is_downloaded(entry: Any) -> bool:
    return bool(entry.ready_state.name != "NotPresent")


def library_of(entry: Any, title: str) -> str:
    """Never downloads. Each process must still have Windows make the provider ready."""
    if not is_downloaded(entry):
        raise UnavailableError(f"Windows ML offers {title}, which has not been downloaded.", SETUP_HINT)
    make_ready(entry, title)
    return str(entry.library_path)


def make_ready(entry: Any, title: str) -> None:
    """Downloads the provider if need be."""
    try:
        entry.ensure_ready()
    except OSError as error:
        hint = "Windows Update delivers it: check that updates are not paused or blocked, or waiting for a restart."
        raise UnavailableError(f"Windows ML cannot make {title} ready: {message_of(error)}", hint) from error


@cache
def _entries() -> dict[str, Any]:
    """The catalogue is never released: they must not outlive it, and with some drivers that crashes at exit."""
    try:
        abandon(catalogue := import_module(PACKAGE).EpCatalog())
        return {entry.name.lower(): entry for entry in catalogue.find_all_providers()}
    except (ImportError, OSError) as error:
        raise UnavailableError(f"Windows ML's catalogue cannot be opened: {message_of(error)}") from error
