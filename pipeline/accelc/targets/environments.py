"""The Pythons that hold vendors' builds of ONNX Runtime, which cannot share an environment with any other build.

Each provider has a small record that names its interpreter. `accelc setup` writes them.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from accelc.runtime.devices import Device
from accelc.runtime.errors import InputError
from accelc.runtime.files import atomic_write
from accelc.runtime.functions import Stateful
from accelc.runtime.loading import Host
from accelc.runtime.manifest import Manifest
from accelc.runtime.records import from_json, to_json
from accelc.runtime.runner import Plan
from accelc.support.cache import data_folder
from accelc.support.files import files_in
from accelc.targets.vendor_builds import rocm_folder
from accelc.workers.interpreter import Interpreter
from accelc.workers.runner import RemoteRunner, find_devices

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Record:
    python: str
    """Absolute for an adopted Python. Relative for one that accelc made, so that its data folder can be renamed."""
    format_version: int = _FORMAT_VERSION


def environments_folder() -> Path:
    return data_folder() / "environments"


def interpreters_for(target_name: str, provider: str) -> list[Interpreter]:
    """Where, besides this Python, the provider has been set up."""
    python = python_for(target_name, provider)
    return [interpreter_at(python)] if python else []


def interpreter_at(python: Path) -> Interpreter:
    # Without these two, this Python's own packages could take the place of the vendor's.
    apart = {"PYTHONPATH": "", "PYTHONHOME": ""}
    return Interpreter(str(python), (str(python),), apart | _library_path(python))


def _library_path(python: Path) -> dict[str, str]:
    """MIGraphX's wheels find neither their own libraries nor ROCm's, and nor does the compiler that they start."""
    if (migraphx := next(python.parent.parent.glob("lib/python*/site-packages/migraphx_libs"), None)) is None:
        return {}
    from_pip = [migraphx.with_name(name) for name in ("_rocm_sdk_core", "_rocm_sdk_libraries")]
    homes = from_pip if from_pip[0].is_dir() else [rocm_folder()]
    folders = [migraphx, *(home / folder for home in homes for folder in ("lib", "lib/rocm_sysdeps/lib"))]
    paths = [*(str(folder) for folder in folders if folder.is_dir()), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}


def python_for(target_name: str, provider: str) -> Path | None:
    path = _record_path(target_name, provider)
    if not path.is_file():
        return None
    try:
        record = from_json(_Record, json.loads(path.read_bytes()))
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.", f"Run: accelc setup {target_name}") from error
    if record.format_version > _FORMAT_VERSION:
        raise InputError(f"{path} comes from a newer accelc.", f"Upgrade accelc, or run: accelc setup {target_name}")
    return environments_folder() / record.python


def register(target_name: str, provider: str, python: Path) -> None:
    if python.is_relative_to(environments_folder()):
        python = python.relative_to(environments_folder())
    with atomic_write(_record_path(target_name, provider)) as partial:
        partial.write_text(json.dumps(to_json(_Record(python.as_posix()))), encoding="utf-8")


def _record_path(target_name: str, provider: str) -> Path:
    return environments_folder() / f"{target_name}-{provider}.json"


@dataclass(frozen=True)
class WorkerHost(Host):
    """Lets the runtime load an artifact in a worker."""

    interpreter: Interpreter

    def may_run(self, plan: Plan) -> bool:
        """Another Python may be another system's, as Windows' is under WSL."""
        return bool(self.interpreter.command) or super().may_run(plan)

    def devices(self, engine: str, provider: str) -> list[Device]:
        return find_devices(engine, provider, self.interpreter)

    def open(self, folder: Path, manifest: Manifest, plan: Plan) -> Stateful:
        return RemoteRunner(plan, files_in(folder, manifest, plan.needs), self.interpreter)
