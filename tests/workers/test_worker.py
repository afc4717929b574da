import ctypes
import os
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import psutil
import pytest

import fork_server
from accelc import AccelcWarning, EngineError, UnavailableError
from accelc.support.files import File
from accelc.workers.interpreter import Interpreter
from accelc.workers.server import scratch_folder
from accelc.workers.worker import DeadlineError, OutOfTimeError, Worker, WorkerDiedError
from toolkit import has_ended, wait_until

pytestmark = pytest.mark.usefixtures("fresh_processes")
posix = pytest.mark.skipif(os.name == "nt", reason="needs signals")


@pytest.fixture(scope="module")
def worker():
    with fork_server.paused(), Worker() as shared:
        yield shared


@pytest.mark.parametrize("array", [np.float32(2.5), np.zeros((0, 3)), np.arange(6).reshape(2, 3).T, np.array([True])])
def test_arrays_cross_unchanged(worker, array):
    returned = worker.call(np.asarray, np.asarray(array))
    np.testing.assert_array_equal(returned, array, strict=True)
    assert returned.flags.writeable


def test_objects_stay_between_calls(worker):
    kept = worker.keep(list, (1, 2))
    kept.call(list.append, 3)
    assert kept.call(sum) == 6


def test_an_exception_is_reported_and_the_worker_goes_on(worker):
    with pytest.raises(EngineError, match="ValueError: invalid literal"):
        worker.call(int, "x")
    assert worker.call(int, "3") == 3


def test_native_output_cannot_reach_the_protocol(worker):
    assert worker.call(os.write, 1, b"\xff rubbish") == 9
    assert "rubbish" in worker.output()


def test_notices_reach_the_caller(worker):
    with pytest.warns(AccelcWarning, match="take care"):
        worker.call(warnings.warn, "take care", AccelcWarning)


def test_telemetry_is_off(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    with Worker() as worker:
        assert worker.call(os.getenv, "ORT_DISABLE_TELEMETRY") == "1"


@pytest.mark.parametrize("size", [0, 9 << 20])
def test_files_travel_both_ways_and_only_once(worker, tmp_path, size):
    content = np.random.default_rng(0).bytes(size)
    (tmp_path / "sent").write_bytes(content)
    files = {"deep/模型": File.at(tmp_path / "sent")}
    worker.put(files)
    (tmp_path / "sent").unlink()
    worker.put(files)
    assert worker.get("deep/模型", tmp_path / "back").path.read_bytes() == content


@posix
def test_a_crash_names_its_signal_and_leaves_no_files():
    with Worker() as worker:
        scratch = worker.call(scratch_folder)
        with pytest.raises(WorkerDiedError, match="SIGSEGV"):
            worker.call(ctypes.string_at, 0)
    wait_until(lambda: not scratch.exists())


def test_an_exit_names_its_code():
    with Worker() as worker, pytest.raises(WorkerDiedError, match="exit code 7"):
        worker.call(os._exit, 7)


def test_a_hung_worker_is_killed():
    with Worker() as worker:
        process = psutil.Process(worker.call(os.getpid))
        worker.timeout = 0.2
        with pytest.raises(DeadlineError, match="--trial-timeout"):
            worker.call(time.sleep, 3600)
    wait_until(lambda: has_ended(process))


def test_the_end_of_the_budget_is_told_apart_from_a_hang():
    with Worker(not_after=time.monotonic() + 0.1) as worker, pytest.raises(OutOfTimeError):
        worker.call(time.sleep, 3600)


@posix
def test_rubbish_in_the_pipe_itself_ends_the_worker():
    replies = 4  # the second descriptor that a worker opens
    with Worker() as worker, pytest.raises(WorkerDiedError, match="rubbish"):
        worker.call(os.write, replies, b"x" * 100)


def test_an_interpreter_that_does_not_exist_is_unavailable():
    with pytest.raises(UnavailableError, match="no-such-python"):
        Worker(Interpreter("other", ("no-such-python",)))


def test_another_interpreter_runs_the_code_that_it_is_sent():
    with Worker(Interpreter("other", (sys.executable,))) as worker:
        where = worker.call(eval, "__import__('accelc').__file__")
        assert where.startswith(str(worker.call(scratch_folder)))


@posix
def test_killing_the_caller_ends_a_worker_stuck_in_native_code_and_its_children(tmp_path):
    stuck = (
        "import ctypes, os, subprocess; child = subprocess.Popen(['sleep', '3600']);"
        "open('pids', 'w').write(f'{os.getpid()} {child.pid}'); os.rename('pids', 'ready');"
        "ctypes.PyDLL(None).sleep(3600)"  # holds the interpreter's lock
    )
    program = f"from accelc.workers.worker import Worker; Worker().call(exec, {stuck!r})"
    with subprocess.Popen([sys.executable, "-c", program]) as caller:
        wait_until((tmp_path / "ready").exists)
        family = [psutil.Process(int(pid)) for pid in (tmp_path / "ready").read_text().split()]
        caller.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, family)))


@posix
@pytest.mark.parametrize(("stop", "error"), [("SIGKILL", WorkerDiedError), ("SIGSTOP", DeadlineError)])
def test_a_request_larger_than_the_pipe_does_not_wait_for_a_worker_that_cannot_read_it(stop, error):
    with Worker() as worker:
        os.kill(worker.call(os.getpid), getattr(signal, stop))
        worker.timeout = 1 if error is DeadlineError else 3600
        with pytest.raises(error):
            worker.call(len, bytes(8 << 20))


def test_what_a_vendor_s_python_is_asked_to_run_needs_only_numpy():
    sent = "workers.runner", "measure.kernels", "measure.peak", "precision.accuracy", "targets.vendor_builds"
    absent = "filelock", "onnx", "onnx_ir", "platformdirs", "psutil", "rich"
    with Worker(Interpreter("other", (sys.executable,))) as worker:
        worker.call(exec, f"import sys; sys.modules.update(dict.fromkeys({absent}))")
        for module in sent:
            assert worker.call(eval, f"__import__('accelc.{module}').__name__") == "accelc"
