"""The errors that users are meant to read, and how others' failures become them. Any other exception is a bug."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class AccelcError(Exception):
    """What is wrong, and in `hint` what to do about it."""

    exit_status = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class CheckError(AccelcError):
    """Results differ from the source model's."""


class EngineError(AccelcError):
    """An engine could not build or run a graph."""


class InputError(AccelcError):
    """A file, array or option cannot be used."""

    exit_status = 2


class OutOfRangeError(InputError, EngineError):
    """An index lies outside its axis. In the first release, the engine decided which base was raised."""


class UnavailableError(AccelcError):
    """A needed device or package is missing."""

    exit_status = 3


class AccelcWarning(UserWarning):
    """The work goes on, but not quite as asked."""


def advice(for_accelc: str, for_customer: str | None = None) -> str | None:
    """Whoever runs an artifact's own copy of the runtime has no accelc, and perhaps not the model either."""
    return for_customer if "accelc_runtime" in __name__ else for_accelc


COPY_AGAIN = advice("Copy the artifact again, or compile it anew.", "Copy or install the model again.")
UPGRADE = advice("Upgrade accelc.", "Use the runtime that came with it.")
_LONGEST_MESSAGE = 600


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    """Engines raise classes of their own, which share no base but `Exception`."""
    try:
        yield
    except AccelcError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and is_disk_full(error):
            raise
        raise engine_error(doing, error) from error


def engine_error(doing: str, error: BaseException) -> EngineError:
    return EngineError(f"{doing}: {message_of(error)}")


def message_of(error: BaseException) -> str:
    # A driver's message in the system's own code page surfaces as a failure to decode it.
    text = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
    text = re.sub(r"\x1b\[[0-9;]*m|\x00", "", text)
    text = " ".join(text.split()) or type(error).__name__
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))


def file_error(error: OSError) -> InputError:
    where = f"{error.filename}: " if error.filename else ""
    hint = "Free some space and run the command again; earlier results are unharmed." if is_disk_full(error) else None
    return InputError(f"{where}{error.strerror or error}.", hint)


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file_error(error) from error


@contextmanager
def needing_packages() -> Iterator[None]:
    """For those that only some inputs need, and that a pack's user may have left out."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = {"PIL": "pillow"}.get(str(error.name), error.name)
        hint = f"Run: pip install {package}"
        raise UnavailableError(f"Reading this input needs the package {package}.", hint) from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A hint that names the nearest choice, or all of them if none is near."""
    names = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}."


def reason_of(error: BaseException) -> str:
    return " ".join(str(error).splitlines())
