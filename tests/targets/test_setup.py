"""`accelc setup` with real `venv` and pip, on a folder of small wheels that hold the fakes."""

import io
import json
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import fake_vendors
from accelc.cli.setup import offer_environments
from accelc.runtime.errors import InputError, UnavailableError
from accelc.targets import hardware, setup
from accelc.targets.environments import environments_folder, interpreter_at, python_for, register
from accelc.targets.vendor_builds import amd_index_hint, rocm_version, wheels_for
from toolkit import cli

pytestmark = [
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="ROCm's wheels need it."),
    pytest.mark.usefixtures("own_home"),
]


def write_wheel(folder, package, version, files, python="py3"):
    files = files | fake_vendors.metadata_of(package, version)
    stem = f"{package.replace('-', '_')}-{version}"
    files[f"{stem}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {python}-none-any\n"
    files[f"{stem}.dist-info/RECORD"] = ""
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-{python}-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


def only_from(folder):
    """pip's own index is this folder, and nothing else. No other Python is on the PATH."""
    pip = {"PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": folder.as_uri(), "PIP_EXTRA_INDEX_URL": ""}
    return pip | {"PIP_FIND_LINKS": str(folder), "PATH": str(folder)}


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    """Says which release of ROCm is installed."""
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))

    def install(version):
        is_apart = Version(version) >= Version("7.13")
        (folder := tmp_path / (f"core-{version}" * is_apart) / ".info").mkdir(parents=True, exist_ok=True)
        (folder / "version").write_text(f"{version}.1{'' if is_apart else '-42'}\n")

    return install


def test_the_vendors_index_beats_a_newer_wheel_elsewhere_and_a_failure_loses_nothing(tmp_path, own_home, rocm):
    rocm("7.2")
    write_wheel(tmp_path / "pip", "numpy", "2.99", {})
    write_wheel(tmp_path / "pip", "onnxruntime-migraphx", "9.0", {})
    write_wheel(tmp_path / "amd", "onnxruntime-migraphx", "1.27.1", fake_vendors.site_files("migraphx", tmp_path / "l"))
    offline = only_from(tmp_path / "pip")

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


def test_rocm_10_gets_migraphx_from_its_second_index_and_the_plugin_finds_every_library(tmp_path, rocm):
    """As with the real ones, MIGraphX's library needs one of ROCm's, and neither says where the other is."""
    rocm("10.1")
    (system := tmp_path / "core-10.1/lib").mkdir()
    link = ["gcc", "-shared", "-xc", "/dev/null", "-Wl,--no-as-needed", f"-L{system}", "-o"]
    subprocess.run([*link, system / "libhiprtc.so.7"], check=True)
    subprocess.run([*link, tmp_path / "built.so", "-l:libhiprtc.so.7"], check=True)
    (amd := tmp_path / "rocm/onnxruntime").mkdir(parents=True)
    plugin = fake_vendors.site_files("migraphx-plugin", tmp_path / "links")
    write_wheel(amd / "whl-next", "onnxruntime-ep-migraphx", "1.0.0+rocm10.1.1", plugin)
    library = {"migraphx_libs/libmigraphx_c.so.3": (tmp_path / "built.so").read_bytes()}
    (beside := tmp_path / "rocm/migraphx").mkdir()
    write_wheel(beside / "whl-next", "migraphx-libs", "2.18.0+rocm10.1.1", library)
    write_wheel(beside / "whl-next", "migraphx-libs", "2.19.0+rocm10.2.0", library)
    for package, version in (("numpy", "2.99"), ("onnxruntime", "1.29.0"), ("migraphx-libs", "9.0")):
        write_wheel(tmp_path / "pip", package, version, {})

    done = cli("setup", "rocm", "--index", amd / "whl-next", "--json", env=only_from(tmp_path / "pip"))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["targets"][0]["device"] == "Fake Card"
    installed = python_for("rocm", "migraphx").parents[1].glob("lib/*/*/migraphx*.dist-info")
    assert {path.stem for path in installed} == {"migraphx_libs-2.18.0+rocm10.1.1"}


def test_a_rocm_that_pip_installed_beside_migraphx_goes_before_the_systems(tmp_path, rocm, monkeypatch):
    rocm("10.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/mine")
    own = [tmp_path / "env/lib/python3.12/site-packages" / name for name in ("migraphx_libs", "_rocm_sdk_core/lib")]
    for folder in (*own, tmp_path / "core-10.1/lib"):
        folder.mkdir(parents=True)
    path = interpreter_at(tmp_path / "env/bin/python").environment["LD_LIBRARY_PATH"]
    assert path.split(":") == [*map(str, own), "/mine"]


def test_a_rocm_whose_migraphx_is_not_known_is_sent_to_the_manual(rocm):
    rocm("11.0")
    with pytest.raises(UnavailableError, match=r"(?s)no MIGraphX for ROCm 11\.0.*--python"):
        wheels_for("rocm", "anywhere")


@pytest.mark.parametrize(
    ("version", "index", "requirement"),
    [("7.2", "pytorch.org/whl/rocm7.2", "torch"), ("10.1", "amd.com/rocm/whl-next/", "torch[device-all]")],
)
def test_rocms_release_decides_pytorchs_build(rocm, version, index, requirement):
    rocm(version)
    (wheel,) = wheels_for("torch-rocm")
    assert (wheel.index[-len(index) :], wheel.requirement) == (index, requirement)


def test_a_third_partys_wheels_are_named_and_need_consent(rocm):
    rocm("7.0")
    done = cli("setup", "hip", input="y\n")  # not from a terminal
    assert done.returncode == 2
    for words in ("third party", "Looong01", "--index https://repo.radeon.com/", "rocm-rel-7.0", "--yes"):
        assert words in done.stderr
    assert not environments_folder().exists()


def test_a_build_gets_the_python_and_numpy_that_it_needs_and_is_told_of_a_missing_one(tmp_path):
    """A launcher of this Python passes for 3.10. The plugin's stand-in cannot be imported, which is no error."""
    wheels, plugin = tmp_path / "pip", ("tensorflow-directml-plugin", "0.4.0.dev230202")
    write_wheel(wheels, *plugin, {}, python="cp310")
    (launcher := wheels / "python3.10").write_text("#!/bin/sh\nexit 127\n")  # as a version manager leaves them
    launcher.chmod(0o755)
    failed = cli("setup", "tensorflow-directml", env=only_from(wheels))
    assert (failed.returncode, "are for Python 3.10, and none was found" in failed.stderr) == (3, True), failed.stderr

    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    write_wheel(wheels, "numpy", "1.26.4", {"real.pth": str(Path(np.__file__).parents[1])})
    write_wheel(wheels, "numpy", "2.99", {})
    write_wheel(wheels, *plugin, {"tensorflow.py": "raise ImportError('libd3d12.so is missing')"})
    done = cli("setup", "tensorflow-directml", "--json", env=only_from(wheels))
    assert json.loads(done.stdout)["environments"][0]["builds"] == {plugin[0]: plugin[1]}, done.stderr
    assert "cannot be timed yet. TensorFlow cannot start: libd3d12.so" in " ".join(done.stderr.split())
    assert list(python_for("tensorflow-directml", "tensorflow").parents[1].glob("lib/*/*/numpy-1.26.4.dist-info"))


RADEON, FRAMEWORKS = "https://repo.radeon.com/rocm/manylinux/rocm-rel-", "https://rocm.frameworks.amd.com/"


@pytest.mark.parametrize(
    ("version", "index", "requirement", "python", "numpy"),
    [
        ("6.4", f"{RADEON}6.4/", "onnxruntime-rocm", "3.12", "1.26.4"),
        ("7.0", f"{RADEON}7.0/", "onnxruntime-rocm", "3.12", "2.3"),
        ("7.2", f"{RADEON}7.2/", "onnxruntime-migraphx", "3.12", "2.3"),
        ("7.14", FRAMEWORKS, "onnxruntime-migraphx", "3.12", "2.3"),
        ("10.1", "https://stable.repo.amd.com/", "onnxruntime-ep-migraphx==1.0.0+rocm10.1.1", "3.12", "2.3"),
    ],
)
def test_rocms_release_decides_amds_wheel(rocm, version, index, requirement, python, numpy):
    rocm(version)
    assert f"--index {index}" in amd_index_hint()
    (wheel,) = wheels_for("rocm", index)
    assert (wheel.requirement, wheel.pythons[0]) == (requirement, python)
    assert list(Requirement(wheel.numpy).specifier.filter(["1.26.4", "2.3"])) == [numpy]


@pytest.mark.parametrize(
    ("version", "index", "requirement", "python", "numpy"),
    [
        ("6.0", None, "tensorflow-rocm==2.14.0.600", "3.10", "numpy<2"),
        ("6.1", f"{RADEON}6.1/", "tensorflow-rocm", "3.10", "numpy<2"),
        ("7.2", f"{RADEON}7.2/", "tensorflow-rocm", "3.12", "numpy"),
        ("10.1", f"{FRAMEWORKS}whl-multi-arch/", "tensorflow-rocm==2.21.0+rocm10.1.1", "3.12", "numpy"),
    ],
)
def test_rocms_release_decides_tensorflows_build(rocm, version, index, requirement, python, numpy):
    rocm(version)
    (wheel,) = wheels_for("tensorflow-rocm")
    assert (wheel.index, wheel.requirement, wheel.pythons[0], wheel.numpy) == (index, requirement, python, numpy)


def test_of_several_releases_the_linked_one_counts_and_else_the_newest(rocm, tmp_path):
    for version in ("7.14", "10.0"):
        rocm(version)
    assert rocm_version() == (10, 0, 1)
    (tmp_path / "core").symlink_to("core-7.14")
    assert rocm_version() == (7, 14, 1)


@pytest.mark.parametrize(("version", "words"), [("6.4", r"rocm-rel-6\.4"), ("6.2", "too old")])
def test_a_rocm_that_pips_index_has_no_build_for_is_told_of_amds(rocm, version, words):
    rocm(version)
    with pytest.raises(UnavailableError, match=f"(?s)no build for ROCm {version}.*{words}"):
        wheels_for("rocm")


@pytest.mark.parametrize(
    ("cards", "tensorrt", "expected"),
    [
        (["sm_89"], True, [">=1.27", "tensorrt-cu13>=10,<11"]),
        (["sm_61"], False, ["<1.27", "nvidia-cudnn-cu12<9.11"]),
        (["sm_89", "sm_70"], True, ["<1.27", "nvidia-cudnn-cu12<9.11", "tensorrt-cu12>=10,<11"]),
        (["sm_89", "sm_52"], False, [">=1.27"]),
        (["sm_61"], True, "TensorRT needs a Turing"),
        (["sm_52"], False, "no kernels for sm_52"),
    ],
)
def test_an_old_card_gets_cuda_12_although_its_driver_says_13(cuda_stub, cards, tensorrt, expected):
    cuda_stub.have(*(("Stub", card, 10, 4096) for card in cards))
    cuda_stub.be_version(13000)
    if isinstance(expected, str):
        with pytest.raises(UnavailableError, match=expected):
            wheels_for("cuda", tensorrt=tensorrt)
    else:
        (wheel,) = wheels_for("cuda", tensorrt=tensorrt)
        assert [wheel.requirement[-len(expected[0]) :], *wheel.companions] == expected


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
        (["tensorflow-rocm", "--python", sys.executable], 3, "tensorflow-rocm is not installed"),
        (["tensorflow-dml"], 2, "Did you mean 'tensorflow-directml'"),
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
