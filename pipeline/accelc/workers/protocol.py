"""Messages between accelc and its workers: pickles in frames, over standard input and output.

Both ends run the same accelc code, but perhaps another Python, NumPy and operating system.
"""

import io
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, Literal

import numpy as np

GREETING = b"accelc worker ready\n"
_MAGIC = b"\xacXLC"
_HEADER = struct.Struct("<4sQ")


class GarbledError(Exception):
    """The stream holds something other than a frame."""


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    mode: Literal["call", "keep", "stream"]
    """Whether the result is sent back, kept in the worker behind a `Handle`, or iterated and sent item by item."""


@dataclass(frozen=True)
class Handle:
    """As an argument, stands for an object that the worker has kept."""

    index: int


@dataclass(frozen=True)
class Reply:
    kind: Literal["result", "item", "warning", "error"]
    value: Any


def send(stream: IO[bytes], message: Request | Reply) -> None:
    body = io.BytesIO()
    _PortablePickler(body, protocol=5).dump(message)
    stream.write(_HEADER.pack(_MAGIC, body.tell()))
    stream.write(body.getbuffer())
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    magic, size = _HEADER.unpack(_read(stream, _HEADER.size))
    if magic != _MAGIC:
        raise GarbledError(f"expected a frame, read {magic!r}")
    return pickle.loads(_read(stream, size))


def _read(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


class _PortablePickler(pickle.Pickler):
    """NumPy's own pickles name private modules, which move between its releases."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            return _array, (obj.tobytes(), obj.dtype, obj.shape)
        return NotImplemented


def _array(data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    return np.frombuffer(data, dtype).reshape(shape).copy()
