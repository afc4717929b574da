"""Fetches what the other machine may lack: the launchers' wheels, and the libraries through which Vulkan is reached."""

import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

_WHEELS = ("wgpu", "cffi", "pycparser", "rendercanvas", "apache-tvm-ffi", "apache-tvm-ffi-orcjit", "filelock")
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))
_DEBIAN = (
    *("libvulkan1", "libegl1", "libgl1", "libgles2", "libglvnd0", "libglx0", "libopengl0"),
    *("libx11-6", "libxext6", "libxcb1", "libxau6", "libxdmcp6", "libbsd0", "libmd0"),
)
"""NVIDIA's driver for Vulkan lives in its library for OpenGL, and so needs these even without a display."""


def add_wheels(folder, python):
    """In the versions that are installed here."""
    pins = [f"{name}=={metadata.version(name)}" for name in _WHEELS]
    wanted = [f"--python-version={python}", *(f"--platform={platform}_x86_64" for platform in _PLATFORMS)]
    with TemporaryDirectory() as scratch:
        _run(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *wanted, *pins, cwd=scratch)
        for path in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(folder)


def add_libraries(folder):
    """Under the names by which they are asked for. Needs Debian or one of its kin."""
    folder.mkdir()
    with TemporaryDirectory() as scratch:
        _run("apt-get", "download", *(f"{name}:amd64" for name in _DEBIAN), cwd=scratch)
        for package in Path(scratch).glob("*.deb"):
            _run("dpkg", "--extract", package, ".", cwd=scratch)
        for path in Path(scratch).rglob("lib*.so.?"):
            shutil.copyfile(path, folder / path.name)


def _run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
