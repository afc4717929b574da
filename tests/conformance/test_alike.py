"""Which engine won must not change what an application sees. Every route is held to this, on one graph."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from accelc.conformance import checks
from accelc.conformance.cases import INDEXED, on_cpu
from accelc.support.files import copy_files

ORDINARY = INDEXED.feeds()


@pytest.fixture(scope="module")
def built(any_rig):
    return any_rig.build(INDEXED)


def test_stray_indices_large_integers_and_nan_have_one_outcome(any_rig, built, monkeypatch):
    monkeypatch.setattr(type(any_rig), "build", lambda *_: built)
    checks.unusual_inputs(any_rig)


@pytest.fixture
def scenario(any_rig, built, tmp_path):
    if sys.platform != "linux" or any_rig.route.interpreter.command:
        pytest.skip("This is for an engine in this Python, on Linux.")
    copy_files(built[1], tmp_path)
    (tmp_path / "call.pickle").write_bytes(pickle.dumps((built[0], ORDINARY, on_cpu(INDEXED.proto, ORDINARY))))

    def run(name, *launcher):
        command = [*launcher, sys.executable, Path(__file__).with_name("in_process.py"), name, tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=40, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


def test_the_child_of_a_fork_runs_loads_closes_and_ends_and_its_parent_goes_on(any_rig, scenario):
    in_child = "right" if any_rig.route.target == "cpu" else "refused"
    assert scenario("fork") == ["right", in_child, in_child, "0", in_child, "0", in_child, "0", "right"]


def test_openvinos_threads_have_ended_by_the_time_of_a_fork(any_rig, scenario):
    if any_rig.route.provider == "openvino":
        assert scenario("threads_at_forks", "env", "OPENBLAS_NUM_THREADS=1") == [
            "right",
            "2",
        ]  # this one, and the caller's
    else:
        pytest.skip("Other engines make their threads anew in the child.")


def test_no_thread_leaves_the_processors_that_it_is_allowed(any_rig, scenario):
    if any_rig.route.target != "cpu":
        pytest.skip("A GPU's driver places its own threads.")
    first = str(min(os.sched_getaffinity(0)))
    assert scenario("affinity", "taskset", "-c", first) == ["right", first]
