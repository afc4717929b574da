"""The templates under Oclgrind, which reports data races and any access out of bounds.

All dialects share the templates, so what holds for OpenCL C holds for the others.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpu.small_graphs import SMALL_GRAPHS
from target_options import missing

OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
PROGRAM = """
import sys
from pathlib import Path
from accelc.engines.tvm.gpu.code import Code
from gpu.small_graphs import SMALL_GRAPHS
from workshops import GpuWorkshop

fault, *names = sys.argv[1:]
if fault == "no barriers":
    Code.barrier = lambda self: None
for name in names:
    workshop = GpuWorkshop(Path(), provider="opencl")
    assert "Oclgrind" in workshop.device.name
    print(name, file=sys.stderr, flush=True)
    SMALL_GRAPHS[name].check(workshop)
"""


def under_oclgrind(*arguments):
    if not OCLGRIND.exists():
        missing("Oclgrind is not installed.")
    Path("vendors").mkdir()
    Path("vendors/oclgrind.icd").write_text(f"{OCLGRIND}\n")
    checks = {f"OCLGRIND_{name}": "1" for name in ("DATA_RACES", "UNIFORM_WRITES", "CHECK_API")}
    paths = {"OCL_ICD_VENDORS": str(Path("vendors").absolute()), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.run(command, env=os.environ | checks | paths, capture_output=True, text=True, timeout=600)


def test_no_template_has_a_race_or_leaves_its_memory():
    done = under_oclgrind("no fault", *SMALL_GRAPHS)
    assert (done.returncode, done.stderr.splitlines()[:80]) == (0, list(SMALL_GRAPHS))


@pytest.mark.parametrize("name", ["two buffers", "softmax"])
def test_a_missing_barrier_would_be_noticed(name):
    assert "data race at local memory" in under_oclgrind("no barriers", name).stderr
