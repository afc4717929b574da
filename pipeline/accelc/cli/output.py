"""Results go to standard output; progress, notices and errors go to standard error."""

import json
import logging
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from rich.console import Console, RenderableType
from rich.text import Text
from typer import Exit, Option

from accelc.cli.command import Flags
from accelc.runtime.errors import AccelcError, AccelcWarning, InputError, file_error
from accelc.support import progress

_INTERRUPTED = 130
_FILE_WIDTH = 160


@dataclass(frozen=True)
class OutputFlags(Flags):
    title = "Output"

    as_json: Annotated[bool, Option("--json", help="Print one JSON document, and nothing else.")] = False
    verbose: Annotated[bool, Option("--verbose", "-v", help="Add details, tracebacks and the engines' logs.")] = False

    def result(self, document: Any, *text: RenderableType) -> None:
        """Prints one or the other."""
        if self.as_json:
            print(json.dumps(document, indent=2, allow_nan=False), flush=True)
        else:
            say(*text)

    @contextmanager
    def working(self, resumable: bool = False) -> Iterator[None]:
        """Shows progress and notices, and turns a failure into a few lines and an exit status."""
        errors = console(stderr=True)
        try:
            with _progress_on(errors, self.verbose), _notices_on(errors, self.verbose):
                yield
        except KeyboardInterrupt:
            saved = " Finished trials are saved: run it again, without --fresh, to go on."
            errors.print("Interrupted." + saved * resumable)
            raise Exit(_INTERRUPTED) from None
        except (AccelcError, OSError, MemoryError) as cause:
            error = _readable(cause)
            if self.verbose:
                errors.print("".join(traceback.format_exception(cause)))
            errors.print(Text.assemble(("Error: ", "bold red"), str(error)))
            self.result({"error": error.message, "hint": error.hint, "exit_status": error.exit_status})
            raise Exit(error.exit_status) from None


def console(*, stderr: bool = False) -> Console:
    """Prints strings as they are: names from users and drivers are never read as markup, nor cut in a file."""
    is_file = not (sys.stderr if stderr else sys.stdout).isatty()
    width = _FILE_WIDTH if is_file else None
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False, soft_wrap=stderr or is_file)


def say(*parts: RenderableType, stderr: bool = False, end: str = "\n") -> None:
    """First clears the line of progress until the next step, so that a result or a question is not drawn over."""
    for handler in logging.getLogger("accelc").handlers:
        if isinstance(handler, _ProgressHandler) and handler.status is not None:
            handler.status.stop()
    for part in parts:
        console(stderr=stderr).print(part, crop=False, end=end)


def _readable(error: AccelcError | OSError | MemoryError) -> AccelcError:
    if isinstance(error, MemoryError):
        return InputError(f"Out of memory. {error}", "A smaller batch may fit.")
    return file_error(error) if isinstance(error, OSError) else error


class _ProgressHandler(logging.Handler):
    """A terminal gets one line that changes. A file gets a line for each step, the first time that it is taken."""

    def __init__(self, errors: Console, verbose: bool) -> None:
        super().__init__()
        self.status = errors.status("") if errors.is_terminal and not verbose else None
        self._errors = errors
        self._started = time.monotonic()
        self._steps: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        line = f"[{time.monotonic() - self._started:5.1f} s] {message}"
        if record.name != progress.logger.name:
            self._errors.print(line)
        elif self.status is not None:
            self.status.update(Text(line))
            self.status.start()
        elif message not in self._steps:
            self._steps.add(message)
            self._errors.print(line)


@contextmanager
def _progress_on(errors: Console, verbose: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("accelc"), _ProgressHandler(errors, verbose)
    with ExitStack() as stack:
        if handler.status is not None:
            stack.callback(handler.status.stop)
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
