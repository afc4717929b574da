"""The packages that an installation may lack: why each is missing, and how to get it."""

import sys
from importlib import metadata
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from accelc.runtime.errors import UnavailableError

_MODULES_OF_PARTS = {
    "torch": ("torch",),
    "transformers": ("torch", "transformers"),
    "diffusers": ("torch", "diffusers", "transformers"),
    "tensorflow": ("tensorflow", "keras", "tf2onnx"),
    "fleet": ("distributed", "cryptography"),
}
_PACKAGES = {"tvm": "apache-tvm"}


def require_extra(extra: str | None, purpose: str) -> None:
    require(purpose, *_MODULES_OF_PARTS.get(extra or "", ()))


def require(purpose: str, *modules: str) -> None:
    if missing := next((module for module in modules if not is_installed(module)), None):
        raise UnavailableError(f"{purpose} needs {missing}, which is not installed.", how_to_get(missing))


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def how_to_get(module: str) -> str:
    if has_no_wheel(module):
        return "It was left out, since PyPI has no wheel of it for this system and Python."
    if module in ("timm", "torchvision") and is_installed("torch"):
        return "Install torchvision from where your PyTorch came from, then run: pip install timm"
    if module == "matplotlib":
        return "Run: pip install matplotlib"
    part = next((part for part, modules in _MODULES_OF_PARTS.items() if module in modules), None)
    if part is None:
        return "Install it where accelc is installed."
    if Path(sys.prefix, "installed-from.txt").exists():
        return f"In accelc's checkout, run: python{'3' * (sys.platform != 'win32')} bootstrap.py --with {part}"
    return "In accelc's checkout, run: pip install " + ("." if part == "torch" else f'".[{part}]"')


def has_no_wheel(module: str) -> bool:
    """Whether accelc depends on it elsewhere, and a marker leaves it out here."""
    from packaging.requirements import Requirement

    package = _PACKAGES.get(module, module.replace("_", "-"))
    texts = [text for accelc in islice(metadata.distributions(name="accelc"), 1) for text in accelc.requires or ()]
    markers = [item.marker for item in map(Requirement, texts) if item.name in (package, f"{package}-cpu")]
    extras = [{"extra": part} for part in _MODULES_OF_PARTS]
    return bool(markers) and not any(marker is None or any(map(marker.evaluate, extras)) for marker in markers)
