"""The Pythons that workers run in."""

import io
import json
import marshal
import math
import struct
import sys
import zipfile
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import ClassVar

from accelc.support.machine import Machine, this_machine
from accelc.workers.connection import Connection

_WITH_OUR_PATH = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); from accelc.workers.server import serve; serve()"
)
# The code is kept in the worker's own folder, so that it goes when the worker does. It stays one archive, since Windows
# takes seconds to write and delete its hundreds of files. The working folder is taken off the path by hand, since
# TensorFlow's builds need Python 3.10, which has no -P.
_WITH_CODE_FROM_STDIN = """\
import sys
sys.path[:] = filter(None, sys.path)
import pathlib, tempfile
folder = tempfile.mkdtemp(prefix='accelc-worker-')
code = pathlib.Path(folder, '.accelc.zip')
code.write_bytes(sys.stdin.buffer.read(int(sys.argv.pop())))
sys.path[:0] = str(code), folder
from accelc.workers.server import serve
serve(folder)
""".replace("\n", ";")
_SENT_AS_BYTECODE = ("runtime", "support", "workers")
"""What every worker imports. A Python of another version ignores it, and compiles the source."""
_UNCHECKED_BYTECODE = MAGIC_NUMBER + struct.pack("<I8x", 1)


@dataclass(frozen=True)
class Interpreter:
    """This Python, or with `command` another, which needs only NumPy and its engine and is sent accelc's code."""

    name: str = "this Python"
    command: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)

    is_local: ClassVar[bool] = True
    """Whether its workers are children of this process."""

    def start(self, timeout: float, not_after: float = math.inf) -> Connection:
        from accelc.workers.worker import Worker

        return Worker(self, timeout, not_after)

    @property
    def machine(self) -> Machine:
        """Where its workers run. Times can be compared only within one machine."""
        return this_machine()

    def launch(self) -> tuple[list[str], bytes]:
        """The command line of a worker, and what to write to it first."""
        if not self.command:
            return [sys.executable, "-P", "-X", "utf8", "-c", _WITH_OUR_PATH, json.dumps([*map(str, sys.path)])], b""
        code = _worker_code()
        return [*self.command, "-X", "utf8", "-c", _WITH_CODE_FROM_STDIN, str(len(code))], code


THIS_PYTHON = Interpreter()


@cache
def _worker_code() -> bytes:
    package = Path(__file__).parents[1]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
        for source in sorted(package.rglob("*.py")):
            name = source.relative_to(package.parent)
            archive.write(source, name.as_posix())
            if name.parts[1] in _SENT_AS_BYTECODE:
                code = SourceFileLoader(source.stem, str(source)).get_code(source.stem)
                archive.writestr(f"{name.as_posix()}c", _UNCHECKED_BYTECODE + marshal.dumps(code))
    return content.getvalue()
