"""Has Windows download the GPU makers' providers in Windows ML's catalogue, for an environment of the dml target."""

from dataclasses import replace
from pathlib import Path

from accelc.support import progress
from accelc.targets.environments import interpreter_at
from accelc.targets.vendor_builds import VendorBuild
from accelc.workers.worker import Worker

LICENCES = "https://learn.microsoft.com/windows/ai/new-windows-ml/supported-execution-providers"
_REQUIREMENT = "windowsml[with-ort]"
"""With the build of ONNX Runtime that matches its providers, which has DirectML too."""
_DOWNLOAD_SECONDS = 3600


def with_windows_ml(build: VendorBuild) -> VendorBuild:
    return replace(build, requirement=_REQUIREMENT)


def catalogue_in(python: Path) -> dict[str, bool]:
    """By title, the providers that Windows offers for this machine's GPUs, and whether each has been downloaded."""
    from accelc.runtime.runners.providers.windows_ml import on_offer

    with Worker(interpreter_at(python), timeout=120) as worker:
        return worker.call(on_offer)


def download(python: Path, title: str) -> None:
    from accelc.runtime.runners.providers.windows_ml import fetch

    with progress.waiting(f"Downloading {title}"), Worker(interpreter_at(python), _DOWNLOAD_SECONDS) as worker:
        worker.call(fetch, title)
