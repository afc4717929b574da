"""Opens a user's file, unless a failed download left it in place of the real one, or it cannot fit in memory."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ..arrays import array_sizes, read_errors
from ..errors import AccelcWarning, InputError
from ..memory import require_memory

FETCH_AGAIN = "Download or copy it again."


def refuse_placeholder(path: Path) -> bytes:
    """Raises if a download left something else in place of the file. Gives its first bytes."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    with path.open("rb") as stream:
        head = stream.read(512)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise InputError(f"{path} is empty.", FETCH_AGAIN)
    if text.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself.", "Run `git lfs pull` in its repository.")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise InputError(
            f"{path} is an HTML page, saved in place of the file.", "Download it again from its raw or download link."
        )
    return head


def vet_arrays(path: Path, formats: str, memory_hint: str | None = None) -> list[str]:
    """Gives the names in an .npz or .npy file that can be read whole. `formats` is the hint for any other file."""
    if not refuse_placeholder(path).startswith((b"PK", b"\x93NUMPY")):
        raise InputError(f"{path} holds no arrays that accelc can read.", formats)
    sizes = array_sizes(path)
    require_memory(f"Reading {path}", sum(sizes.values()), memory_hint)
    return list(sizes)


@contextmanager
def open_text(path: Path, most_megabytes: int) -> Iterator[TextIO]:
    """In whichever encoding and with whichever line ends it was saved."""
    import chardet

    refuse_placeholder(path)
    if (size := path.stat().st_size) > most_megabytes * 10**6:
        problem = f"{path} has {size / 1e6:,.0f} MB, and accelc reads up to {most_megabytes} MB in this format."
        raise InputError(problem, "Give a part of it, or arrays in .npy files.")
    hint = "Save it as UTF-8."
    detected = chardet.detect(path.read_bytes(), encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=size)
    if (encoding := detected["encoding"]) is None:
        raise InputError(f"{path} is not text: it has binary data or control characters.", hint)
    if not encoding.lower().startswith(("utf", "ascii")):
        message = f"{path} is not Unicode, and is read as {encoding}. If that is wrong, save it as UTF-8."
        warnings.warn(message, AccelcWarning, 3)
    with read_errors(path, hint), path.open(encoding=encoding) as stream:
        yield stream
