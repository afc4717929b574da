"""The worker's end: runs the functions that it is sent, one at a time, until its input closes."""

import faulthandler
import gc
import os
import shutil
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

from accelc.runtime.errors import AccelcError, AccelcWarning, EngineError, is_disk_full, message_of
from accelc.workers import lifeline
from accelc.workers.protocol import GREETING, Handle, Reply, Request, receive, send

_MANY_MODULES = 100


def scratch_folder() -> Path:
    """Where this worker keeps the files that it is sent and those that it makes. It goes when the worker does."""
    return Path(tempfile.gettempdir())


def name_in_scratch(path: Path) -> str:
    return path.relative_to(scratch_folder()).as_posix()


def write_chunk(name: str, offset: int, data: bytes) -> None:
    with _place_for(name).open("ab" if offset else "wb") as stream:
        stream.write(data)


def copy_file(name: str, source: Path) -> None:
    shutil.copyfile(source, _place_for(name))


def _place_for(name: str) -> Path:
    path = scratch_folder() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def read_chunks(name: str, size: int) -> Iterator[bytes]:
    with (scratch_folder() / name).open("rb") as stream:
        yield from iter(lambda: stream.read(size), b"")


def serve(folder: str | None = None) -> None:
    tempfile.tempdir = folder or tempfile.mkdtemp(prefix="accelc-worker-")
    requests, replies = _claim_standard_streams()
    lifeline.hold(requests.fileno(), replies.fileno(), scratch_folder())
    faulthandler.enable()
    replies.write(b"\n" + GREETING)
    replies.flush()
    _forward_warnings(replies)
    kept: list[Any] = []
    while requests.peek(1):
        try:
            send(replies, Reply("result", _perform(_next_request(requests), kept, replies)))
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the caller raises it)
            send(replies, Reply("error", _portable(error)))


def _next_request(requests: IO[bytes]) -> Any:
    """Unpickling imports modules. Their many lasting objects are kept out of every search for garbage."""
    modules = len(sys.modules)
    gc.disable()
    try:
        return receive(requests)
    finally:
        if len(sys.modules) > modules + _MANY_MODULES:
            gc.freeze()
        gc.enable()


def _claim_standard_streams() -> tuple[BufferedReader, IO[bytes]]:
    """Keeps the pipes for the protocol alone, since drivers print from native code, and models from Python."""
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return os.fdopen(requests, "rb"), os.fdopen(replies, "wb")


def _forward_warnings(replies: IO[bytes]) -> None:
    show_in_log = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, AccelcWarning):
            send(replies, Reply("warning", str(message)))
        else:
            show_in_log(message, category, *where, **more)

    warnings.showwarning = show
    warnings.simplefilter("always", AccelcWarning)


def _perform(request: Request, kept: list[Any], replies: IO[bytes]) -> Any:
    result = request.function(*(kept[item.index] if isinstance(item, Handle) else item for item in request.arguments))
    if request.mode == "keep":
        kept.append(result)
        return Handle(len(kept) - 1)
    if request.mode == "stream":
        for item in result:
            send(replies, Reply("item", item))
        return None
    return result


def _portable(error: BaseException) -> Exception:
    """The error in a form that the caller can unpickle without the engine's or the user's own classes."""
    portable: Exception
    if isinstance(error, AccelcError):
        portable = error
    elif isinstance(error, OSError) and is_disk_full(error):
        portable = OSError(error.errno, error.strerror, str(error.filename or scratch_folder()))
    else:
        portable = EngineError(f"{type(error).__name__}: {message_of(error)}")
    note = "In the worker:\n" + "".join(traceback.format_exception(error))
    portable.__cause__ = portable.__context__ = None  # TensorFlow has tblib pickle these too, where it is installed
    portable.__notes__ = [*getattr(portable, "__notes__", ()), note]  # Python 3.10 has no add_note
    return portable
