import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import accelc
from accelc.cli import app
from shipped_models import images, save_convolutions, save_text


@pytest.fixture
def invoke():
    return lambda *arguments: CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="session")
def _compiled_for_two(_compiled_dense, tmp_path_factory):
    folder = shutil.copytree(_compiled_dense, tmp_path_factory.mktemp("two") / "artifact")
    with pytest.warns(accelc.AccelcWarning, match="prepared"):
        accelc.tune(folder, target="dml", budget=0, logs=folder.parent / "logs")
    return folder


@pytest.fixture
def two_targets(_compiled_for_two, tmp_path):
    """The dense artifact, tuned for `cpu` and prepared for `dml`."""
    return shutil.copytree(_compiled_for_two, tmp_path / "two")


@pytest.fixture
def bare_python(tmp_path):
    """Makes an environment that has only the named packages, linked from this one, and optionally a wheel."""

    def make(*packages, wheel=None):
        folder = tmp_path / "bare"
        venv.create(folder, symlinks=sys.platform != "win32")
        paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
        for package in map(metadata.distribution, packages):
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                Path(paths["purelib"], top).symlink_to(package.locate_file(top))
        python = Path(paths["scripts"], "python")
        if wheel:
            install = ["install", "--quiet", "--no-deps", "--no-index", "--no-compile", "--target", paths["purelib"]]
            subprocess.run([sys.executable, "-m", "pip", *install, wheel], check=True)
        return python

    return make


@dataclass
class Compiled:
    model: Path
    artifact: Path


@pytest.fixture(scope="session")
def convolutions(tmp_path_factory, _own_home):
    """accelc's own kernels in fp32 and int8, for three kinds of processor. Tests only read it."""
    folder = tmp_path_factory.mktemp("convolutions")
    np.savez(data := folder / "data.npz", x=images(100))
    model = save_convolutions(folder / "net.onnx")
    options = {"precision": "int8", "calibration": data, "inputs": data, "logs": folder / "logs", "budget": 0}
    accelc.compile(model, target="cpu", engine="tvm", arch=["avx2", "neon"], out=folder / "artifact", **options)
    return Compiled(model, folder / "artifact")


@pytest.fixture(scope="session")
def text_model(tmp_path_factory, _own_home):
    folder = tmp_path_factory.mktemp("text")
    model, options = save_text(folder / "net.onnx"), {"out": folder / "artifact", "logs": folder / "logs", "budget": 0}
    accelc.compile(model, target="cpu", engine="tvm", arch="neon", dynamic="input_ids:1=1..40", **options)
    return Compiled(model, folder / "artifact")
