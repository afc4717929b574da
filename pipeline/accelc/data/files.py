"""Recognises a file that a failed download left in place of the real one."""

from pathlib import Path

from accelc.runtime.errors import InputError

_AGAIN = "Download or copy it again."


def refuse_placeholder(path: Path) -> bytes:
    """Raises if a download left something else in place of the file. Gives its first bytes."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    with path.open("rb") as stream:
        head = stream.read(512)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise InputError(f"{path} is empty.", _AGAIN)
    if text.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself.", "Run `git lfs pull` in its repository.")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise InputError(
            f"{path} is an HTML page, saved in place of the file.", "Download it again from its raw or download link."
        )
    return head
