"""Results go to standard output; progress, notices and errors go to standard error."""

import json
import logging
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.status import Status
from rich.text import Text

from accelc.runtime.errors import AccelcError, AccelcWarning, InputError
from accelc.support import progress

_INTERRUPTED = 130
_UNWRAPPED_WIDTH = 160


def console(*, stderr: bool = False) -> Console:
    """Prints strings as they are: names from users and drivers are never read as markup."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNWRAPPED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False, soft_wrap=stderr)


def print_beside_progress(result: RenderableType) -> None:
    """Prints a result while the work goes on."""
    hide_progress()
    console().print(result)


def hide_progress() -> None:
    """Clears the line of progress until the next step, so that a result or a question is not drawn over."""
    for handler in logging.getLogger("accelc").handlers:
        if isinstance(handler, _ProgressHandler) and handler.status is not None:
            handler.status.stop()


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


@contextmanager
def reporting(verbose: bool, as_json: bool, resumable: bool = True) -> Iterator[None]:
    """Shows progress and notices while a command works, and turns its failure into a few lines and an exit status."""
    errors = console(stderr=True)
    try:
        with _progress_on(errors, verbose), _notices_on(errors, verbose):
            yield
    except KeyboardInterrupt:
        errors.print(
            "Interrupted." + " Finished trials are saved: run it again, without --fresh, to go on." * resumable
        )
        raise typer.Exit(_INTERRUPTED) from None
    except (AccelcError, OSError, MemoryError) as cause:
        error = _readable(cause)
        if verbose:
            errors.print("".join(traceback.format_exception(cause)))
        errors.print(Text.assemble(("Error: ", "bold red"), str(error)))
        if as_json:
            print_json({"error": error.message, "hint": error.hint, "exit_status": error.exit_status})
        raise typer.Exit(error.exit_status) from None


def _readable(error: AccelcError | OSError | MemoryError) -> AccelcError:
    from accelc.runtime.errors import file_error

    if isinstance(error, MemoryError):
        return InputError(f"Out of memory. {error}", "A smaller batch may fit.")
    return file_error(error) if isinstance(error, OSError) else error


class _ProgressHandler(logging.Handler):
    """A terminal gets one line that changes; a file gets a line for each step."""

    def __init__(self, errors: Console, status: Status | None) -> None:
        super().__init__()
        self._errors = errors
        self.status = status
        self._started = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        line = f"[{time.monotonic() - self._started:5.1f} s] {record.getMessage()}"
        if self.status is not None and record.name == progress.logger.name:
            self.status.update(Text(line))
            self.status.start()
        else:
            self._errors.print(line)


@contextmanager
def _progress_on(errors: Console, verbose: bool) -> Iterator[None]:
    logger = logging.getLogger("accelc")
    status = errors.status("") if errors.is_terminal and not verbose else None
    handler = _ProgressHandler(errors, status)
    with ExitStack() as stack:
        if status is not None:
            stack.callback(status.stop)
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
        logger.addHandler(handler)
        yield


@contextmanager
def _notices_on(errors: Console, verbose: bool) -> Iterator[None]:
    shown: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if (verbose or issubclass(category, AccelcWarning)) and str(message) not in shown:
            shown.add(str(message))
            errors.print(Text.assemble(("Warning: ", "yellow"), str(message)))

    with warnings.catch_warnings(action="always", category=AccelcWarning):
        warnings.showwarning = show
        yield
