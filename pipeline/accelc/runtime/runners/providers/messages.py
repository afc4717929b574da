"""Gets at what ONNX Runtime says, through exceptions and through its native log."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...errors import OutOfRangeError, message_of
from ...guards import out_of_range

# Places in ONNX Runtime's own source and memory, which bury the few words that matter.
_CLUTTER = re.compile(
    r"\S+\.(?:cc|cpp|h)\(\d+\)\S*: \(caller: \w+\) \w+\(\d+\) tid\(\w+\)"
    r"|\S+\.(?:cc|h):\d+ [^()\[\]]*\([^\[\]]*?\)(?: const)?"
    r"|\[ONNXRuntimeError\] : \d+ : \w+ :"
    r"|Failed to load library \S+ with error:"
)
_ERROR_LINE = re.compile(r"(?:\[E:onnxruntime[^\]]*\]|^EP Error) (.+)", re.MULTILINE)
_STRAY_INDEX = re.compile(
    r"while running (?P<operator>\w+) node(?!.*while running).*?(?:"
    r"idx=(?P<index>-?\d+) must be within the inclusive range \[-(?P<size>\d+),"
    r"|invalid ind\w+ found, ind\w+ = (?P<alone>-?\d+)"
    r"|Out of range value in index tensor|input index out of range|Index value out of bounds"
    r"|batch_indices value|Invalid sequence length|Invalid value/s in sequence_lens|k argument \[\d+\] should not)",
    re.DOTALL,
)
_redirecting = threading.RLock()


def plain(error: BaseException | str) -> str:
    text = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
    return message_of(Exception(_CLUTTER.sub("", text)))


def stray_index(message: str) -> OutOfRangeError | None:
    """The error that every engine gives for an index out of range, if that is what the message is about."""
    if not (found := _STRAY_INDEX.search(message)):
        return None
    index, size = (int(text) if text else None for text in (found["index"] or found["alone"], found["size"]))
    return out_of_range(found["operator"], index, size)


def cause_in(output: str) -> str | None:
    found = _ERROR_LINE.search(output)
    return plain(found[1]) if found else None


@contextmanager
def native_output() -> Iterator[Callable[[], str]]:
    """Holds back all that the process writes to standard error, and gives a function that reads it."""
    with _redirecting, tempfile.TemporaryFile("a+b") as log:

        def read() -> str:
            log.seek(0)
            return log.read().replace(b"\0", b"").decode(errors="replace")  # on Windows it is UTF-16

        if sys.stderr is None:  # a Windows application without a console
            yield read
            return
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield read
        finally:
            os.dup2(original, 2)
            os.close(original)
