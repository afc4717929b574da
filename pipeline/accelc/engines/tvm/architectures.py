"""The architectures that users name with `--arch`, and those that an absent device gets code for without it."""

import re
from collections.abc import Sequence

from accelc.runtime.errors import InputError
from accelc.runtime.kernels.format_1 import import_without_torch

from .cpu import NAMED
from .gpu import NVIDIA_NAMES, RADEON_NAMES

USUAL = {
    "dml": ("wgsl",),
    "rocm": ("gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1101", "gfx1201"),
    "cuda": ("sm_75", "sm_80", "sm_90", "sm_120"),  # that for sm_80 runs on sm_86 and sm_89 too
    "webgpu": ("wgsl",),
    "opencl": ("opencl",),
}
"""By target."""

_NAMES = {"cpu": "|".join(NAMED), "rocm": RADEON_NAMES, "cuda": NVIDIA_NAMES}


def target_of(architecture: str) -> str | None:
    return next((target for target, pattern in _NAMES.items() if re.fullmatch(pattern, architecture)), None)


def by_target(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """From an option that is repeated, or whose values are joined by commas."""
    found: dict[str, tuple[str, ...]] = {}
    for name in dict.fromkeys(name.strip().lower() for text in names for name in text.split(",")):
        if (target := target_of(name)) is None:
            hint = (
                f"Name {', '.join(NAMED)}, a Radeon's such as gfx1100, or NVIDIA's such as sm_89. WGSL needs no --arch."
            )
            raise InputError(f"There is no architecture {name!r}.", hint)
        found[target] = (*found.get(target, ()), name)
    return found


def require_compilers(target: str, architectures: Sequence[str]) -> None:
    """Loads the target's compiler, so it is for a worker."""
    compiler, known = ("NVRTC", _known_to_nvrtc()) if target == "cuda" else ("TVM's LLVM", _known_to_llvm())
    for name in architectures:
        if name not in known:
            raise InputError(f"{compiler} cannot compile accelc's kernels for {name}.", f"It knows {', '.join(known)}.")


def _known_to_nvrtc() -> list[str]:
    from .gpu.nvrtc import architectures

    return architectures()


def _known_to_llvm() -> list[str]:
    import_without_torch("tvm")
    from .gpu.dialects import radeon_architectures

    return radeon_architectures()
