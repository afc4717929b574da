"""What is timed: one export of a model, from its source or from an artifact."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from accelc.artifact.exports import read_export
from accelc.bench.cases import Case, Stored, batch_size
from accelc.generation.options import GenerationOptions
from accelc.measure.flops import Work, graph_work
from accelc.precision.accuracy import FLOATS
from accelc.runtime.errors import AccelcError, AccelcWarning, EngineError, UnavailableError, engine_errors
from accelc.runtime.generation.steps import has_cache
from accelc.runtime.manifest import ModelInfo
from accelc.runtime.memory import require_room_for_inputs
from accelc.runtime.tensors import Array, Arrays, Sample, Shape
from accelc.sources.export import Export
from accelc.sources.options import SourceOptions
from accelc.sources.source import Source
from accelc.targets.survey import Survey
from accelc.training.options import TrainingOptions
from accelc.tuning.spaces import PrecisionRequest

_NO_SOURCE = UnavailableError("An artifact does not hold its source model.", "Bench the model itself to time it.")


@dataclass(frozen=True)
class Subject:
    case: Case
    model: ModelInfo
    export: Export
    source: Source | AccelcError
    tolerance: float
    origin: tuple[str, SourceOptions] | None = None
    """What opens the model again."""
    notices: tuple[str, ...] = ()
    """What came up while its reduced precisions were made."""

    @property
    def feeds(self) -> Arrays:
        return self.export.samples[0].inputs

    @property
    def shapes(self) -> dict[str, Shape]:
        fed = (spec.name for spec in self.export.signature.inputs if spec.name in self.feeds)
        return {name: self.feeds[name].shape for name in fed}

    @property
    def batch(self) -> int:
        return 1 if self.export.part else self.case.batch or batch_size(self.export.signature, self.feeds)

    @property
    def recipe(self) -> str | None:
        training = self.export.training
        return f"{training.recipe.optimizer}, {training.recipe.loss} loss" if training else self.export.part or None

    @cached_property
    def work(self) -> Work | None:
        if has_cache(self.export.signature):  # it is judged by its bytes
            return None
        try:
            with engine_errors(f"The operations of {self.model.name} cannot be counted"):
                return graph_work(self.export.graph, {name: array.shape for name, array in self.feeds.items()})
        except EngineError as error:
            warnings.warn(error.message, AccelcWarning, stacklevel=2)
            return None

    def narrowed(self, surveys: Sequence[Survey], workspace: Path, timeout: float) -> "Subject":
        """With the precisions that were asked for, where they pass their check."""
        case = self.case
        if case.stored:
            return self
        request = PrecisionRequest(case.precisions, case.calibration, case.tolerance, generates=bool(self.export.part))
        if case.mode == "train":
            names = tuple(name for name in case.precisions if name in (*FLOATS, "auto"))
            request = PrecisionRequest(names, tolerance=case.tolerance, trains=True)
        with warnings.catch_warnings(record=True, action="always", category=AccelcWarning) as caught:
            export = request.applied_to(self.export, surveys, self.model, workspace, timeout)
        notices = tuple(str(item.message) for item in caught if item.category is AccelcWarning)
        for notice in notices:
            warnings.warn(notice, AccelcWarning, stacklevel=2)
        return replace(self, export=export, notices=notices)

    def why_not(self, precision: str, target: str) -> UnavailableError:
        if self.case.mode == "train" and precision not in FLOATS:
            return UnavailableError("A training step is in fp32, fp16 or bf16.")
        if self.case.stored:
            return UnavailableError(f"This artifact has no {target} variant in {precision}.")
        causes = (notice for notice in self.notices if notice.startswith(precision))
        return UnavailableError(next(causes, f"No engine of {target} gains from {precision}."))


def open_subjects(case: Case, stack: ExitStack) -> list[Subject]:
    """One, or for a generator one for each of its networks."""
    if case.mode == "generate":
        return _of_generator(case, stack)
    if case.stored:
        return [_of_artifact(case, case.stored, stack)]
    options = replace(case.options, batch=(case.batch,)) if case.batch else case.options
    reduced = [name for name in FLOATS if not {name, "auto"}.isdisjoint(case.precisions)]
    source = _open(case.model, options, case.training if case.mode == "train" else None, stack, reduced)
    return [Subject(case, source.info, source.exports[0], source, options.tolerance, (case.model, options))]


def _of_generator(case: Case, stack: ExitStack) -> list[Subject]:
    from accelc.generation.source import open_generation

    if stored := case.stored:
        folder, manifest = stored.folder, stored.manifest
        return [
            Subject(
                replace(case, stored=replace(stored, index=index)),
                manifest.model,
                export,
                _NO_SOURCE,
                case.options.tolerance,
            )
            for index, export in enumerate(read_export(folder, manifest, each) for each in manifest.exports)
        ]
    wanted = GenerationOptions(calibrates=bool({*case.precisions} - {"fp32"}), calibration=case.calibration)
    options = replace(case.options, batch=(case.batch,) if case.batch else ())
    source = stack.enter_context(closing(open_generation(case.model, None, options, wanted)))
    return [Subject(case, source.info, export, source, options.tolerance) for export in source.exports]


def _of_artifact(case: Case, stored: Stored, stack: ExitStack) -> Subject:
    manifest = stored.manifest
    export = read_export(stored.folder, manifest, manifest.exports[stored.index])
    if export.signature.is_dynamic and case.batch not in (None, batch_size(export.signature, export.samples[0].inputs)):
        export = export.with_samples((_repeated(export.samples[0], case.batch or 1), *export.samples))
    own = (variant.tolerance for variant in manifest.variants if not variant.reduction)
    tolerance = case.tolerance or max(own, default=case.options.tolerance)
    source = _source_of(manifest.model, export, stack)
    options = SourceOptions(random_weights=manifest.model.random_weights)
    origin = None if isinstance(source, AccelcError) else (str(manifest.model.spec), options)
    return Subject(case, manifest.model, export, source, tolerance, origin)


def _repeated(sample: Sample, rows: int) -> Sample:
    def resized(arrays: Arrays) -> dict[str, Array]:
        return {name: array.take(range(rows), axis=0, mode="wrap") for name, array in arrays.items()}

    shapes = [(rows, *array.shape[1:]) for array in (*sample.inputs.values(), *sample.outputs.values())]
    require_room_for_inputs(f"A batch of {rows}", shapes)
    return Sample(resized(sample.inputs), resized(sample.outputs))


def _source_of(model: ModelInfo, export: Export, stack: ExitStack) -> Source | AccelcError:
    """An artifact names only models that need no file and run none of the user's code."""
    if model.spec is None or Path(model.spec.partition(":")[0]).suffix or Path(model.spec).is_file():
        return _NO_SOURCE
    options = SourceOptions(random_weights=model.random_weights)
    if export.training:
        own = [spec for spec in export.signature.inputs if spec != export.training.criterion.labels]
        options = replace(options, shapes=tuple(f"{spec.name}={'x'.join(map(str, spec.shape))}" for spec in own))
    try:
        training = TrainingOptions.of(export.training.recipe) if export.training else None
        return _open(model.spec, options, training, stack)
    except AccelcError as error:
        return UnavailableError(error.message)


def _open(
    name: str, options: SourceOptions, training: TrainingOptions | None, stack: ExitStack, reduced: Sequence[str] = ()
) -> Source:
    from accelc.sources.source import open_source
    from accelc.training.source import open_training

    source = open_training(name, None, options, training, reduced) if training else open_source(name, None, options)
    return stack.enter_context(closing(source))
