import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from accelc.graph import reference
from accelc.runtime.runner import runner_class
from accelc.sources import source
from accelc.sources.options import SourceOptions
from accelc.support.files import copy_files


class ThisProcess:
    """Stands in for a worker, which would take seconds to import its framework for every test."""

    def __init__(self, timeout):
        pass

    def keep(self, kind, *arguments):
        return source.InProcess(kind(*arguments))

    def close(self):
        pass


@contextmanager
def runner_here(plan, files, timeout):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy_files(files, Path(folder))
        yield runner_class(plan.engine, plan.provider)(Path(folder), plan)


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """Opens a model as `accelc compile` does, with real frameworks and engines, but all in this process."""
    monkeypatch.setattr(source, "Worker", ThisProcess)
    monkeypatch.setattr(reference, "RemoteRunner", runner_here)
    # Loading a model changes these, as it may in a worker.
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", [*sys.argv])
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with patch.dict(os.environ, ACCELC_HOME=str(tmp_path / "home")):
        yield lambda model, example=None, **options: source.open_source(model, example, SourceOptions(**options))
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]
