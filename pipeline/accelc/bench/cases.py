"""What a bench is asked to time: one case for each model, mode and batch size."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accelc.artifact.archives import artifact_folder, is_artifact
from accelc.bench.results import MODES
from accelc.generation.options import refuse_unused
from accelc.runtime.errors import AccelcWarning, InputError, did_you_mean
from accelc.runtime.files import read_samples
from accelc.runtime.manifest import Manifest, read_manifest, verify_files
from accelc.runtime.tensors import Arrays, Signature
from accelc.sources.builtins import find_builtin
from accelc.sources.options import SourceOptions
from accelc.support.files import short_hash
from accelc.training.options import TrainingOptions
from accelc.tuning.spaces import PrecisionRequest


@dataclass(frozen=True)
class Stored:
    """One export of an artifact. The first of a generator's stands for them all."""

    folder: Path
    manifest: Manifest
    index: int


@dataclass(frozen=True)
class Case:
    model: str
    """As the user gave it."""
    name: str
    mode: str
    batch: int | None
    """None for the model's own."""
    options: SourceOptions
    training: TrainingOptions
    precisions: tuple[str, ...] = ()
    """Beside fp32, which always competes. Where none is named, all that an artifact has."""
    calibration: Path | None = None
    tolerance: float | None = None
    """As it was given, since each precision has a default of its own."""
    stored: Stored | None = None
    in_suite: bool = False
    workload: str | None = None
    scaled: str | None = None

    @property
    def identity(self) -> str:
        """Of what is computed, whoever competes for it."""
        index = self.stored.index if self.stored else None
        return short_hash(
            repr((self.model, index, self.mode, self.batch, self.training, replace(self.options, timeout=0)))
        )

    def files(self) -> list[Path]:
        """Those that it is read from, as far as can be told without loading it."""
        names = (self.model, self.model.rpartition(":")[0])  # as in file.py:name
        is_builtin = find_builtin(self.model) and not self.stored
        own = [Path(name) for name in names if name and not is_builtin and Path(name).exists()]
        return [*own[:1], *filter(None, [self.options.weights, self.options.inputs, self.calibration])]


@dataclass(frozen=True)
class Matrix:
    """The axes that were asked for. An empty one takes the default of each model, artifact or suite."""

    modes: tuple[str, ...]
    precisions: tuple[str, ...]
    options: SourceOptions
    training: TrainingOptions
    calibration: Path | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if "train" not in self.modes and self.training != TrainingOptions():
            raise InputError("The options of a training step are for use with --mode train.")

    def cases(self, models: Sequence[str]) -> list[Case]:
        """Refuses an unknown model at once, and not when its turn comes. Namesakes go by what the user typed."""
        cases = [case for model in dict.fromkeys(models) for case in self._of(model)]
        names = Counter(name for name, _ in {(case.name, case.model) for case in cases})
        return [replace(case, name=case.model) if names[case.name] > 1 else case for case in cases]

    def _of(self, model: str) -> list[Case]:
        if is_artifact(Path(model)):
            with artifact_folder(model) as folder:
                return list(self._of_artifact(model, folder, read_manifest(folder)))
        from accelc.sources.origins import locate

        name = locate(model, self.options).name
        self.check_precisions()
        return [
            self.case(model, name, mode, batch)
            for mode in self.modes or ("infer",)
            for batch in self.options.batch or (None,)
        ]

    def case(self, model: str, name: str, mode: str, batch: int | None) -> Case:
        options = replace(self.options, batch=())
        training = self.training if mode == "train" else TrainingOptions()
        return Case(model, name, mode, batch, options, training, self.precisions, self.calibration, self.tolerance)

    def check_precisions(self) -> None:
        """For a model, whose reduced graphs are yet to be made."""
        PrecisionRequest(self.precisions, self.calibration, self.tolerance, generates="generate" in self.modes)

    def _of_artifact(self, model: str, folder: Path, manifest: Manifest) -> Iterator[Case]:
        mode = "train" if manifest.trains else "generate" if manifest.model.generation else "infer"
        if mode not in (self.modes or (mode,)):
            change = f"with --{self.modes[0]}" if mode == "infer" else f"without --{mode}"
            hint = f"Bench its model, or compile that {change}."
            raise InputError(f"{model} was compiled for {MODES[mode]}.", hint)
        options = self.options
        if options.weights or options.random_weights or options.shapes or options.inputs or self.calibration:
            message = f"{model} is an artifact, and is timed with its own weights, shapes and samples."
            warnings.warn(message, AccelcWarning, stacklevel=2)
        if mode == "generate":
            refuse_unused(options)
            yield replace(self.case(model, manifest.model.name, mode, None), stored=Stored(folder, manifest, 0))
            return
        verify_files(folder, manifest, [export.samples for export in manifest.exports])
        sizes = [batch_size(item.signature, read_samples(folder / item.samples)[0].inputs) for item in manifest.exports]
        wanted = [(index, size) for index, size in enumerate(sizes) if size in (self.options.batch or sizes)]
        for size in self.options.batch:
            if size not in sizes:
                takers = [index for index, item in enumerate(manifest.exports) if _takes_batch(item.signature, size)]
                if not takers:
                    raise InputError(
                        f"{model} has no variant for batch size {size}; it has {', '.join(map(str, sizes))}.",
                        f"Compile the model again with --batch {size}.",
                    )
                wanted.append((takers[0], size))
        for index, size in sorted(wanted, key=lambda item: item[1]):
            yield replace(self.case(model, manifest.model.name, mode, size), stored=Stored(folder, manifest, index))


def choices(option: str, given: Sequence[str], known: Iterable[str]) -> tuple[str, ...]:
    """From an option that is repeated, or whose values are joined by commas."""
    names = tuple(dict.fromkeys(name for text in given for name in text.lower().replace(",", " ").split()))
    for name in names:
        if name not in known:
            raise InputError(f"{option} cannot be {name!r}.", did_you_mean(name, known))
    return names


def batch_size(signature: Signature, inputs: Arrays) -> int:
    """A detector takes one image, whose first axis is no batch: it leads none of the outputs."""
    if (first := next((spec for spec in signature.inputs if spec.shape), None)) is None:
        return 1
    is_batch = len(first.shape) != 3 or any(spec.shape[:1] in ((), first.shape[:1]) for spec in signature.outputs)
    return len(inputs[first.name]) if is_batch else 1


def _takes_batch(signature: Signature, size: int) -> bool:
    """Whether every input and output leads with one dynamic axis, which may have this size."""
    leading = {spec.shape[0] if spec.shape else None for spec in (*signature.inputs, *signature.outputs)}
    axis = leading.pop()
    return not leading and isinstance(axis, str) and (axis not in signature.ranges or size in signature.ranges[axis])
