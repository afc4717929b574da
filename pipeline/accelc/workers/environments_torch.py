"""Runs in a Python that is to be used for a vendor's build of PyTorch, and says whether it has one."""

from accelc.runtime.devices import package_version
from accelc.runtime.errors import UnavailableError


def torch_build(name: str) -> dict[str, str]:
    versions = {"torch": package_version("torch")}
    if name == "torch-directml":
        return versions | {name: package_version(name)}
    import torch

    if not torch.version.hip:
        raise UnavailableError(f"Its torch {versions['torch']} is not built for ROCm.")
    return versions
