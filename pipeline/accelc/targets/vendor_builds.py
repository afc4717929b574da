"""Which builds of ONNX Runtime, PyTorch and TensorFlow a target needs on this machine, and who publishes them."""

import os
import platform
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from accelc.runtime.devices import architecture
from accelc.runtime.errors import AccelcError, InputError, UnavailableError
from accelc.runtime.launchers.cuda import CudaDriver
from accelc.workers.worker import Worker

BUILDS = {
    "dml": ("onnxruntime-directml", "onnxruntime-windowsml"),
    "rocm": ("onnxruntime-rocm", "onnxruntime-migraphx"),
    "cuda": ("onnxruntime-gpu",),
}
"""The targets that need an environment, and the builds of ONNX Runtime that serve each."""
FRAMEWORK_BUILDS = {
    "torch-rocm": "torch",
    "torch-directml": "torch",
    "tensorflow-rocm": "tensorflow",
    "tensorflow-directml": "tensorflow",
}
"""Vendors' builds of frameworks, to compare with. Each is set up like a target whose one provider is the framework."""

Release = tuple[int, int, int]

_TENSORFLOW_ON_PYPI = {(5, 5): "2.11.1.550", (5, 6): "2.12.0.560", (5, 7): "2.13.0.570", (6, 0): "2.14.0.600"}
"""By release of ROCm. Those for later ones are on AMD's own index."""
_MIGRAPHX = {(10, 0): "2.17.0", (10, 1): "2.18.0", (10, 2): "2.19.0"}
"""By release of ROCm."""
_AMD_PRODUCTS = "https://stable.repo.amd.com/rocm"
"""From ROCm 10 on, each product has an index under it, which holds the wheels of all releases."""
_TURING = 75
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
    pythons: tuple[str, ...] = ()
    """Those that it has wheels for and that a worker can use, where that is not all of accelc's own."""
    numpy: str = "numpy>=2"
    elsewhere: tuple[tuple[str, str], ...] = ()
    """More of the vendor's wheels that it needs, each with the only index that it may come from."""


def wheels_for(target_name: str, index: str | None = None, tensorrt: bool = False) -> list[VendorBuild]:
    if tensorrt and target_name != "cuda":
        raise InputError("--tensorrt is only for the cuda target.")
    if package := FRAMEWORK_BUILDS.get(target_name):
        return [(_torch_wheel if package == "torch" else _tensorflow_wheel)(target_name, index)]
    if target_name == "rocm":
        return _rocm_wheels(index)
    return [_dml_wheel(index) if target_name == "dml" else _cuda_wheel(index, tensorrt)]


def rocm_version() -> Release | None:
    return _release_in(rocm_folder())


def rocm_folder() -> Path:
    """From 7.13 on, each release has a folder of its own, and `core` is a link to the one in use."""
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    newest_first = sorted(root.glob("core-*"), key=lambda folder: _release_in(folder) or (), reverse=True)
    return next(filter(_release_in, (root / "core", root, *newest_first)), root)


def _release_in(folder: Path) -> Release | None:
    path = folder / ".info" / "version"
    found = re.match(r"(\d+)\.(\d+)\.?(\d*)", path.read_text(errors="replace")) if path.is_file() else None
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None


def amd_index_hint() -> str:
    version = rocm_version() or (7, 0, 0)
    if version < (6, 3):
        return "AMD's own wheels for it are too old for accelc. Use --engine tvm, or install ROCm 6.3 or later."
    index = f"{_AMD_PRODUCTS}/onnxruntime/whl-next/" if version >= (7, 15) else _amd_index(version)
    if index is None:
        return "To take AMD's own wheels, give the index that ROCm's manual names: accelc setup rocm --index URL"
    return f"To take AMD's own wheels, run: accelc setup rocm --index {index}"


def _amd_index(version: Release) -> str | None:
    """The previews from 7.9 to 7.13 are in neither place."""
    if version >= (7, 14):
        return "https://rocm.frameworks.amd.com/whl-multi-arch/"
    return "https://repo.radeon.com/rocm/manylinux/rocm-rel-{}.{}/".format(*version) if version < (7, 9) else None


def _dml_wheel(index: str | None) -> VendorBuild:
    if platform.system() != "Windows":
        raise UnavailableError(
            "DirectML needs Windows.",
            "From WSL, install onnxruntime-directml in a Windows Python, and run: accelc setup dml --python PATH",
        )
    package = "onnxruntime-windowsml" if architecture() == "arm64" else "onnxruntime-directml"
    return VendorBuild("dml", f"{package}>=1.24", "Microsoft", index=index)


def _rocm_wheels(index: str | None) -> list[VendorBuild]:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UnavailableError("ONNX Runtime has ROCm builds only for Linux on x86-64.", "Use dml or webgpu instead.")
    version = rocm_version() or (7, 0, 0)
    if index is None:
        if version[0] != 7:
            raise UnavailableError(
                f"pip's own index has no build for ROCm {version[0]}.{version[1]}.", amd_index_hint()
            )
        return [
            VendorBuild("rocm", "onnxruntime-rocm>=1.22,<1.23", _THIRD_PARTY, is_official=False),
            VendorBuild("migraphx", "onnxruntime-migraphx>=1.23", _THIRD_PARTY, is_official=False),
        ]
    amds = VendorBuild("migraphx", "onnxruntime-migraphx", index, index=index, pythons=("3.12",))
    if version >= (7, 15):
        return [_as_plugin(amds, index, version)]
    if version >= (7, 1):
        return [amds]
    both = replace(amds, provider="rocm", requirement="onnxruntime-rocm")  # it holds MIGraphX's provider too
    return [both if version >= (7, 0) else replace(both, numpy="numpy>=1.26,<2")]


def _as_plugin(build: VendorBuild, index: str, version: Release) -> VendorBuild:
    """ROCm no longer holds MIGraphX. Each index has the wheels of all releases, so the pins name this one."""
    if (migraphx := _MIGRAPHX.get(version[:2])) is None:
        hint = "Install its plugin as ROCm's manual says, and run: accelc setup rocm --python PATH"
        raise UnavailableError(f"accelc knows of no MIGraphX for ROCm {version[0]}.{version[1]}.", hint)
    release, beside = "+rocm{}.{}.{}".format(*version), index.replace("/rocm/onnxruntime/", "/rocm/migraphx/")
    return replace(
        build,
        requirement=f"onnxruntime-ep-migraphx==1.0.0{release}",
        companions=("onnxruntime==1.29.*",),
        elsewhere=((f"migraphx-libs=={migraphx}{release}", beside),),
    )


def _torch_wheel(name: str, index: str | None) -> VendorBuild:
    if name == "torch-directml":
        return VendorBuild("torch", "torch-directml>=0.2.5.dev0", "Microsoft", index=index, pythons=("3.12", "3.11"))
    if index is None:  # from ROCm 10 on, PyTorch's own index skips releases
        major, minor, _ = _installed_rocm()
        index = f"{_AMD_PRODUCTS}/whl-next/" if major >= 10 else f"https://download.pytorch.org/whl/rocm{major}.{minor}"
    kernels = "[device-all]" * ("repo.amd.com/" in index)  # AMD's wheels hold none themselves
    companions = (f"torchvision{kernels}",)
    return VendorBuild("torch", f"torch{kernels}", index, index=index, companions=companions, is_whole_index=True)


def _tensorflow_wheel(name: str, index: str | None) -> VendorBuild:
    """Up to 2.15, TensorFlow does not say that it cannot be imported beside NumPy 2."""
    systems = ("Linux",) if name == "tensorflow-rocm" else ("Windows", "Linux")
    if platform.system() not in systems or architecture() not in ("x86_64", "amd64"):
        raise UnavailableError(f"{name} is built only for {' and '.join(systems)} on x86-64.")
    old = VendorBuild("tensorflow", name, index or "AMD", index=index, pythons=("3.10",), numpy="numpy<2")
    if name == "tensorflow-directml":  # the package of that very name is TensorFlow 1.15
        return replace(old, requirement="tensorflow-directml-plugin==0.4.0.dev230202", publisher=index or "Microsoft")
    version = (rocm_version() or (7, 0, 0)) if index else _installed_rocm()
    if release := _TENSORFLOW_ON_PYPI.get(version[:2]):
        return replace(old, requirement=f"{name}=={release}")
    if not (index := index or (_amd_index(version) if version >= (6, 1) else None)):
        hint = "Give the --index that ROCm's manual names, or install it yourself and give --python."
        raise UnavailableError(f"accelc knows of no {name} for ROCm {version[0]}.{version[1]}.", hint)
    amds = replace(old, publisher=index, index=index)
    if version >= (7, 14):  # one index holds the wheels of all releases
        requirement = "tensorflow-rocm==2.21.0+rocm{}.{}.{}".format(*version)
        return replace(amds, requirement=requirement, pythons=("3.12",), numpy="numpy")
    return replace(amds, pythons=("3.12", "3.10"), numpy="numpy") if version >= (6, 3) else amds


def _installed_rocm() -> Release:
    if (version := rocm_version()) is None:
        raise UnavailableError("No ROCm was found in /opt/rocm or ROCM_PATH.", "Install it, or give --index.")
    return version


def _cuda_wheel(index: str | None, tensorrt: bool) -> VendorBuild:
    if sys.platform == "darwin":
        raise UnavailableError("There is no CUDA for macOS.", "Use --target webgpu instead.")
    try:
        with Worker(timeout=60) as worker:
            major, cards = worker.call(_nvidia_driver)
    except AccelcError:  # no driver yet, and a new one will run the newest
        major, cards = 13, []
    if major < 12:
        raise UnavailableError(f"NVIDIA's driver here runs only CUDA {major}, and 12 is needed.", "Update the driver.")
    companions = []
    if old := [card for card in cards if card < _TURING]:
        if tensorrt and old == cards:
            raise UnavailableError("TensorRT needs a Turing card or a later one.", "Leave out --tensorrt.")
        if any(map(_has_cuda_12_kernels, old)):  # their drivers say CUDA 13, though it and cuDNN 9.11 dropped them
            major, companions = 12, ["nvidia-cudnn-cu12<9.11"]
        elif old == cards:
            problem = f"ONNX Runtime's builds for {platform.system()} hold no kernels for sm_{max(old)}."
            raise UnavailableError(problem, "Use --engine tvm, or --target webgpu.")
    major = min(major, 13)
    companions += [f"tensorrt-cu{major}>=10,<11"] * tensorrt
    requirement = "onnxruntime-gpu[cuda,cudnn]" + (">=1.27" if major == 13 else ">=1.24,<1.27")
    return VendorBuild("cuda", requirement, "Microsoft", index=index, companions=tuple(companions))


def _nvidia_driver() -> tuple[int, list[int]]:
    """Runs in a worker. The newest CUDA that the driver runs, and each card's compute capability, as in 86."""
    driver = CudaDriver()
    if (major := driver.version()[0]) < 12:
        return major, []
    devices = driver.devices({})
    with driver.required():
        return major, [int(driver.properties(device.index).architecture.removeprefix("sm_")) for device in devices]


def _has_cuda_12_kernels(card: int) -> bool:
    """Code runs on the later cards of its own major version."""
    built = (52, 61) if platform.system() == "Windows" else (60, 70)
    return any(card >= each and card // 10 == each // 10 for each in built)
