import compileall
import gc
import os
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import accelc
import fork_server
from accelc.support import timing
from accelc.targets import survey
from toolkit import save_dense

pytest_plugins = ["target_options", "stub_drivers"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory, request):
    """Keeps tests away from the user's caches and environments, unless the user's hardware is what is tested."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--target", None):
            patch.setenv("ACCELC_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _short_rounds():
    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in fork_server.SHORT_ROUNDS:
            patch.setattr(module, name, value)
        yield


@pytest.fixture(scope="session", autouse=True)
def _forked_processes(request):
    """A user's own hardware is tested in the processes that accelc itself would start."""
    with nullcontext() if request.config.getoption("--target", None) else fork_server.serving():
        yield


@pytest.fixture
def fresh_processes():
    """Workers and commands are new processes, and not forks of one that has imported what they need."""
    with fork_server.paused():
        yield


@pytest.fixture(scope="session", autouse=True)
def _devices_found_once():
    """Each compile would start a worker for every route, to hear the same again. Stubs differ by their variables."""
    find, found = survey.find_devices, {}

    def find_once(engine, provider, interpreter):
        if interpreter.command or engine not in ("ort", "openvino", "tinygrad", "tvm"):
            return find(engine, provider, interpreter)
        variables = {item for item in os.environ.items() if item[0] not in ("ACCELC_HOME", "PYTEST_CURRENT_TEST")}
        if (key := (engine, provider, frozenset(variables))) not in found:
            found[key] = find(engine, provider, interpreter)
        return [*found[key]]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(survey, "find_devices", find_once)
        yield


@pytest.fixture
def neighbour(monkeypatch):
    """Stands in for other programs. It takes a function that says how many processors they are using."""

    def start(processors):
        used, last = 0.0, time.monotonic()

        def seconds_of_others():
            nonlocal used, last
            now = time.monotonic()
            used, last = used + processors() * (now - last), now
            return used

        monkeypatch.setattr(timing, "_seconds_of_others", seconds_of_others)

    return start


@pytest.fixture
def pick(workshop, seed):
    """Seeds a test's workshop, and chooses among options with it."""
    workshop.random = np.random.default_rng(seed)
    return lambda *options: options[workshop.random.integers(len(options))]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _compiled_dense(tmp_path_factory, _own_home):
    folder = tmp_path_factory.mktemp("dense")
    model = save_dense(folder / "dense.onnx")
    accelc.compile(model, target="cpu", engine="ort", budget=0, out=folder / "artifact", logs=folder / "logs")
    return folder / "artifact"


@pytest.fixture
def dense_artifact(_compiled_dense, tmp_path):
    """A copy, for the test to do with as it likes, of an artifact of `toolkit.save_dense`."""
    return shutil.copytree(_compiled_dense, tmp_path / "artifact")


@pytest.fixture(scope="session")
def llama():
    from generative_models import decoder  # slow to import

    return decoder()


@pytest.fixture(scope="session")
def llama_artifact(llama, tmp_path_factory, _own_home):
    """With accelc's own kernels, and a context of 200 tokens."""
    from generative_models import compiled

    return compiled(llama, tmp_path_factory.mktemp("llama"), engine="tvm", context=200)


@pytest.fixture
def generator(llama_artifact):
    with accelc.load_generator(llama_artifact) as loaded:
        yield loaded


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return
    if sys.dont_write_bytecode:  # each of the suite's thousands of workers would compile accelc anew
        compileall.compile_dir(Path(accelc.__file__).parent, quiet=1)
    if config.getoption("numprocesses"):  # a thread that spins takes its core from the test beside it
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' modules make millions of lasting objects, which each search for garbage would go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """So do the modules that a test is the first to import."""
    modules = len(sys.modules)
    try:
        return (yield)
    finally:
        if len(sys.modules) > modules + 100:
            gc.collect()
            gc.freeze()


def pytest_xdist_auto_num_workers(config):
    """A user's own device is tested by one process at a time. Otherwise one more works while another waits."""
    return 0 if config.getoption("--target", None) else min(4, (os.cpu_count() or 1) + 1)
