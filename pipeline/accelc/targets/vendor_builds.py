"""Which builds of ONNX Runtime and PyTorch a target needs on this machine, and who publishes them."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from accelc.runtime.devices import package_version
from accelc.runtime.errors import AccelcError, InputError, UnavailableError
from accelc.runtime.launchers.cuda import cuda_version
from accelc.workers.worker import Worker

BUILDS = {
    "dml": ("onnxruntime-directml", "onnxruntime-windowsml"),
    "rocm": ("onnxruntime-rocm", "onnxruntime-migraphx"),
    "cuda": ("onnxruntime-gpu",),
}
"""The targets that need an environment, and the builds of ONNX Runtime that serve each."""
TORCH_ENVIRONMENTS = ("torch-rocm", "torch-directml")
"""Vendors' builds of PyTorch, to compare with. Each is set up like a target whose one provider is `torch`."""

_THIRD_PARTY = "a third party (github.com/Looong01/onnxruntime-rocm-build), although its metadata names Microsoft"


@dataclass(frozen=True)
class VendorBuild:
    """The makings of one environment."""

    provider: str
    requirement: str
    publisher: str
    is_official: bool = True
    index: str | None = None
    """Where the wheel itself comes from, if not pip's own index. What it depends on comes from pip's."""
    companions: tuple[str, ...] = ()
    is_whole_index: bool = False
    """Whether `index` holds all that is needed, and must give the companions too."""


def wheels_for(target_name: str, index: str | None = None, tensorrt: bool = False) -> list[VendorBuild]:
    if tensorrt and target_name != "cuda":
        raise InputError("--tensorrt is only for the cuda target.")
    if target_name in TORCH_ENVIRONMENTS:
        return [_torch_wheel(target_name, index)]
    if target_name == "rocm":
        return _rocm_wheels(index)
    return [_dml_wheel(index) if target_name == "dml" else _cuda_wheel(index, tensorrt)]


def rocm_version() -> tuple[int, int] | None:
    path = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), ".info", "version")
    found = re.match(r"(\d+)\.(\d+)", path.read_text(errors="replace")) if path.is_file() else None
    return (int(found[1]), int(found[2])) if found else None


def amd_index_hint() -> str:
    version = rocm_version()
    if version and version > (7, 14):
        return "To take AMD's own wheels, give the index that ROCm's manual names: accelc setup rocm --index URL"
    release = ".".join(map(str, version or (7, 0)))
    index = f"https://repo.radeon.com/rocm/manylinux/rocm-rel-{release}/"
    return f"To take AMD's own wheels, run: accelc setup rocm --index {index}"


def _dml_wheel(index: str | None) -> VendorBuild:
    if platform.system() != "Windows":
        raise UnavailableError(
            "DirectML needs Windows.",
            "From WSL, install onnxruntime-directml in a Windows Python, and run: accelc setup dml --python PATH",
        )
    package = "onnxruntime-windowsml" if platform.machine().lower() == "arm64" else "onnxruntime-directml"
    return VendorBuild("dml", f"{package}>=1.24", "Microsoft", index=index)


def _rocm_wheels(index: str | None) -> list[VendorBuild]:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UnavailableError("ONNX Runtime has ROCm builds only for Linux on x86-64.", "Use dml or webgpu instead.")
    version = rocm_version() or (7, 0)
    if index is None:
        if version[0] != 7:
            raise UnavailableError(
                f"pip's own index has no build for ROCm {version[0]}.{version[1]}.", amd_index_hint()
            )
        return [
            VendorBuild("rocm", "onnxruntime-rocm>=1.22,<1.23", _THIRD_PARTY, is_official=False),
            VendorBuild("migraphx", "onnxruntime-migraphx>=1.23", _THIRD_PARTY, is_official=False),
        ]
    if version > (7, 14):
        return [
            VendorBuild("migraphx", "onnxruntime-ep-migraphx", index, index=index, companions=("onnxruntime==1.29.*",))
        ]
    names = ["rocm"] * (version <= (7, 0)) + ["migraphx"] * (version >= (7, 0))
    return [VendorBuild(name, f"onnxruntime-{name}", index, index=index) for name in names]


def _torch_wheel(name: str, index: str | None) -> VendorBuild:
    if name == "torch-directml":
        if sys.version_info >= (3, 13):
            raise UnavailableError("torch-directml needs Python 3.12 or older.", "Install it there, and give --python.")
        return VendorBuild("torch", "torch-directml>=0.2.5.dev0", "Microsoft", index=index)
    if index is None and (version := rocm_version()):
        index = "https://download.pytorch.org/whl/rocm{}.{}".format(*version)
    if index is None:
        raise UnavailableError("No ROCm was found in /opt/rocm or ROCM_PATH.", "Install it, or give --index.")
    return VendorBuild("torch", "torch", index, index=index, companions=("torchvision",), is_whole_index=True)


def _cuda_wheel(index: str | None, tensorrt: bool) -> VendorBuild:
    if sys.platform == "darwin":
        raise UnavailableError("There is no CUDA for macOS.", "Use --target webgpu instead.")
    try:
        with Worker(timeout=60) as worker:
            major = min(13, worker.call(cuda_version)[0])
    except AccelcError:  # no driver yet, and a new one will run the newest
        major = 13
    if major < 12:
        raise UnavailableError(f"NVIDIA's driver here runs only CUDA {major}, and 12 is needed.", "Update the driver.")
    releases = ">=1.27" if major == 13 else ">=1.24,<1.27"
    companions = (f"tensorrt-cu{major}>=10,<11",) if tensorrt else ()
    return VendorBuild(
        "cuda", f"onnxruntime-gpu[cuda,cudnn]{releases}", "Microsoft", index=index, companions=companions
    )


def torch_build(name: str) -> dict[str, str]:
    """Runs in a Python that is to be used for a vendor's build of PyTorch, and says whether it has one."""
    versions = {"torch": package_version("torch")}
    if name == "torch-directml":
        return versions | {name: package_version(name)}
    import torch

    if not torch.version.hip:
        raise UnavailableError(f"Its torch {versions['torch']} is not built for ROCm.")
    return versions
