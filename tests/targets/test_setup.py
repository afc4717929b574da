"""`accelc setup` with real `venv` and pip, on a folder of small wheels that hold the fakes."""

import io
import json
import platform
import sys
import zipfile
from pathlib import Path

import pytest

import fake_vendors
from accelc.cli.setup import offer_environments
from accelc.runtime.errors import InputError, UnavailableError
from accelc.targets import hardware, setup
from accelc.targets.environments import environments_folder, python_for, register
from accelc.targets.vendor_builds import wheels_for
from toolkit import cli

pytestmark = [
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="ROCm's wheels need it."),
    pytest.mark.usefixtures("own_home"),
]


def write_wheel(folder, package, version, files):
    files = files | fake_vendors.metadata_of(package, version)
    stem = f"{package.replace('-', '_')}-{version}"
    files[f"{stem}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{stem}.dist-info/RECORD"] = ""
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    """Says which release of ROCm is installed."""
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))

    def install(version):
        (tmp_path / ".info").mkdir(exist_ok=True)
        (tmp_path / ".info/version").write_text(f"{version}.1-42\n")

    return install


def test_the_vendors_index_beats_a_newer_wheel_elsewhere_and_a_failure_loses_nothing(tmp_path, own_home, rocm):
    rocm("7.2")
    write_wheel(tmp_path / "pip", "numpy", "2.99", {})
    write_wheel(tmp_path / "pip", "onnxruntime-migraphx", "9.0", {})
    write_wheel(tmp_path / "amd", "onnxruntime-migraphx", "1.27.1", fake_vendors.site_files("migraphx", tmp_path / "l"))
    # pip's own index is the first folder, and nothing else.
    offline = {"PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": (tmp_path / "pip").as_uri(), "PIP_EXTRA_INDEX_URL": ""}
    offline["PIP_FIND_LINKS"] = str(tmp_path / "pip")

    done = cli("setup", "rocm", "--index", tmp_path / "amd", "--json", env=offline)
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout)
    assert [made["builds"] for made in answer["environments"]] == [{"onnxruntime-migraphx": "1.27.1"}]
    assert answer["targets"][0]["device"] == "Fake Card"
    python, contents = python_for("rocm", "migraphx"), sorted(environments_folder().iterdir())
    assert own_home in python.parents

    failed = cli("setup", "rocm", "--index", tmp_path / "nowhere", env=offline)
    assert (failed.returncode, "No matching distribution" in failed.stderr) == (3, True), failed.stderr
    assert (python_for("rocm", "migraphx"), sorted(environments_folder().iterdir())) == (python, contents)


def test_a_third_partys_wheels_are_named_and_need_consent(rocm):
    rocm("7.0")
    done = cli("setup", "hip", input="y\n")  # not from a terminal
    assert done.returncode == 2
    for words in ("third party", "Looong01", "--index https://repo.radeon.com/", "rocm-rel-7.0", "--yes"):
        assert words in done.stderr
    assert not environments_folder().exists()


@pytest.mark.parametrize(
    ("version", "index", "packages"),
    [
        ("7.1", None, ["onnxruntime-rocm", "onnxruntime-migraphx"]),
        ("6.4", "amd", ["onnxruntime-rocm"]),
        ("7.0", "amd", ["onnxruntime-rocm", "onnxruntime-migraphx"]),
        ("7.14", "amd", ["onnxruntime-migraphx"]),
        ("10.0", "amd", ["onnxruntime-ep-migraphx"]),
    ],
)
def test_rocms_release_decides_the_wheels(rocm, version, index, packages):
    rocm(version)
    assert [wheel.requirement.partition(">")[0] for wheel in wheels_for("rocm", index)] == packages


def test_a_rocm_that_pips_index_has_no_build_for_is_sent_to_amds(rocm):
    rocm("6.2")
    with pytest.raises(UnavailableError, match=r"(?s)no build for ROCm 6\.2.*rocm-rel-6\.2"):
        wheels_for("rocm")


@pytest.mark.parametrize(
    ("machine", "package"), [("AMD64", "onnxruntime-directml"), ("ARM64", "onnxruntime-windowsml")]
)
def test_windows_gets_the_build_for_its_processor(monkeypatch, machine, package):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert wheels_for("dml")[0].requirement.startswith(package)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["dml"], 3, "--python"),
        (["webgpu"], 2, "needs no environment"),
        (["rocm", "--tensorrt"], 2, "only for the cuda target"),
        (["dml", "--python", "nowhere/python"], 2, "is not a program"),
        (["dml", "--python", "true"], 3, "cannot be used"),
        (["dml", "--python", sys.executable], 3, "has no dml provider"),
        (["torch-directml", "--python", sys.executable], 3, "torch-directml is not installed"),
    ],
)
def test_what_cannot_be_set_up_is_explained_and_not_recorded(arguments, status, words):
    done = cli("setup", *arguments)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    assert not environments_folder().exists()


@pytest.mark.parametrize(
    ("text", "words"), [("{", "damaged"), ('{"python": "x", "format_version": 2}', "newer accelc")]
)
def test_a_record_that_cannot_be_read_says_how_to_mend_it(text, words):
    register("dml", "dml", Path("/python"))
    (environments_folder() / "dml-dml.json").write_text(text)
    with pytest.raises(InputError, match=f"(?s){words}.*accelc setup dml"):
        python_for("dml", "dml")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("makers", "release", "names", "answer", "expected"),
    [
        ({hardware.AMD}, "7.0", ["rocm"], "--yes", ["rocm", "migraphx"]),
        ({hardware.AMD}, "7.0", None, "y\n", ["rocm", "migraphx"]),
        ({hardware.AMD}, "7.0", ["rocm"], "\n", []),
        ({hardware.AMD}, "7.0", ["rocm"], "a script", []),
        ({hardware.AMD}, "7.0", ["cpu"], "--yes", []),
        ({hardware.AMD}, None, None, "--yes", []),
        ({hardware.INTEL}, "7.0", ["rocm"], "--yes", []),
    ],
)
def test_compile_offers_the_set_up_where_the_hardware_is(monkeypatch, rocm, makers, release, names, answer, expected):
    made = []
    if release:
        rocm(release)

    def create(target, providers, wheel):
        made.append(wheel.provider)
        register(target, wheel.provider, Path("/python"))

    monkeypatch.setattr(hardware, "gpu_makers", lambda: makers)
    monkeypatch.setattr(setup, "create", create)
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n") if answer == "a script" else Terminal(answer))
    for _ in range(2):
        offer_environments(names, yes=answer == "--yes")
    assert made == expected
