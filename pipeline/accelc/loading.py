"""`accelc.load`: the runtime's loader, with vendor environments to fall back on."""

import os
from dataclasses import dataclass
from pathlib import Path

from accelc.files import files_in
from accelc.runtime import loading
from accelc.runtime.devices import Device
from accelc.runtime.loading import Host, ThisProcess
from accelc.runtime.manifest import Manifest
from accelc.runtime.runner import Plan
from accelc.runtime.session import Session
from accelc.workers.environments import interpreters_for
from accelc.workers.interpreter import Interpreter
from accelc.workers.runner import RemoteRunner, find_devices


def load(path: str | os.PathLike[str], target: str | None = None, precision: str | None = None) -> Session:
    """Loads an artifact. No framework is imported.

    The model runs in this process if its engine is installed here, and otherwise in an environment that
    `accelc setup` made. On a device, driver or engine other than the one it was tuned on, it runs with default
    settings, is checked on the artifact's samples, and warns with an `AccelcWarning`.

    Args:
        path: A folder that `accelc.compile` made. It holds native code: load only what you trust.
        target: Exactly this target, such as "cpu" or "dml:1". By default the best that works here, with a warning
            if a better one does not.
        precision: Exactly this precision, such as "fp32".

    Raises:
        AccelcError: The artifact is damaged, has no such variant, or cannot run here.
    """
    index = None
    if target is not None:
        from accelc.targets.registry import parse_target

        found, index = parse_target(target)
        target = found.name
    return loading.load(path, target, precision and precision.lower(), device_index=index, hosts=_hosts)


@dataclass(frozen=True)
class WorkerHost:
    interpreter: Interpreter

    def devices(self, engine: str, provider: str) -> list[Device]:
        return find_devices(engine, provider, self.interpreter)

    def open(self, folder: Path, manifest: Manifest, plan: Plan) -> RemoteRunner:
        return RemoteRunner(plan, files_in(folder, manifest, plan.needs), self.interpreter)


def _hosts(target: str, provider: str) -> list[Host]:
    return [ThisProcess(), *map(WorkerHost, interpreters_for(target, provider))]
