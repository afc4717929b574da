"""The Pythons that workers run in."""

import io
import json
import math
import sys
import zipfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import ClassVar

from accelc.support.machine import Machine, this_machine
from accelc.workers.connection import Connection

_WITH_OUR_PATH = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); from accelc.workers.server import serve; serve()"
)
# The code is unpacked in the worker's own folder, so that it goes when the worker does. The working folder is taken off
# the path by hand, since TensorFlow's builds need Python 3.10, which has no -P.
_WITH_CODE_FROM_STDIN = """\
import sys
sys.path[:] = filter(None, sys.path)
import io, tempfile, zipfile
folder = tempfile.mkdtemp(prefix='accelc-worker-')
zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(int(sys.argv.pop())))).extractall(folder)
sys.path.insert(0, folder)
from accelc.workers.server import serve
serve(folder)
""".replace("\n", ";")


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
            archive.write(source, source.relative_to(package.parent).as_posix())
    return content.getvalue()
