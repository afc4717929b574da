"""What gets installed, by pip and by the bootstrap script. Nothing here uses the network."""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import hatchling
import pytest
from packaging import markers
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from accelc.support import packages
from toolkit import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
LISTS = SETTINGS["tool"]["hatch"]["metadata"]["hooks"]["custom"]
EXTRAS = SETTINGS["project"]["optional-dependencies"]
ASK = "from hatchling.build import prepare_metadata_for_build_wheel as prepare; import sys; prepare(sys.argv[1])"


def test_constraints_hold_only_versions_and_cover_every_dependency():
    pins = [*map(Requirement, (ROOT / "constraints.txt").read_text().splitlines())]
    pinned = {pin.name: only.version for pin in pins for (only,) in [pin.specifier] if only.operator == "=="}
    assert len(pinned) == len(pins)
    for requirement in (Requirement(text) for texts in (LISTS | EXTRAS).values() for text in texts):
        if requirement.name != "accelc":
            assert pinned[canonicalize_name(requirement.name)] in requirement.specifier


def describe(site, name, version, *lines):
    """An installed package, as far as its records go."""
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(
        "\n".join(["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines])
    )
    if name.startswith("onnxruntime"):
        module = "onnxruntime_ep_webgpu" if "-ep-" in name else "onnxruntime"
        (site / module).mkdir(exist_ok=True)
        (site / module / "__init__.py").touch()
        (folder / "RECORD").write_text(f"{module}/__init__.py,,\n")


@pytest.fixture
def dependencies_beside(tmp_path):
    """Asks the build backend as pip does: in the destination's Python, with the backend on PYTHONPATH."""

    def ask(installed, installer="pip", **variables):
        venv.create("destination", symlinks=os.name != "nt")
        for pin in installed.split():
            describe(next(Path("destination").rglob("site-packages")), *pin.split("=="))
        for records in Path("destination").rglob("*.dist-info"):
            (records / "INSTALLER").write_text(f"{installer}\n")
        python = next(tmp_path.glob("destination/*/python.exe" if os.name == "nt" else "destination/bin/python"))
        environment = os.environ | {"PYTHONPATH": str(Path(hatchling.__file__).parents[1]), "ACCELC_LIGHT": ""}
        done = subprocess.run(
            [python, "-c", ASK, tmp_path], cwd=ROOT, env=environment | variables, capture_output=True, text=True
        )
        if done.returncode:
            return done.stderr
        lines = next(tmp_path.glob("accelc-*/METADATA")).read_text(encoding="utf-8").splitlines()
        texts = [line.partition(" ")[2] for line in lines if line.startswith("Requires-Dist:") and "extra" not in line]
        return {item.name: item.specifier for item in map(Requirement, texts)}

    return ask


@pytest.mark.parametrize(
    ("installed", "left_out"),
    [
        ("", ""),
        ("onnxruntime==1.20.0 onnxruntime-ep-webgpu==0.4.0 torch==2.4.1", ""),
        ("onnxruntime-directml==1.24.4 numpy==2.2.1", "onnxruntime"),
        ("torch==2.9.1+rocm6.4 torchvision==0.24.1+rocm6.4 onnxruntime-rocm==1.22.2", "onnxruntime"),
        ("torch==2.9.1+rocm6.4", "timm torchvision"),
    ],
)
def test_pip_is_not_asked_for_what_would_break_a_vendors_build(dependencies_beside, installed, left_out):
    everything = {Requirement(text).name for texts in LISTS.values() for text in texts}
    assert everything - dependencies_beside(installed).keys() == {*left_out.split()}


def test_condas_pytorch_gets_no_torchvision_from_pypi(dependencies_beside):
    assert dependencies_beside("torch==2.9.1", installer="conda").keys() & {"torch", "torchvision"} == {"torch"}


def test_torchvision_is_the_one_for_the_pytorch_that_is_there(dependencies_beside):
    assert [*dependencies_beside("torch==2.9.1")["torchvision"].filter(["0.24.0", "0.24.1", "0.29.1"])] == ["0.24.1"]


@pytest.mark.parametrize(
    ("installed", "reason"),
    [
        ("torch==2.6.0+rocm6.2", "would replace 2.6.0+rocm6.2"),
        ("torch==2.4.1 torch-directml==0.2.5", "would replace 2.4.1"),
        ("onnxruntime-rocm==1.21.0 numpy==1.26.4", "could break this environment's onnxruntime-rocm"),
    ],
)
def test_a_vendors_build_that_cannot_be_kept_stops_the_installation(dependencies_beside, installed, reason):
    assert reason in dependencies_beside(installed)


def test_a_light_installation_has_the_engines_and_no_pytorch(dependencies_beside):
    names = dependencies_beside("", ACCELC_LIGHT="1").keys()
    assert names & {"apache-tvm", "onnxruntime", "timm", "torch", "torchvision"} == {"apache-tvm", "onnxruntime"}


@pytest.mark.parametrize(
    ("system", "machine", "python", "left_out"),
    [
        ("linux", "x86_64", "3.11", []),
        ("linux", "aarch64", "3.14", ["tensorflow"]),
        ("darwin", "arm64", "3.13", []),
        ("win32", "ARM64", "3.12", ["tvm", "openvino", "torch", "tensorflow"]),
    ],
)
def test_what_a_marker_left_out_is_known_to_have_no_wheel(monkeypatch, tmp_path, system, machine, python, left_out):
    texts = [*LISTS["light"], *LISTS["full"]]
    texts += [f"{text.replace('; ', '; (')}) and extra == 'tensorflow'" for text in EXTRAS["tensorflow"] if ";" in text]
    describe(tmp_path / "site", "accelc", "1", *(f"Requires-Dist: {text}" for text in texts))
    monkeypatch.syspath_prepend(tmp_path / "site")
    there = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    evaluate = markers.Marker.evaluate
    monkeypatch.setattr(markers.Marker, "evaluate", lambda marker, extra: evaluate(marker, there | extra))
    modules = ("tvm", "openvino", "onnxruntime", "torch", "tensorflow", "distributed")
    assert [module for module in modules if "no wheel" in packages.how_to_get(module)] == left_out


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose project has no dependencies, and a build backend of its own."""
    folder = tmp_path / "a checkout é"
    folder.mkdir()
    shutil.copy(ROOT / "bootstrap.py", folder)
    shutil.copy(Path(__file__).with_name("empty_backend.py"), folder)
    (folder / "constraints.txt").touch()
    (folder / "hatch_build.py").touch()
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "empty_backend"\nbackend-path = ["."]\n'
    )
    return folder


@pytest.fixture
def script(checkout):
    """The globals of that checkout's bootstrap.py."""
    return runpy.run_path(checkout / "bootstrap.py")["main"].__globals__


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


@pytest.mark.parametrize(
    ("stamp", "light", "added", "command", "parts"),
    [
        (None, False, "", "accelc compile resnet", "torch"),
        (None, False, "", "accelc compile hf:org/name", "torch transformers"),
        (None, False, "", "accelc bench Net.KERAS --fleet host:1", "torch tensorflow fleet"),
        (None, False, "", "pytest", "torch dev"),
        (None, False, "", "", "torch dev"),
        (None, True, "", "", ""),
        (None, True, "", "accelc tune artifacts/keras-mlp", ""),
        ("hash\n", False, "", "accelc run artifacts/distilbert", ""),
        ("hash\n", False, "torch", "", "torch"),
        ("hash\ntensorflow torch", False, "", "accelc doctor", "torch tensorflow"),
        ("the first release's hash", False, "", "accelc compile resnet", "torch dev"),
    ],
)
def test_bootstrap_installs_what_a_command_needs_and_keeps_what_is_there(script, stamp, light, added, command, parts):
    if stamp:
        script["VENV"].mkdir()
        script["STAMP"].write_text(stamp)
    options = argparse.Namespace(light=light, parts=added.split(), command=command.split())
    assert script["wanted_parts"](options, script["read_stamp"]()[1]) == {*parts.split()}


def test_bootstrap_refuses_the_pythons_that_pip_would_before_it_makes_anything(script, monkeypatch):
    oldest, newest = script["OLDEST_PYTHON"][1], script["NEWEST_PYTHON"][1]
    assert SETTINGS["project"]["requires-python"] == f">=3.{oldest},<3.{newest + 1}"
    for minor in (oldest - 1, newest + 1):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "version_info", (3, minor, 0))
            with pytest.raises(SystemExit, match=f"needs Python 3.{oldest} to 3.{newest}"):
                script["install"]({"torch"})
    assert not script["VENV"].exists()


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, PyPI's build is the one for the CPU.")
def test_bootstrap_takes_the_cpu_build_if_its_index_answers_and_goes_on_if_not(script, checkout, monkeypatch, capfd):
    index = checkout.parent / "index"
    (checkout / "constraints.txt").write_text("torch==1.0\ntorchvision==1.0\n")
    monkeypatch.delenv("ACCELC_TORCH_INDEX", raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "")
    with serving(index) as script["CPU_INDEX"]:
        script["install"]({"torch"})
        assert "PyPI's build will be taken instead" in capfd.readouterr().err
        assert script["lacks_pinned_torch"]()
        for name in ("torch", "torchvision"):
            (index / name).mkdir(parents=True)
            with zipfile.ZipFile(index / name / f"{name}-1.0+cpu-py3-none-any.whl", "w") as wheel:
                records = f"{name}-1.0+cpu.dist-info"
                wheel.writestr(f"{records}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0+cpu\n")
                wheel.writestr(f"{records}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
                wheel.writestr(f"{records}/RECORD", "")
        script["install_torch"]()
    assert "will be taken instead" not in capfd.readouterr().err
    assert not script["lacks_pinned_torch"]()
    script["install_torch"]()  # the server has gone
    assert "cannot be reached" in capfd.readouterr().err


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
