"""Refuses a file that a failed download left in place of the real one, or that cannot fit in memory."""

from pathlib import Path

from accelc.runtime.arrays import array_sizes
from accelc.runtime.errors import InputError
from accelc.support.memory import require_memory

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
