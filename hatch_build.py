"""Chooses accelc's dependencies to suit the environment that pip is installing it into.

pip does not know that a vendor's build of ONNX Runtime shares its folder with the plain one, and it replaces a PyTorch
to get the newest torchvision. Where there is nothing to protect, as in `python -m build`, all of them are named.
"""

import json
import os
import subprocess
import sys
from importlib import metadata
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

Installed = dict[str, metadata.Distribution]

_OWN_ENVIRONMENT = "Nothing was changed. To give accelc its own environment, run: python3 bootstrap.py accelc doctor"
_TORCHVISION_IS_AHEAD_BY = 15  # 0.24.1 goes with PyTorch 2.9.1


class Dependencies(MetadataHookInterface):
    def update(self, project: dict[str, Any]) -> None:
        groups = ["light"] if os.environ.get("ACCELC_LIGHT") == "1" else ["light", "full"]
        requirements = [Requirement(text) for group in groups for text in self.config[group]]
        installed = _destination()
        project["dependencies"] = [*map(str, _keeping_torch(_keeping_ort(requirements, installed), installed))]


def _destination() -> Installed:
    """pip builds with the destination's own Python, and hides its packages through variables that -E ignores."""
    path = subprocess.check_output([sys.executable, "-E", "-P", "-c", "import json, sys; print(json.dumps(sys.path))"])
    found = [*metadata.distributions(path=json.loads(path.splitlines()[-1]))]
    return {canonicalize_name(name): package for package in reversed(found) if (name := package.name)}


def _keeping_ort(requirements: list[Requirement], installed: Installed) -> list[Requirement]:
    def is_vendors(name: str) -> bool:
        return name.startswith("onnxruntime-") and "onnxruntime/__init__.py" in map(str, installed[name].files or ())

    if (vendors := next(filter(is_vendors, installed), None)) is None:
        return requirements
    if "numpy" in installed and Version(installed["numpy"].version).major < 2:
        sys.exit(f"accelc needs NumPy 2, which could break this environment's {vendors}. {_OWN_ENVIRONMENT}")
    return [requirement for requirement in requirements if requirement.name != "onnxruntime"]


def _keeping_torch(requirements: list[Requirement], installed: Installed) -> list[Requirement]:
    wanted = {requirement.name: requirement for requirement in requirements}
    if "torch" not in installed or "torch" not in wanted:
        return requirements
    version = Version(installed["torch"].version)
    is_condas = (installed["torch"].read_text("INSTALLER") or "").strip() == "conda"
    is_pypis = not (version.local or version.is_prerelease or is_condas or "torch-directml" in installed)
    if not wanted["torch"].specifier.contains(version, prereleases=True):
        if is_pypis:
            return requirements
        sys.exit(f"accelc needs torch{wanted['torch'].specifier}, which would replace {version}. {_OWN_ENVIRONMENT}")
    if "torchvision" in installed:
        return requirements
    if not is_pypis:  # PyPI's torchvision cannot be imported beside it, and timm would bring that
        return [requirement for requirement in requirements if requirement.name not in ("timm", "torchvision")]
    wanted["torchvision"].specifier &= f"==0.{version.minor + _TORCHVISION_IS_AHEAD_BY}.{version.micro}"
    return requirements
