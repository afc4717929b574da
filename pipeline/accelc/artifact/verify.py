"""Proves that an artifact is whole, and that its variants give the framework's results on this machine."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from accelc.artifact.archives import artifact_folder
from accelc.artifact.contents import checked_contents
from accelc.runtime.errors import AccelcError, EngineError, InputError, reason_of
from accelc.runtime.functions import Stateful
from accelc.runtime.loading import Host, Opener
from accelc.runtime.manifest import Manifest, Status, Variant, read_manifest, status_of
from accelc.runtime.runner import Plan
from accelc.support import progress
from accelc.targets.environments import WorkerHost, interpreters_for
from accelc.workers.interpreter import THIS_PYTHON


@dataclass(frozen=True)
class Replay:
    name: str
    target: str
    precision: str
    engine: str
    provider: str
    status: Status
    tolerance: float
    device: str | None = None
    error: float | None = None
    reason: str | None = None
    untuned_because: str | None = None
    """Why default settings ran in place of the tuned ones, as they would for `load`."""


@dataclass(frozen=True)
class Verification:
    files: int
    variants: list[Replay]


class _LoadingError(Exception):
    """No `AccelcError`, or the opener would go on to another way, as `load` does, and hide it."""


class _WatchedHost(WorkerHost):
    def open(self, folder: Path, manifest: Manifest, plan: Plan) -> Stateful:
        try:
            return super().open(folder, manifest, plan)
        except EngineError as error:
            raise _LoadingError from error


def verify(path: Path) -> Verification:
    """Raises `InputError`, and runs nothing, if a file is not as it was written."""
    with artifact_folder(path) as folder:
        manifest = read_manifest(folder)
        progress.step("Checking the files")
        checked_contents(folder, manifest)
        opener = Opener(folder.absolute(), manifest, _workers)
        return Verification(len(manifest.files), [_replay(opener, variant) for variant in manifest.variants])


def _workers(target: str, provider: str) -> list[Host]:
    """Never this process, so that a driver's crash costs one variant."""
    return [_WatchedHost(interpreter) for interpreter in (THIS_PYTHON, *interpreters_for(target, provider))]


def _replay(opener: Opener, variant: Variant) -> Replay:
    progress.step(f"Replaying the samples on {variant.name}")
    replay = Replay(
        variant.name, variant.target, variant.precision, variant.engine, variant.provider, "ok", variant.tolerance
    )
    try:
        opened = opener.open(variant)
        replay = replace(
            replay, engine=opened.plan.engine, provider=opened.plan.provider, device=opened.device.label,
            untuned_because=opened.untuned_because,
        )  # fmt: skip
        with closing(opened.function):
            verdict = opener.verdict(opened.function, variant)
    except InputError:
        raise
    except (AccelcError, _LoadingError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, AccelcError) else error
        return replace(replay, status=status_of(cause), reason=reason_of(cause))
    if verdict is None:
        return replace(replay, reason="It loads, and has no samples to replay.")
    size = verdict.error if math.isfinite(verdict.error) else None
    if verdict.problem:
        return replace(replay, status="wrong", error=size, reason=f"Wrong result: {verdict.problem}.")
    return replace(replay, error=size)
