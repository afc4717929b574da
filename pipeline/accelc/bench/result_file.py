"""Keeps the result file up to date while a bench runs, and tells a later run what is already done."""

import itertools
import json
import shutil
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryFile

from accelc.artifact.commit import sole_writer
from accelc.bench.published import Quotation
from accelc.bench.results import Results, Row, read_results, results_document
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.files import atomic_write
from accelc.support import progress
from accelc.support.machine import Machine, this_machine

DEFAULT_FOLDER = Path("bench_results")


@contextmanager
def result_file(path: Path, quotations: Sequence[Quotation], again: bool) -> Iterator["ResultFile"]:
    """Finds out now if it cannot be written, and waits for any other run that is writing it."""
    _earlier(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=path.parent).close()
    progress.step(f"Opening {path}")
    with sole_writer(path):
        file = ResultFile(path, quotations, again)
        yield file
        file.save(finished=True)


class ResultFile:
    """Before any row is measured anew, the file as it was is set aside."""

    def __init__(self, path: Path, quotations: Sequence[Quotation], again: bool) -> None:
        self.path = path
        earlier = _earlier(path)
        self._rows = list(earlier.results)
        self._quotations = tuple(dict.fromkeys([*earlier.quotations, *quotations]))
        self._again = again
        self._is_set_aside = False
        self._turn = threading.Lock()

    def finished_rows(self, case: str, machine: Machine, setup: str) -> list[Row]:
        """A model that could not even be opened is tried again."""
        rows = [row for row in self._rows if (row.case, row.machine.id) == (case, machine.id)]
        if self._again or not rows or rows[-1].setup != setup or not rows[-1].shapes:
            return []
        return [row for row in rows if row.setup == setup]

    def add(self, rows: Sequence[Row]) -> None:
        with self._turn:
            replaced = [old for old in self._rows if any(_replaces(new, old) for new in rows)]
            if any(row.shapes for row in replaced):
                self._set_aside()
            self._rows = [*(row for row in self._rows if row not in replaced), *rows]
            self.save(finished=False)

    def save(self, finished: bool) -> None:
        document = results_document(Results(this_machine(), tuple(self._rows), self._quotations, finished))
        with atomic_write(self.path) as partial:
            partial.write_bytes(f"{json.dumps(document, indent=2, allow_nan=False)}\n".encode())

    def _set_aside(self) -> None:
        if not self._is_set_aside:
            names = (self.path.with_stem(f"{self.path.stem}.old{number}") for number in itertools.count(1))
            kept = next(path for path in names if not path.exists())
            with atomic_write(kept) as partial:
                shutil.copyfile(self.path, partial)
            self._is_set_aside = True
            message = f"Rows of {self.path} are measured anew. The file as it was is kept as {kept}."
            warnings.warn(message, AccelcWarning, stacklevel=2)


def _replaces(new: Row, old: Row) -> bool:
    """Rows of other targets and engines stay, so that one file can be filled by several commands."""
    if (new.case, new.machine.id) != (old.case, old.machine.id):
        return False
    alike = all(getattr(new, name) == getattr(old, name) for name in ("target", "engine", "provider", "precision"))
    return alike or new.every_device or not (new.shapes and old.shapes)


def default_path(request: str) -> Path:
    """The last run of this very request if it was interrupted, and otherwise a new file."""
    latest = max(DEFAULT_FOLDER.glob(f"*-{request}.json"), default=None)
    if latest is not None and not _earlier(latest).finished:
        return latest
    return DEFAULT_FOLDER / f"{datetime.now():%Y%m%d-%H%M%S}-{request}.json"


def _earlier(path: Path) -> Results:
    if path.is_dir():
        raise InputError(f"{path} is a folder.", "Name a file for the results, such as results.json.")
    if path.suffix.lower() in (".html", ".md", ".csv"):
        raise InputError(f"Results are JSON, and {path} is not.", "`accelc report` makes that from a .json file.")
    if not path.exists() or not path.stat().st_size:
        return Results(this_machine(), ())
    try:
        return read_results(path)
    except InputError as error:
        raise InputError(f"{error.message} It was left untouched.", "Choose another file with -o.") from error
