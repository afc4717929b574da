"""An artifact on disk."""

import os
from dataclasses import dataclass
from pathlib import Path

from accelc.loading import load, load_trainer
from accelc.runtime.manifest import Manifest, Variant
from accelc.runtime.session import Session
from accelc.runtime.training.trainer import Trainer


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

    def load(self, target: str | None = None, precision: str | None = None) -> Session:
        """The same as `accelc.load`."""
        return load(self.path, target, precision)

    def load_trainer(self, target: str | None = None, batch: int | None = None) -> Trainer:
        """The same as `accelc.load_trainer`."""
        return load_trainer(self.path, target, batch)
