"""Makes vendor environments, or adopts Pythons that exist. Either is recorded only once it has answered."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from accelc.runtime.errors import AccelcError, InputError, UnavailableError
from accelc.runtime.runners.ort_builds import installed_builds, offered_providers
from accelc.support import progress
from accelc.targets.environments import environments_folder, interpreter_at, python_for, register
from accelc.targets.vendor_builds import TORCH_ENVIRONMENTS, VendorBuild, torch_build
from accelc.workers.worker import Worker


@dataclass(frozen=True)
class Environment:
    python: Path
    providers: list[str]
    builds: dict[str, str]


def adopt(target_name: str, providers: Sequence[str], python: str) -> Environment:
    """Has workers use `python` for those of the target's `providers` that it holds. Nothing is installed in it."""
    found = shutil.which(Path(python).expanduser())
    if found is None:
        raise InputError(f"{python} is not a program.", "Give the path of a python or python.exe.")
    # Links are not followed, since a virtual environment is known by the path of its link.
    environment = _examine(target_name, providers, Path(found).absolute())
    _record(target_name, providers, environment)
    return environment


def create(target_name: str, providers: Sequence[str], wheel: VendorBuild) -> Environment:
    """An earlier environment stays in use until the new one is whole."""
    environments_folder().mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{wheel.provider}-", dir=environments_folder()))
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    install = [str(python), "-m", "pip", "install", "--disable-pip-version-check", "--no-input"]
    try:
        _run(f"Making an environment for {wheel.provider}", [sys.executable, "-m", "venv", str(folder)])
        if wheel.index and wheel.is_whole_index:
            install += ["--index-url", wheel.index]
        elif wheel.index:  # alone, or pip would take a newer wheel of the same name from its own index
            # Variables, since they replace the further sources in pip's settings, where options would add to them.
            only_there = dict.fromkeys(("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"), _as_url(wheel.index))
            _run(f"Fetching {wheel.requirement}", [*install, "--no-deps", wheel.requirement], **only_there)
        _run(f"Installing {wheel.requirement}", [*install, wheel.requirement, "numpy>=2", *wheel.companions])
        environment = _examine(target_name, providers, python)
        _record(target_name, providers, environment)
    except BaseException:
        if all(_recorded_python(target_name, provider) != python for provider in providers):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    return environment


def _examine(target_name: str, providers: Sequence[str], python: Path) -> Environment:
    needs = "It needs Python 3.11 or later, NumPy 2 and the vendor's build."
    try:
        with Worker(interpreter_at(python), timeout=120) as worker:
            if target_name in TORCH_ENVIRONMENTS:
                return Environment(python, list(providers), worker.call(torch_build, target_name))
            builds, offered = worker.call(installed_builds), worker.call(offered_providers)
    except AccelcError as error:
        raise UnavailableError(f"{python} cannot be used. {error.message}", needs) from error
    if not (held := [provider for provider in providers if provider in offered]):
        has = ", ".join(f"{name} {version}" for name, version in builds.items()) or "its ONNX Runtime"
        raise UnavailableError(f"{python} cannot be used: {has} has no {' or '.join(providers)} provider.", needs)
    return Environment(python, held, builds)


def _record(target_name: str, providers: Sequence[str], environment: Environment) -> None:
    """Also removes the environments that accelc made earlier, and that nothing uses from now on."""
    earlier = {_recorded_python(target_name, provider) for provider in providers}
    for provider in environment.providers:
        register(target_name, provider, environment.python)
    for python in earlier - {_recorded_python(target_name, provider) for provider in providers}:
        if python is not None and python.parent.parent.parent == environments_folder():
            shutil.rmtree(python.parent.parent, ignore_errors=True)


def _recorded_python(target_name: str, provider: str) -> Path | None:
    try:
        return python_for(target_name, provider)
    except InputError:  # a damaged record, which setting up again is meant to mend
        return None


def _as_url(index: str) -> str:
    return index if "://" in index else Path(index).expanduser().absolute().as_uri()


def _run(doing: str, command: list[str], **variables: str) -> None:
    progress.step(doing)
    environment = os.environ | {"PYTHONPATH": "", "PIP_USER": "0"} | variables
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        lines = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace").splitlines()
        raise UnavailableError("\n".join([f"{doing} failed:", *(f"  {line}" for line in lines[-6:])]))
