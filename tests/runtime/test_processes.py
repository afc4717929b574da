"""Loading in a server that forks, and in a container. `conformance/test_alike.py` holds each engine to this."""

import os
import shutil
import subprocess
import sys

import pytest

from accelc.runtime import devices

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="This needs fork and control groups.")
SERVER = """
import os, sys, numpy as np
{imports}
def serve(session):
    print(session.run({{"x": np.ones((2, 64), np.float32)}})["z"].sum(), flush=True)
serve(session := load(sys.argv[1]))
for _ in range(2):
    if os.fork() == 0:
        serve(session)
        serve(load(sys.argv[1]))
        sys.exit()
    assert os.wait()[1] == 0
serve(load(sys.argv[1]))
"""


@pytest.mark.parametrize("is_zip", [True, False], ids=["accelc, from a zip", "the artifact's own runtime"])
def test_children_that_end_leave_a_preloaded_model_to_the_others(dense_artifact, tmp_path, is_zip):
    path = shutil.make_archive(tmp_path / "model", "zip", dense_artifact) if is_zip else dense_artifact
    own = "sys.path.insert(0, sys.argv[1]); from accelc_runtime.loading import load"
    command = [sys.executable, "-B", "-c", SERVER.format(imports="from accelc import load" if is_zip else own), path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    first, *others = done.stdout.split()
    assert others == [first] * 5


@pytest.mark.parametrize(
    ("own", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 0),
    ],
)
def test_a_quota_limits_the_threads(tmp_path, monkeypatch, own, files, threads):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(devices, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_GROUPS", tmp_path)
    monkeypatch.setattr(devices, "_core_of", str)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(os, "sysconf", lambda _: 8)
    assert (devices.allowed_threads(0), devices.allowed_threads(8)) == (threads, threads or 8)
