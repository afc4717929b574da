"""What is timed: one export of a model, from its source or from an artifact."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from accelc.artifact.exports import read_export
from accelc.measure.timing import Timer
from accelc.runtime.errors import AccelcError, InputError, UnavailableError
from accelc.runtime.manifest import Manifest, ModelInfo
from accelc.sources.base import Export, Source, SourceOptions


@dataclass(frozen=True)
class Subject:
    """One export of a model, and the artifact that it came from, if any."""

    model: ModelInfo
    export: Export
    framework: Timer | AccelcError
    tolerance: float
    folder: Path | None = None
    manifest: Manifest | None = None

    @property
    def batch(self) -> int:
        return _batch_size(self.export)


def from_model(name: str, options: SourceOptions, stack: ExitStack) -> list[Subject]:
    source = _open(name, options, stack)
    return [
        Subject(source.info, export, source.timer(export.samples[0].inputs), options.tolerance)
        for export in source.exports
    ]


def from_artifact(folder: Path, manifest: Manifest, options: SourceOptions, stack: ExitStack) -> list[Subject]:
    exports = [read_export(folder, manifest, stored) for stored in manifest.exports]
    sizes = [_batch_size(export) for export in exports]
    if missing := [size for size in options.batch if size not in sizes]:
        raise InputError(
            f"{folder} has no samples of batch size {missing[0]}; it has {', '.join(map(str, sizes))}.",
            f"Compile the model again with --batch {missing[0]}.",
        )
    source = _source_of(manifest.model, stack)
    tolerance = max(variant.tolerance for variant in manifest.variants)
    subjects = []
    for export, size in zip(exports, sizes, strict=True):
        if size in options.batch or not options.batch:
            framework = source if isinstance(source, AccelcError) else source.timer(export.samples[0].inputs)
            subjects.append(Subject(manifest.model, export, framework, tolerance, folder, manifest))
    return subjects


def _source_of(model: ModelInfo, stack: ExitStack) -> Source | AccelcError:
    """An artifact names only models that need no file and run none of the user's code."""
    if model.spec is None or Path(model.spec.partition(":")[0]).suffix or Path(model.spec).exists():
        return UnavailableError("An artifact does not hold its source model.", "Bench the model itself to time it.")
    try:
        return _open(model.spec, SourceOptions(random_weights=model.random_weights), stack)
    except AccelcError as error:
        return UnavailableError(error.message)


def _open(name: str, options: SourceOptions, stack: ExitStack) -> Source:
    from accelc.sources.opening import open_source

    return stack.enter_context(closing(open_source(name, None, options)))


def _batch_size(export: Export) -> int:
    return next((len(array) for array in export.samples[0].inputs.values() if array.ndim), 1)
