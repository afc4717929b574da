"""Thin layers over GPU drivers, which run accelc's own kernels. None needs more than NumPy and its driver."""

from importlib import import_module
from typing import cast

from ..errors import UnavailableError, did_you_mean
from .base import Launcher

LAUNCHERS = {
    **dict.fromkeys(("d3d12", "metal", "vulkan"), ".webgpu:WgpuLauncher"),
    "cuda": ".cuda:CudaLauncher",
    "hip": ".hip:HipLauncher",
    "opencl": ".opencl:OpenClLauncher",
}
"""By provider."""


def launcher_class(provider: str) -> type[Launcher]:
    if provider not in LAUNCHERS:
        raise UnavailableError(
            f"The tvm engine has no provider {provider!r}.", did_you_mean(provider, ["llvm", *LAUNCHERS])
        )
    module, _, name = LAUNCHERS[provider].partition(":")
    return cast(type[Launcher], getattr(import_module(module, __package__), name))
