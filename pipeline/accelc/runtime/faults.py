"""Puts what engines, drivers and file systems throw into a few readable words."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import AccelcError, EngineError, InputError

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
