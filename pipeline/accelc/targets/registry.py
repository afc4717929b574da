"""Every target, and the names that users give them. Packages add more under the entry point `accelc.targets`."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from accelc.engines.base import Candidate, Route
from accelc.engines.registry import engines
from accelc.runtime.errors import InputError, did_you_mean
from accelc.targets import hardware


@dataclass(frozen=True)
class Target:
    """A kind of device, as users name it. Engines say which targets they reach."""

    name: str
    aliases: tuple[str, ...] = ()
    absence: Callable[[], str | None] = lambda: None
    """Why this machine cannot have a real device of the kind, judged at once and without running any driver."""
    advice: Callable[[], str | None] = lambda: None
    """What is known to help with this machine's device, should a route fail."""

    @property
    def routes(self) -> list[Route]:
        """The first that works here is the default, which every other must beat.

        The very first is what is prepared for an absent device, and run on an unknown one.
        """
        return [route for engine in engines().values() for route in engine.routes if route.target == self.name]

    @property
    def fallbacks(self) -> list[Candidate]:
        """For an unknown machine: the first route's default, and those of its engine's other builds for any maker."""
        first, *others = self.routes
        alike = (route for route in others if route.engine == first.engine and not route.maker)
        return [first.default, *(route.default for route in alike if route.packages != first.packages)]


# Cards for which ROCm's libraries often hold no kernels, and the close relative whose kernels they can run.
_RELATIVES = {
    "gfx1031": ("Radeon RX 6700", "10.3.0"),
    "gfx1032": ("Radeon RX 6600", "10.3.0"),
    "gfx1034": ("Radeon RX 6500", "10.3.0"),
    "gfx1101": ("Radeon RX 7700 or 7800", "11.0.0"),
    "gfx1102": ("Radeon RX 7600", "11.0.0"),
}


def _no_rocm() -> str | None:
    return hardware.no_gpu(hardware.AMD) if sys.platform == "linux" else "ONNX Runtime has ROCm builds only for Linux."


def _rocm_advice() -> str | None:
    # Only suggested: the override is unofficial, and applies to every GPU in the process.
    for architecture in hardware.radeon_architectures():
        if architecture in _RELATIVES and "HSA_OVERRIDE_GFX_VERSION" not in os.environ:
            card, version = _RELATIVES[architecture]
            return (
                f"ROCm may hold no kernels for a {card} ({architecture}). "
                f"To have it use a close relative's, run: export HSA_OVERRIDE_GFX_VERSION={version}"
            )
    return None


def _no_directml() -> str | None:
    return hardware.no_gpu() if sys.platform == "win32" or hardware.is_wsl() else "DirectML needs Windows."


CPU = Target("cpu")
DML = Target("dml", ("directml",), _no_directml)
ROCM = Target("rocm", ("hip",), _no_rocm, _rocm_advice)
CUDA = Target("cuda", (), lambda: hardware.no_gpu(hardware.NVIDIA))
WEBGPU = Target("webgpu", (), hardware.no_gpu)
OPENCL = Target("opencl", ("cl",), hardware.no_gpu)

TARGETS = (CPU, DML, ROCM, CUDA, WEBGPU, OPENCL)

# Makers and interfaces that are not targets, and the targets that reach them, the likeliest to be fast first.
_REACHED_BY = {
    word: targets
    for words, targets in {
        "amd radeon amdgpu": (ROCM, DML, WEBGPU),
        "migraphx": (ROCM,),
        "nvidia geforce": (CUDA, DML, WEBGPU),
        "tensorrt trt": (CUDA,),
        "intel arc xpu": (DML, WEBGPU, OPENCL),
        "vulkan metal mps apple": (WEBGPU,),
        "directx dx12 d3d12 winml": (DML,),
        "openvino llvm x86": (CPU,),
        "gpu": (CUDA, ROCM, DML, WEBGPU),
    }.items()
    for word in words.split()
}

_MAKERS = {
    **dict.fromkeys(("amd", "radeon", "amdgpu"), hardware.AMD),
    **dict.fromkeys(("nvidia", "geforce"), hardware.NVIDIA),
    **dict.fromkeys(("intel", "arc", "xpu"), hardware.INTEL),
}


@cache
def all_targets() -> tuple[Target, ...]:
    return (*TARGETS, *(plugin.load() for plugin in metadata.entry_points(group="accelc.targets")))


def parse_target(text: str) -> tuple[Target, int | None]:
    """The target that `text` names, and the device's index if it gives one, as in `dml:1`."""
    name, colon, index = text.strip().lower().partition(":")
    # Loading an artifact comes this way, and should not wait for the search through all installed packages.
    if (target := _by_name(TARGETS).get(name) or _by_name(all_targets()).get(name)) is None:
        raise InputError(f"There is no target {name!r}.", _suggestion(name))
    if colon and not (index.isascii() and index.isdigit()):
        raise InputError(f"The device index in {text!r} is not a whole number.", f"Write {name}, or {name}:0.")
    return target, int(index) if colon else None


def _by_name(targets: tuple[Target, ...]) -> dict[str, Target]:
    return {name: target for target in targets for name in (target.name, *target.aliases)}


def _suggestion(name: str) -> str:
    if name not in _REACHED_BY:
        return did_you_mean(name, _by_name(all_targets()))
    targets = _REACHED_BY[name]
    is_made_here = name not in _MAKERS or hardware.no_gpu(_MAKERS[name]) is None
    if fitting := [target for target in targets if is_made_here and target.absence() is None]:
        return f"On this machine, use {_options(fitting)}."
    return f"This machine has no such device. To prepare a model for one that has, use {_options(list(targets))}."


def _options(targets: list[Target]) -> str:
    return " or ".join(f"--target {target.name}" for target in targets)
