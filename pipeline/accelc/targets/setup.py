"""Makes vendor environments, or adopts Pythons that exist. Either is recorded only once it has answered."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from pathlib import Path

from accelc.runtime.errors import AccelcError, InputError, UnavailableError
from accelc.runtime.runners.ort_builds import installed_builds, offered_providers
from accelc.support import progress
from accelc.targets.environments import environments_folder, interpreter_at, python_for, register
from accelc.targets.vendor_builds import FRAMEWORK_BUILDS, VendorBuild
from accelc.training.frameworks.traced import framework_build, open_device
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
        # Without one of them, this Python is tried, since the index may hold more than the vendor's did.
        base = next(_pythons(wheel.pythons), None)
        run = partial(_run, hint=None if base else _python_hint(target_name, wheel))
        _run(f"Making an environment for {wheel.provider}", [base or sys.executable, "-m", "venv", str(folder)])
        if wheel.index and wheel.is_whole_index:
            install += ["--index-url", wheel.index]
        elif wheel.index:  # alone, or pip would take a newer wheel of the same name from its own index
            for requirement, index in ((wheel.requirement, wheel.index), *wheel.elsewhere):
                # Variables, since they replace the further sources in pip's settings, where options would add to them.
                only_there = dict.fromkeys(("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"), _as_url(index))
                run(f"Fetching {requirement}", [*install, "--no-deps", requirement], only_there)
        wanted = [wheel.requirement, *dict(wheel.elsewhere), wheel.numpy, *wheel.companions]
        run(f"Installing {wheel.requirement}", [*install, *wanted])
        environment = _examine(target_name, providers, python)
        _record(target_name, providers, environment)
    except BaseException:
        if all(_recorded_python(target_name, provider) != python for provider in providers):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    return environment


def framework_device(name: str, python: Path) -> str:
    """The first device that a vendor's build of a framework finds. Raises an `AccelcError` if there is none."""
    package, _, provider = name.partition("-")
    with Worker(interpreter_at(python), timeout=120) as worker:
        return str(open_device(worker, package, provider).call(methodcaller("describe"))[0])


def _pythons(versions: Sequence[str]) -> Iterator[str]:
    """The paths of those that are installed. Each is run, since a version manager leaves programs that only fail."""
    if not versions or "{}.{}".format(*sys.version_info) in versions:
        yield sys.executable
    for version in versions:
        command = ["py", f"-{version}"] if sys.platform == "win32" else []
        for program, *options in filter(None, ([f"python{version}"], command)):
            if found := shutil.which(program):
                asking = [found, *options, "-I", "-X", "utf8", "-c", "import sys; print(sys.executable)"]
                done = subprocess.run(asking, stdin=subprocess.DEVNULL, capture_output=True, check=False)
                if done.returncode == 0:
                    yield done.stdout.decode().strip()


def _python_hint(target_name: str, wheel: VendorBuild) -> str:
    return (
        f"The vendor's wheels are for Python {' or '.join(wheel.pythons)}, and none was found. Install it, so that "
        f"python{wheel.pythons[0]} is on PATH. Or put the build in a Python yourself, and run: "
        f"accelc setup {target_name} --python PATH"
    )


def _examine(target_name: str, providers: Sequence[str], python: Path) -> Environment:
    oldest = "3.10" if FRAMEWORK_BUILDS.get(target_name) == "tensorflow" else "3.11"
    needs = f"It needs Python {oldest} or later, NumPy and the vendor's build."
    try:
        with Worker(interpreter_at(python), timeout=120) as worker:
            if target_name in FRAMEWORK_BUILDS:
                return Environment(python, list(providers), worker.call(framework_build, target_name))
            builds, offered = worker.call(installed_builds), worker.call(offered_providers)
    except AccelcError as error:
        raise UnavailableError(f"{python} cannot be used. {error.message}", needs) from error
    if not (held := [provider for provider in providers if provider in offered]):
        has = ", ".join(f"{name} {version}" for name, version in builds.items()) or "its ONNX Runtime"
        raise UnavailableError(f"{python} cannot be used: {has} has no {target_name} provider.", needs)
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


def _run(doing: str, command: list[str], variables: dict[str, str] | None = None, hint: str | None = None) -> None:
    progress.step(doing)
    environment = os.environ | {"PYTHONPATH": "", "PIP_USER": "0"} | (variables or {})
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        lines = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace").splitlines()
        raise UnavailableError("\n".join([f"{doing} failed:", *(f"  {line}" for line in lines[-6:])]), hint)
