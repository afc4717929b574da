"""What an artifact says about itself."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from .devices import Device
from .errors import COPY_AGAIN, UPGRADE, CheckError, InputError, UnavailableError, advice
from .functions import MAIN, Driver
from .generation.description import Generation
from .generation.steps import Steps, has_cache
from .records import from_json
from .reduction import StoredReduction
from .runner import Plan, Settings
from .tensors import AxisRange, Shape, Signature, TensorSpec
from .training.check import drivers_of
from .training.recipe import EVALUATION, StoredTraining

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
TUNE_HERE = advice("`accelc tune` tunes it here.")
_WIDEST_FIRST = (("avx512f", "avx512bw", "avx512dq", "avx512vl"), ("avx2", "fma3", "f16c"), ())

Status = Literal["ok", "wrong", "failed", "unavailable", "skipped"]


@dataclass(frozen=True)
class ModelInfo:
    name: str
    """Short, and fit to name a folder."""
    framework: str
    framework_version: str
    fingerprint: str
    """Changes with the model's weights or code, and not with the shapes that it is exported for."""
    spec: str | None = None
    """The MODEL argument that gives this model on any machine, if there is one. Never a path."""
    random_weights: bool = False
    generated_inputs: bool = False
    classes: tuple[str, ...] = ()
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """How an image becomes an input, where that is known."""
    multi_label: bool = False
    """Whether several classes can hold at once, so that each has a probability of its own."""
    generation: Generation | None = None
    """Present where it was compiled to generate."""


@dataclass(frozen=True)
class Difference:
    """A kind of unusual input on which the result is not the source's."""

    inputs: str
    problem: str
    where: str = ""
    """A sentence that names the operator, if that was found."""

    def __str__(self) -> str:
        return f"on {self.inputs}, {self.problem}. {self.where}".strip()


@dataclass(frozen=True)
class Findings:
    """What the check of an export showed, beyond that its samples pass."""

    tolerance: float | None = None
    """Its own bound, if it amplifies rounding so much that the usual one would fail a right engine."""
    agrees_on: tuple[str, ...] = ()
    """The kinds of unusual input on which it gives the source's results. Each winner is tried on them."""
    differences: tuple[Difference, ...] = ()
    weaknesses: tuple[str, ...] = ()
    """Why the check proves little."""


@dataclass(frozen=True)
class StoredFunction:
    graph: str
    samples: str
    forms: dict[str, str] = field(default_factory=dict)
    """Other graphs that compute the same, by name."""
    state_names: tuple[str, ...] = ()
    unordered: bool = False
    findings: Findings = field(default_factory=Findings)


@dataclass(frozen=True)
class StoredExport:
    """A model's functions for one set of shapes. `graph` and `samples` are those of the main one."""

    graph: str
    samples: str
    signature: Signature
    training: StoredTraining | None = None
    """Present where the main function is a training step."""
    functions: dict[str, StoredFunction] = field(default_factory=dict)
    state: str | None = None
    """The arrays that the functions' state starts from."""
    working_bytes: int = 0
    precision: str = "fp32"
    """Of its graphs. It is another only in a pack that was made without fp32."""
    part: str = ""
    """Which of a generator's networks it is."""

    def __post_init__(self) -> None:
        """The first release wrote no `functions`, `state` or `working_bytes`."""
        if not self.functions:
            main = self.functions[MAIN] = StoredFunction(self.graph, self.samples)
            if step := self.training:
                main.forms.update(step.graphs)
                self.functions[EVALUATION] = StoredFunction(main.forms.pop(EVALUATION, ""), step.evaluation_samples)
                vars(self).update(state=step.weights, working_bytes=step.working_bytes)

    @property
    def files(self) -> tuple[str, ...]:
        """Without the weights that its graphs name."""
        names = [name for item in self.functions.values() for name in (item.graph, item.samples, *item.forms.values())]
        return (*names, *filter(None, [self.state]))

    def driver(self, function: str) -> Driver:
        if self.training:
            return drivers_of(self.training.training)[function]
        if has_cache(self.signature):
            return Steps(self.signature)
        stored = self.functions[function]
        return Driver(state_names=stored.state_names, unordered=stored.unordered)


@dataclass(frozen=True)
class Ratio:
    """How many times faster, with a 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Outcome:
    """How one candidate, or the framework, did. Times and ratios are present only if it was right."""

    engine: str
    provider: str
    status: Status
    label: str = ""
    """How it differs from its engine's defaults."""
    reason: str | None = None
    error: float | None = None
    median_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    load_ms: float | None = None
    first_call_ms: float | None = None
    over_framework: Ratio | None = None
    over_default: Ratio | None = None
    cpu_nodes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurements:
    """The final comparison, whose times can be compared with each other and with nothing else."""

    date: str
    machine: str
    search_seconds: float
    winner: Outcome
    framework: Outcome | None = None
    finalists: tuple[Outcome, ...] = ()
    """The others in the final comparison, the default among them unless it won."""
    eliminated: tuple[Outcome, ...] = ()
    """Those that lost, failed or were skipped before it."""
    over_fp32: Ratio | None = None
    """For a reduced precision, the winner's speed-up over the best in fp32."""
    busy: bool = False
    """Whether other programs disturbed these times."""


@dataclass(frozen=True)
class Variant:
    """One target, device, precision and set of shapes."""

    name: str
    target: str
    device: str | None
    engine: str
    provider: str
    precision: str
    shapes: dict[str, Shape]
    status: Literal["tuned", "prepared"]
    graph: str
    untuned: tuple[Plan, ...]
    """Ways to run on the target with default settings, where it cannot run as it was tuned."""
    tolerance: float
    error: float
    cpu_nodes: tuple[str, ...] = ()
    cpu_node_counts: dict[str, int] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    tuned_on: Device | None = None
    measurements: Measurements | None = None
    evaluation: tuple[Plan, ...] = ()
    """The same as in `functions`, under the key that the first release reads."""
    reduction: StoredReduction | None = None
    """Present unless the precision is fp32."""
    functions: dict[str, tuple[Plan, ...]] = field(default_factory=dict)
    """Ways to run each function but the main one, with default settings."""
    architectures: tuple[str, ...] = ()
    """All that it holds accelc's own kernels for."""
    winograd_allowed: bool | None = None
    """As the user chose, if they did."""
    uses_winograd: bool = False
    differences: tuple[Difference, ...] = ()
    """Its own, beside those of its export."""
    features: tuple[str, ...] = ()
    """What its native code needs of the processor."""
    carried: tuple[Plan, ...] = ()
    """The same kernels for other processors."""

    def __post_init__(self) -> None:
        if self.evaluation:
            self.functions.setdefault(EVALUATION, self.evaluation)
        if self.provider == "llvm" and self.tuned_on and not self.features:
            # The first format's code is for one system, and for the widest vectors that its processor had.
            system, *had = self.tuned_on.features
            vectors = next(needed for needed in _WIDEST_FIRST if {*needed} <= {*had})
            vars(self).update(features=(system, *vectors, *{"avx512vnni"} & {*had}))

    @property
    def beats_fp32(self) -> bool:
        ratio = self.measurements.over_fp32 if self.measurements else None
        return ratio is not None and ratio.low > 1

    @property
    def plans(self) -> tuple[Plan, ...]:
        """Every way in which it may run."""
        return (
            self.plan(),
            *self.carried,
            *self.untuned,
            *(plan for plans in self.functions.values() for plan in plans),
        )

    def plan(self, device: Device | None = None) -> Plan:
        names, index = (self.engine, self.provider, self.graph), device.index if device else 0
        return Plan(*names, index, self.settings, self.files, self.needs, features=self.features)

    def plan_for(self, device: Device) -> Plan:
        """As it was tuned, with all the cores there are if it took all there were. Raises if its code cannot run."""
        if self.tuned_on is None:
            raise UnavailableError("It was prepared without its device.", TUNE_HERE)
        fitting = [plan for plan in (self.plan(), *self.carried) if not device.lacks(plan.features)]
        if not fitting:
            held = " and ".join(self.architectures) or "another machine"
            lacking = "; or else ".join(device.lacks(plan.features) for plan in (self.plan(), *self.carried))
            raise UnavailableError(f"Its code is for {held}, and this machine lacks {lacking}.", TUNE_HERE)
        plan = max(fitting, key=lambda plan: len(plan.features))
        if isinstance(threads := plan.settings.get("threads"), int) and threads:
            threads = device.threads if threads >= self.tuned_on.threads else min(threads, device.threads)
            plan = replace(plan, settings=plan.settings | {"threads": threads})
        return replace(plan, device_index=device.index)


@dataclass(frozen=True)
class Checksum:
    sha256: str
    size: int


@dataclass(frozen=True)
class Manifest:
    format_version: int
    accelc_version: str
    model: ModelInfo
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    ranges: dict[str, AxisRange]
    exports: tuple[StoredExport, ...]
    variants: tuple[Variant, ...]
    files: dict[str, Checksum]
    on_cpu: tuple[Variant, ...] = ()
    """In a pack whose variants are all for GPUs, what runs where none of those can."""
    included: tuple[str, ...] = ()
    """Files of the user's own, which a pack was given."""

    @property
    def trains(self) -> bool:
        return any(export.training for export in self.exports)

    def export_of(self, variant: Variant) -> StoredExport:
        return next(export for export in self.exports if export.signature.shapes == variant.shapes)


def status_of(error: Exception) -> Status:
    if isinstance(error, CheckError):
        return "wrong"
    return "unavailable" if isinstance(error, UnavailableError) else "failed"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"is not an artifact: it has no {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}.", advice("`accelc compile MODEL` makes an artifact.", COPY_AGAIN))
    try:
        data = json.loads(path.read_bytes())  # from bytes, it also takes a byte-order mark and UTF-16
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this accelc reads up to {FORMAT_VERSION}.", UPGRADE
            )
        manifest = from_json(Manifest, data)
        _check_references(manifest)
    except ValueError as error:
        raise InputError(f"{path} is not a valid accelc manifest: {error}.") from error
    return manifest


def verify_files(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        path = folder / name
        if not path.is_file():
            raise InputError(f"{path} is missing.", COPY_AGAIN)
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != manifest.files[name].sha256:
                raise InputError(f"{path} has changed since the artifact was written.", COPY_AGAIN)


def _check_references(manifest: Manifest) -> None:
    for name in manifest.files:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or {"\\", ":"} & set(name):
            raise ValueError(f"the path {name!r} leaves the artifact")
    if not manifest.variants:
        raise ValueError("it has no variant")
    generation = manifest.model.generation
    if generation and not (generation.language or generation.diffusion):
        raise ValueError("it does not say what its model generates")
    if any(MAIN not in export.functions for export in manifest.exports):
        raise ValueError(f"an export has no function {MAIN!r}")
    used = [name for export in manifest.exports for name in export.files]
    for variant in (*manifest.variants, *manifest.on_cpu):
        if all(export.signature.shapes != variant.shapes for export in manifest.exports):
            raise ValueError(f"no export has the shapes of variant {variant.name!r}")
        used += [variant.reduction.graph, variant.reduction.samples] if variant.reduction else []
        for plan in variant.plans:
            used += [plan.graph, *plan.files.values(), *plan.needs]
    if unlisted := [name for name in used if name not in manifest.files]:
        raise ValueError(f"{unlisted[0]!r} is used but not listed among the files")
