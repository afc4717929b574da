"""Starts workers and commands as forks of a Python that has already imported what they need, which saves seconds each.

A fork gets the arguments, variables, working folder and streams that a new process would. What is read only at a start
or an import cannot be changed afterwards, so each such setting has a server of its own. A fork's workers are forks too.
A test of how processes start or end, or of what they import, asks for the fixture `fresh_processes`.
"""

import gc
import hashlib
import os
import pickle
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import numpy as np

from accelc.measure import peak, rounds
from accelc.runtime.kernels.format_1 import import_without_torch
from accelc.sources import origins, source
from accelc.sources.files import FileKind
from accelc.support import timing
from accelc.workers import worker

SHORT_ROUNDS = (
    (rounds, "_PAUSE_SECONDS", 0.0),
    (rounds, "_TURN_SECONDS", 0.005),
    (peak, "_SECONDS_FOR_EACH", 0.0),
    (timing, "_SHORTEST_WATCH_SECONDS", 0.0001),
    (timing, "_seconds_of_others", lambda: 0.0),
)
"""No test judges a time, so none needs the long turns that steady one, or minds the tests that run beside it."""

_READ_EARLY = re.compile(r"(LD|LC|XDG|OMP|MKL|OPENBLAS|TVM|TORCH|HF|OPENCL|OCL|WGPU)_.*|PYTHON.*|LANG|HOME")
_WORKERS_PYTHON = [sys.executable, "-P", "-X", "utf8"]
_PRELOADED = {
    "engines": """
        accelc.cli accelc.api.compile accelc.api.load accelc.runtime.runners.ort accelc.runtime.runners.openvino
        accelc.runtime.runners.tvm accelc.runtime.runners.tvm_gpu accelc.runtime.launchers.webgpu
        accelc.engines.tvm.frontend.pipeline accelc.engines.tvm.cpu.linker accelc.engines.tvm.gpu.rig
        onnx.reference onnxscript.optimizer
    """,
    "pytorch": """
        accelc.sources.pytorch.adapter accelc.training.frameworks.pytorch torch._dynamo torch.export._trace
        torch.onnx._internal.exporter._compat onnxscript.optimizer onnxscript.function_libs.torch_lib.ops
    """,
}

folder = None
"""Holds the servers' sockets. Without one, every process is a new one."""
_start_anew, _locate = worker.start_process, source.locate
_thread = threading.local()
_starting = threading.Lock()
_servers = []


@contextmanager
def serving():
    global folder
    if sys.platform != "linux":  # Windows has no fork, and macOS's libraries do not survive one
        yield
        return
    with tempfile.TemporaryDirectory(prefix="forks-") as folder:  # pytest's own are too long for a socket's name
        os.mkfifo(Path(folder, "alive"))
        with Path(folder, "alive").open("r+b", buffering=0):  # the servers end when this closes, even by a kill
            _divert_workers()
            yield
        for server in _servers:
            server.kill()  # a child of some test's own fork may still hold the pipe
            server.wait()
    folder = None


@contextmanager
def paused():
    global folder
    kept, folder = folder, None
    try:
        yield
    finally:
        folder = kept


def run(command):
    """As `subprocess.run` with its output captured, for `python -m`."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors, Path(os.devnull).open() as nothing:
        fork = _Fork("engines", command[:1], command[1:], os.environ, (nothing, output, errors))
        try:
            status = fork.wait()
        except BaseException:
            os.killpg(fork.pid, signal.SIGKILL)
            raise
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(
            command, status, *(stream.read().decode(errors="replace") for stream in (output, errors))
        )


def _divert_workers():
    worker.start_process, source.locate, source.Worker = _start_worker, _locate_and_remember, _worker_for_origin


def _locate_and_remember(model, options):
    _thread.origin = _locate(model, options)
    return _thread.origin


def _worker_for_origin(timeout):
    """One for TensorFlow is a new process, as is one whose framework is not known."""
    match _thread.origin.load.func, _thread.origin.load.args:
        case origins._load_file, (_, FileKind.ONNX, _):
            _thread.kind = "engines"
        case origins._load_builtin, (builtin,) if builtin.extra != "tensorflow":
            _thread.kind = "pytorch"
        case origins._load_script, (path, _) if path.is_file() and b"torch" in path.read_bytes():
            _thread.kind = "pytorch"
        case origins._load_from_hub, _:
            _thread.kind = "pytorch"
        case _:
            _thread.kind = None
    return worker.Worker(timeout=timeout)


def _start_worker(command, environment, log):
    kind = vars(_thread).pop("kind", "engines")
    if not (folder and kind and command[0] == sys.executable):
        return _start_anew(command, environment, log)
    if command[: len(_WORKERS_PYTHON)] == _WORKERS_PYTHON:
        arguments = command[len(_WORKERS_PYTHON) :]
    elif command[1].endswith(".py"):  # a script that plays another Python
        arguments = command[1:]
    else:
        return _start_anew(command, environment, log)
    (requests, to_worker), (from_worker, replies) = os.pipe(), os.pipe()
    with os.fdopen(requests, "rb") as theirs, os.fdopen(replies, "wb") as also_theirs:
        fork = _Fork(kind, _WORKERS_PYTHON, arguments, environment, (theirs, also_theirs, log))
    fork.stdin, fork.stdout = os.fdopen(to_worker, "wb"), os.fdopen(from_worker, "rb")
    return fork


class _Fork:
    """As much of a `Popen` as a worker needs. The server sends its number, and later its exit status."""

    def __init__(self, kind, python, arguments, environment, streams):
        self.returncode, self._arguments = None, arguments
        self._line = _connect(kind, python, environment)
        request = pickle.dumps((arguments, dict(environment), str(Path.cwd())))
        socket.send_fds(self._line, [request], [stream.fileno() for stream in streams])
        self.pid = self._receive()

    def wait(self, timeout=None):
        if self.returncode is None:
            self._line.settimeout(timeout)
            try:
                self.returncode = self._receive()
            except TimeoutError:
                raise subprocess.TimeoutExpired(self._arguments, timeout) from None
            self._line.close()
        return self.returncode

    def _receive(self):
        try:
            return int(self._line.recv(32))
        except (ConnectionError, ValueError) as error:
            raise RuntimeError(f"The fork server has ended:\n{Path(folder, 'log').read_text()}") from error


def _through_links(library_path):
    """The loader reads its path once. Each test has its stub drivers in another folder, so servers get links."""
    for number, entry in enumerate(library_path.split(":")):
        if Path(entry).name.startswith("stub-"):
            (new := Path(folder, f"link-{threading.get_native_id()}")).symlink_to(entry)
            yield str(new.replace(Path(folder, f"libraries-{number}")))
        else:
            yield entry


def _connect(kind, python, environment):
    if "LD_LIBRARY_PATH" in environment:
        environment = {**environment, "LD_LIBRARY_PATH": ":".join(_through_links(environment["LD_LIBRARY_PATH"]))}
    early = sorted(item for item in environment.items() if _READ_EARLY.fullmatch(item[0]))
    setting = repr((kind, python, early, os.sched_getaffinity(0)))
    address = f"{folder}/{hashlib.sha256(setting.encode()).hexdigest()[:16]}"
    with _starting:
        if not Path(address).exists():
            with (
                socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
                Path(folder, "log").open("ab") as log,
            ):
                listener.bind(address)
                listener.listen()
                options = {"stdout": log, "stderr": log, "env": environment, "cwd": folder, "start_new_session": True}
                _servers.append(subprocess.Popen([*python, __file__, kind], stdin=listener, **options))
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.connect(address)
    return line


def _serve():
    """Returns only in a fork, with what that was sent."""
    listener, alive, lines = socket.socket(fileno=os.dup(0)), os.open("alive", os.O_RDONLY | os.O_NONBLOCK), {}
    ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake)
    while not _has_closed(alive):
        ready = select.select([listener, alive, ended], [], [])[0]
        if ended in ready:
            os.read(ended, 1 << 16)
            while lines and (child := os.waitpid(-1, os.WNOHANG))[0]:
                with lines.pop(child[0]) as line:
                    _tell(line, os.waitstatus_to_exitcode(child[1]))
        if listener in ready:
            line = listener.accept()[0]
            request, streams, _, _ = socket.recv_fds(line, 1 << 18, 3)
            if pid := os.fork():
                lines[pid] = line
                for stream in streams:
                    os.close(stream)
                continue
            os.setsid()
            _tell(line, os.getpid())  # only now can it be killed as a group
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            for descriptor in (
                *streams,
                alive,
                ended,
                wake,
                *(each.detach() for each in (listener, line, *lines.values())),
            ):
                os.close(descriptor)
            return pickle.loads(request)
    os._exit(0)


def _has_closed(alive):
    try:
        return not os.read(alive, 1)
    except BlockingIOError:
        return False


def _tell(line, number):
    with suppress(BrokenPipeError):  # whoever asked has been killed
        line.send(b"%d" % number)


def _main(kind):
    global folder
    folder = str(Path.cwd())
    if not sys.flags.safe_path:
        del sys.path[0]
    gc.disable()
    if kind == "engines":
        import_without_torch("tvm")
    for name in _PRELOADED[kind].split():
        import_module(name)
    for module, name, value in SHORT_ROUNDS:
        setattr(module, name, value)
    _divert_workers()
    gc.freeze()
    gc.enable()

    arguments, environment, working_folder = _serve()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_folder)
    tempfile.tempdir = None
    np.random.seed()  # or every fork would draw the same numbers
    if kind == "pytorch":
        sys.modules["torch"].default_generator.seed()
    _run_as_python(arguments)


def _run_as_python(arguments):
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv, sys.path[:0] = ["-m", *rest], [str(Path.cwd())]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv, sys.path[:0] = arguments, [str(Path(script).parent)]
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1])
