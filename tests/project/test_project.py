"""The project as a whole: its package and its bootstrap script."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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


def test_constraints_hold_only_versions_and_cover_every_dependency():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in lines)
    pinned = dict(line.split("==") for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if requirement.name != "accelc":
                assert pinned[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose project has no dependencies, and a build backend of its own, so that it needs no network."""
    folder = tmp_path / "a checkout é"
    folder.mkdir()
    shutil.copy(ROOT / "bootstrap.py", folder)
    shutil.copy(Path(__file__).with_name("empty_backend.py"), folder)
    (folder / "constraints.txt").write_text("")
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "empty_backend"\nbackend-path = ["."]\n'
    )
    return folder


def test_bootstrap_installs_once_refreshes_on_change_and_passes_the_command_through(checkout):
    def bootstrap(*command):
        return subprocess.run([sys.executable, checkout / "bootstrap.py", *command], capture_output=True, text=True)

    first = bootstrap("python", "-c", "import sys; print(sys.prefix); sys.exit(7)")
    assert (first.returncode, first.stdout.strip()) == (7, str(checkout / ".venv")), first.stderr
    again = bootstrap("no-such-command")
    assert (again.returncode, "Installing" in again.stderr) == (2, False)
    (checkout / "constraints.txt").write_text("not a requirement")
    for _ in range(2):
        assert "installation failed" in bootstrap("python", "-V").stderr
