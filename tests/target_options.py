"""`pytest --target T` runs the conformance suite on this machine's own T. Other runs use the software devices."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import pytest

from accelc.runtime.errors import AccelcError
from accelc.targets.environments import register
from accelc.targets.registry import parse_target

DEVICES = "ACCELC_TEST_DEVICES"
"""Where `.ci/devices` has put them. While it is set, a missing one fails instead of skipping."""

_CONFORMANCE = Path(__file__).parent / "conformance"


def pytest_addoption(parser):
    parser.addoption("--target", action="append", help="run only the conformance suite, on this target, such as dml:1")


def pytest_configure(config):
    try:
        for name in config.getoption("--target") or ():
            parse_target(name)
    except AccelcError as error:
        raise pytest.UsageError(str(error)) from error


def pytest_ignore_collect(collection_path, config):
    is_needed = collection_path.is_relative_to(_CONFORMANCE) or _CONFORMANCE.is_relative_to(collection_path)
    return True if config.getoption("--target") and not is_needed else None


def missing(reason):
    if DEVICES in os.environ:
        pytest.fail(f"{reason} ({DEVICES} is set, so it is required)", pytrace=False)
    pytest.skip(f'{reason} To get it, run: eval "$(.ci/devices)"')


def installed(name):
    """A file or folder that `.ci/devices` makes."""
    if DEVICES not in os.environ or not (path := Path(os.environ[DEVICES], name)).exists():
        missing(f"There is no {name}.")
    return path


def program(name):
    """One that `.ci/devices` installs."""
    return shutil.which(name) or missing(f"There is no {name}.")


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    """A data folder without environments, which the test may fill."""
    monkeypatch.setenv("ACCELC_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def windows_python(tmp_path_factory):
    """One that stays idle keeps Wine running, which would otherwise boot anew for every worker."""
    python = installed("windows/python")
    command = [python, "-S", "-c", "import sys; print(flush=True); sys.stdin.read()"]
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, cwd=tmp_path_factory.getbasetemp()) as idle:
        idle.stdout.readline()
        yield python


@pytest.fixture
def directml(own_home, windows_python):
    """The real DirectML provider, in a Windows Python under Wine."""
    register("dml", "dml", windows_python)


@pytest.fixture(scope="session")
def on_windows(tmp_path_factory, windows_python):
    """Runs the Windows Python with accelc and its lighter dependencies, and with neither PyTorch nor TVM."""
    site = tmp_path_factory.mktemp("windows site é")
    shutil.copytree(Path(__file__).parents[1] / "pipeline/accelc", site / "accelc")

    def run(*arguments):
        paths = ";".join(f"Z:{path}" for path in (site, installed("windows-packages")))
        environment = os.environ | {"PYTHONPATH": paths, "ACCELC_HOME": f"Z:{site}/home"}
        command = [windows_python, *arguments]
        done = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=600)
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return json.loads(done.stdout)

    return run
