"""`accelc.load` and its like, and `Artifact`: the runtime's loaders, with vendor environments behind them."""

import os
from dataclasses import dataclass
from pathlib import Path

from accelc.artifact.archives import artifact_folder
from accelc.runtime import loading
from accelc.runtime.generation import loading as generation
from accelc.runtime.generation.generator import Generator
from accelc.runtime.loading import Host
from accelc.runtime.manifest import Manifest, Variant
from accelc.runtime.session import Session
from accelc.runtime.training import loading as training
from accelc.runtime.training.trainer import Trainer
from accelc.targets.environments import WorkerHost, interpreters_for


def load(
    path: str | os.PathLike[str],
    target: str | None = None,
    precision: str | None = None,
    *,
    threads: int | None = None,
    strict: bool = False,
) -> Session:
    """Loads an artifact. No framework is imported.

    The model runs in this process if its engine is installed here, and otherwise in an environment that
    `accelc setup` made. On another device, driver or engine than it was tuned on, it keeps its tuning and is checked
    on the artifact's samples. Where that cannot run, it falls back, and an `AccelcWarning` says on what.

    Args:
        path: A folder that `accelc.compile` made, or its zip. It holds native code: load only what you trust.
        target: Exactly this target, such as "cpu" or "dml:1". By default the best that works here, with a warning
            if a better one does not.
        precision: Exactly this precision, such as "fp32".
        threads: How many one call may use on the CPU. By default, as many as this process has cores for.
        strict: Raises in the place of any fallback.

    Raises:
        AccelcError: The artifact is damaged, has no such variant, or cannot run here.
    """
    target, index = _parsed(target)
    with artifact_folder(path) as folder:
        return loading.load(
            folder,
            target,
            precision and precision.lower(),
            threads=threads,
            strict=strict,
            device_index=index,
            hosts=_hosts,
        )


def load_trainer(
    path: str | os.PathLike[str], target: str | None = None, batch: int | None = None, precision: str | None = None
) -> Trainer:
    """Loads an artifact that was compiled with `train=True`, as `load` does any other. No framework is imported.

    Args:
        path: The artifact's folder, or its zip.
        target: Exactly this target. By default the best that works here.
        batch: Which of the artifact's batch sizes, by default the largest.
        precision: "fp32", "fp16" or "bf16". By default the reduced one, if the artifact has that and it was the faster.

    Raises:
        AccelcError: The artifact is damaged, is not for training, has no such variant, or cannot run here.
    """
    target, index = _parsed(target)
    with artifact_folder(path) as folder:
        return training.load_trainer(folder, target, batch, precision, device_index=index, hosts=_hosts)


def load_generator(
    path: str | os.PathLike[str],
    target: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    *,
    strict: bool = False,
) -> Generator:
    """Loads an artifact that was compiled with `generate=True`. The arguments are those of `load`.

    Raises:
        AccelcError: The artifact is damaged, is not for generating, has no such variant, or cannot run or fit here.
    """
    target, index = _parsed(target)
    with artifact_folder(path) as folder:
        return generation.load_generator(
            folder, target, precision and precision.lower(), threads, strict=strict, device_index=index, hosts=_hosts
        )


def _parsed(target: str | None) -> tuple[str | None, int | None]:
    if target is None:
        return None, None
    from accelc.targets.registry import parse_target

    found, index = parse_target(target)
    return found.name, index


def _hosts(target: str, provider: str) -> list[Host]:
    return [Host(), *map(WorkerHost, interpreters_for(target, provider))]


@dataclass(frozen=True)
class Artifact(os.PathLike[str]):
    """What `accelc.compile` gives. It stands for its folder wherever a path is taken."""

    path: Path
    manifest: Manifest
    new_variants: tuple[Variant, ...] = ()
    """Those that this compilation made, without the ones that it kept."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<accelc.Artifact {self.path}: {', '.join(variant.name for variant in self.variants)}>"

    @property
    def variants(self) -> tuple[Variant, ...]:
        return self.manifest.variants

    def load(
        self,
        target: str | None = None,
        precision: str | None = None,
        *,
        threads: int | None = None,
        strict: bool = False,
    ) -> Session:
        """The same as `accelc.load`."""
        return load(self.path, target, precision, threads=threads, strict=strict)

    def load_trainer(
        self, target: str | None = None, batch: int | None = None, precision: str | None = None
    ) -> Trainer:
        """The same as `accelc.load_trainer`."""
        return load_trainer(self.path, target, batch, precision)

    def load_generator(
        self,
        target: str | None = None,
        precision: str | None = None,
        threads: int | None = None,
        *,
        strict: bool = False,
    ) -> Generator:
        """The same as `accelc.load_generator`."""
        return load_generator(self.path, target, precision, threads, strict=strict)
