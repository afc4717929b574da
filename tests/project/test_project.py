"""The project as a whole: its wheel, and the logs that ship in it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from accelc.engines.base import KernelRecord
from accelc.tuning.logs import SHIPPED, Result, read_records
from toolkit import ROOT


def test_the_wheel_runs_outside_the_checkout_with_its_models_and_logs(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", ROOT], check=True)
    shutil.unpack_archive(next(Path("dist").glob("*.whl")), "site", "zip")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    where = "import accelc_models, accelc.tuning.logs as logs; print(logs.SHIPPED, accelc_models.__file__, sep='\\n')"
    shipped, models = map(Path, python("-c", where).splitlines())
    assert tmp_path in shipped.parents
    assert tmp_path in models.parents
    assert {path.name for path in shipped.rglob("*.jsonl")} == {path.name for path in SHIPPED.rglob("*.jsonl")}
    manifest = json.loads(python("-m", "accelc", "compile", "mlp", "-t", "cpu", "--budget", "0", "--json"))
    assert manifest["variants"][0]["status"] == "tuned"


@pytest.mark.filterwarnings("error")
def test_the_shipped_logs_are_readable_and_cover_the_built_ins():
    trials = [record for path in SHIPPED.glob("cpu/*.jsonl") for record in read_records(path, Result)]
    tuned = {record.model for record in trials if record.status == "ok"}
    assert tuned >= {"resnet", "resnet18", "mobilenet", "distilbert", "mlp"}
    assert [record for path in SHIPPED.glob("kernels/*.jsonl") for record in read_records(path, KernelRecord)]
