"""What the child of a fork must leave alone: it has its parent's objects, and none of the threads behind them."""

import ctypes
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from shutil import rmtree

from .errors import EngineError
from .exits import stop_daemons_early

_on_gpus: "weakref.WeakSet[object]" = weakref.WeakSet()
_has_driver = _has_parents_driver = False


def at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, on systems without `fork` too."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def abandon(item: object) -> None:
    """Keeps it from ever being freed, even at exit. In a child, that would wait for threads which are not there."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


def uses_gpu(runner: object) -> None:
    """From now on, the children of this process cannot use a GPU."""
    global _has_driver
    _has_driver = True
    _on_gpus.add(runner)
    stop_daemons_early()


def has_parents_driver() -> bool:
    return _has_parents_driver


def require_own_driver() -> None:
    if _has_parents_driver:
        raise forked_error()


def forked_error() -> EngineError:
    return EngineError("A model on a GPU cannot be used in the child of a fork.", "Load it after the fork.")


class TemporaryFolder:
    """Unlike a `TemporaryDirectory`, it stays when a child of the process that made it ends."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp(prefix="accelc-")
        self.cleanup = weakref.finalize(self, _remove, Path(self.name), os.getpid())


def _remove(folder: Path, process: int) -> None:
    if os.getpid() == process:
        rmtree(folder, ignore_errors=True)


def _abandon_driver() -> None:
    global _has_parents_driver
    _has_parents_driver = _has_driver
    for runner in _on_gpus:
        abandon(dict(vars(runner)))


at_fork(after_in_child=_abandon_driver)
