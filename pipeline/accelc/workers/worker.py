"""The caller's end of a worker on this machine: a child process that runs functions under deadlines."""

import logging
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from accelc.runtime.errors import AccelcWarning, EngineError, UnavailableError
from accelc.runtime.files import atomic_write
from accelc.support import timing
from accelc.support.files import File, Files
from accelc.workers import protocol, server
from accelc.workers.connection import CHUNK_BYTES, Connection
from accelc.workers.interpreter import THIS_PYTHON, Interpreter
from accelc.workers.protocol import Reply, Request

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 600.0
_EXIT_SECONDS = 5
_RUST_PANIC = re.compile(r" panicked at .*\n((?s:.*?))\n(?:stack backtrace|note):")
"""wgpu ends this way when it loses a device. Its last line does not tell the cause."""


class WorkerDiedError(EngineError):
    """The worker crashed, or could no longer be understood."""


class DeadlineError(EngineError):
    """The worker did not answer in time, and was killed."""


class OutOfTimeError(DeadlineError):
    """The worker was killed at `not_after`, through no fault of its own."""


class Worker(Connection):
    """A child of this process."""

    def __init__(
        self, interpreter: Interpreter = THIS_PYTHON, timeout: float = DEFAULT_TIMEOUT, not_after: float = math.inf
    ) -> None:
        self.timeout = timeout
        self.not_after = not_after
        self._interpreter = interpreter
        self._held: dict[str, str] = {}
        self._greeted = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        command, self._preamble = interpreter.launch()
        # NumPy's BLAS would start a spinning thread for each core, and no engine uses it.
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, **interpreter.environment}
        environment |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        try:
            self._process = start_process(command, environment, self._log)
        except OSError as error:
            self._log.close()
            raise UnavailableError(f"Cannot start {command[0]}: {error.strerror}.") from error
        timing.WORKERS.add(self._process.pid)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    def put(self, files: Files) -> None:
        for name, file in files.items():
            if self._held.get(name) != file.sha256:
                self._send(name, file.path)
                self._held[name] = file.sha256

    def _send(self, name: str, path: Path) -> None:
        """The pipe is several times slower than a copy, but another interpreter may not see this one's files."""
        if not self._interpreter.command:
            self.call(server.copy_file, name, path.resolve(strict=True))
            return
        with path.open("rb") as stream:
            for offset in range(0, max(1, path.stat().st_size), CHUNK_BYTES):
                self.call(server.write_chunk, name, offset, stream.read(CHUNK_BYTES))

    def get(self, name: str, destination: Path) -> File:
        with atomic_write(destination) as partial, partial.open("wb") as stream:
            self.stream(stream.write, server.read_chunks, name, CHUNK_BYTES)
        return File.at(destination)

    def output(self) -> str:
        """All that the worker has printed, from Python or native code."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace").replace("\0", "").strip()

    def close(self) -> None:
        if self._log.closed:
            return
        with suppress(OSError):  # a dead worker's pipe cannot be flushed
            self._requests.close()  # the worker's lifeline sees this, and tidies up
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.kill()
            self._process.wait()
        if logger.isEnabledFor(logging.DEBUG) and (output := self.output()):
            logger.debug("Output of a worker in %s:\n%s", self._interpreter.name, output)
        timing.WORKERS.discard(self._process.pid)
        self._replies.close()
        self._log.close()

    def ask(self, request: Request, consume: Callable[[Any], object] = lambda _: None) -> Any:
        if self._log.closed:
            raise WorkerDiedError("The worker has ended.")
        with self._deadline():
            self._greet()
            protocol.send(self._requests, request)
            while True:
                reply: Reply = protocol.receive(self._replies)
                if reply.kind == "item":
                    consume(reply.value)
                elif reply.kind == "warning":
                    warnings.warn(reply.value, AccelcWarning, stacklevel=3)
                else:
                    break
        if reply.kind == "error":
            raise reply.value
        return reply.value

    def _greet(self) -> None:
        if not self._greeted:
            self._requests.write(self._preamble)
            self._requests.flush()
            if protocol.GREETING not in self._replies:  # skips whatever a launcher prints first
                raise EOFError
            self._greeted = True

    @contextmanager
    def _deadline(self) -> Iterator[None]:
        """Killing the worker is the one way, on every system, to end a blocked read or write."""
        overdue = threading.Event()

        def expire() -> None:
            overdue.set()
            self.kill()

        timer = threading.Timer(min(self.timeout, self.not_after - time.monotonic(), threading.TIMEOUT_MAX), expire)
        timer.start()
        try:
            yield
        except BaseException as error:
            timer.cancel()
            failure = self._explain(error, overdue.is_set())
            self.kill()  # the conversation broke off in the middle, so it cannot go on
            self.close()
            if failure is None:
                raise
            raise failure from None
        timer.cancel()

    def _explain(self, error: BaseException, overdue: bool) -> EngineError | None:
        if overdue and time.monotonic() >= self.not_after:
            return OutOfTimeError("The budget ran out.")
        if overdue:
            return DeadlineError(
                f"No answer within {self.timeout:.3g} s.", "If it is only slow, raise --trial-timeout."
            )
        if isinstance(error, protocol.GarbledError):
            return WorkerDiedError(f"The worker wrote rubbish in place of an answer ({error}).")
        if not isinstance(error, EOFError | OSError):
            return None
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return None if isinstance(error, OSError) else WorkerDiedError("The worker closed its output.")
        return _crash(status, self.output())

    def kill(self) -> None:
        """Any thread may call this. A call under way then fails."""
        if self._process.returncode is not None:  # not polled, since the children of a dead worker may hold its pipes
            return
        if sys.platform == "win32":
            self._process.kill()
        else:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


def start_process(command: list[str], environment: dict[str, str], log: IO[bytes]) -> subprocess.Popen[bytes]:
    """In a session of its own, so that it can be killed with its children."""
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment, start_new_session=True)


def _crash(status: int, output: str) -> WorkerDiedError:
    hint = "Run with --verbose for its output. If a driver is at fault, another version of it may help."
    if status >= 0:
        how = f"exit code {status:#010x}" if status > 0xFFFF else f"exit code {status}"
    else:
        how = f"signal {signal.Signals(-status).name if -status in list(signal.Signals) else -status}"
        if how.endswith("SIGKILL"):
            hint = "The system does that when memory runs out; a smaller batch may fit."
    last_words = output.partition("Fatal Python error")[0].strip().splitlines()[-1:]
    if panic := _RUST_PANIC.search(output):
        last_words = [" ".join(panic[1].split())]
    return WorkerDiedError(
        f"The worker died with {how}{''.join(f': {line[:300]}' for line in last_words) or '.'}", hint
    )
