"""Ready-made sets of cases: a quick one, and the workloads that users quote."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from accelc.bench.cases import Case, Matrix
from accelc.bench.published import DENSE_NETWORK, DRIVER_UPDATE, RESNET_TRAINING, WGAN_TRAINING, Quotation
from accelc.runtime.errors import InputError, did_you_mean
from accelc.training.options import TrainingOptions

_GFLOPS_OF_A_CORE = 60
# The CPU is always timed, and takes each step some fifty times. That is worth waiting for where there is a GPU.
_LONGEST_STEP_SECONDS = 2.0
_LONGEST_BESIDE_A_GPU_SECONDS = 20.0
_HOLDERS = 3
"""The framework and two engines; more take turns."""
_FRACTIONS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


@dataclass(frozen=True)
class Room:
    """What a workload must fit in. Nothing here is timed, so that two runs on one machine can be compared."""

    memory: int
    cores: int
    has_gpu: bool


@dataclass(frozen=True)
class Workload:
    model: str
    mode: str
    batches: tuple[int, ...]
    sample: str | None = None
    """The shape of one sample, where it is not the model's own."""
    training: TrainingOptions = field(default_factory=TrainingOptions)
    quotation: Quotation | None = None
    gigaflops: float = 0.0
    megabytes: float = 0.0
    """For each sample: the arithmetic of a step, and the memory that one engine needs."""


@dataclass(frozen=True)
class Suite:
    workloads: tuple[Workload, ...]
    other_quotations: tuple[Quotation, ...] = ()

    @property
    def quotations(self) -> tuple[Quotation, ...]:
        return (*(item.quotation for item in self.workloads if item.quotation), *self.other_quotations)

    def cases(self, matrix: Matrix, room: Room) -> list[Case]:
        workloads = [item for item in self.workloads if item.mode in (matrix.modes or (item.mode,))]
        if not workloads:
            raise InputError(f"This suite has nothing for --mode {matrix.modes[0]}.")
        return [case for workload in workloads for case in _cases(workload, matrix, room)]


def _cases(workload: Workload, matrix: Matrix, room: Room) -> Iterator[Case]:
    """Weights are seeded, since they do not change the time, and a bench should need no download."""
    model, quotation, differences = workload.model, workload.quotation, []
    if model.startswith("keras-") and not all(map(find_spec, ("tensorflow", "keras", "tf2onnx"))):
        model, differences = model.removeprefix("keras-"), ["in PyTorch, since the tensorflow extra is not installed"]
    for batch in matrix.options.batch or ([_fitting(workload, room)] if quotation else workload.batches):
        shapes = (f"{batch}x{workload.sample}",) if workload.sample else ()
        options = replace(matrix.options, batch=(), shapes=shapes, random_weights=True)
        resized = [f"batch {batch:,} in place of {workload.batches[0]:,}"] * (batch not in workload.batches)
        yield replace(
            matrix.case(model, model, workload.mode, batch), options=options, training=workload.training, in_suite=True,
            workload=quotation.workload if quotation else None,
            scaled=", ".join(resized + differences) or None if quotation else None,
        )  # fmt: skip


def _fitting(workload: Workload, room: Room) -> int:
    """The published batch, or the largest round fraction of it that fits in memory and in a few minutes."""
    seconds = _LONGEST_BESIDE_A_GPU_SECONDS if room.has_gpu else _LONGEST_STEP_SECONDS
    most = min(
        room.memory / (_HOLDERS * workload.megabytes * 1e6),
        room.cores * _GFLOPS_OF_A_CORE * seconds / workload.gigaflops,
    )
    sizes = [max(2, workload.batches[0] // fraction) for fraction in _FRACTIONS]
    return next((size for size in sizes if size <= most), sizes[-1])


_ADAM, _SGD = TrainingOptions(optimizer="adam"), TrainingOptions(optimizer="sgd", momentum=0.9)
_CRITIC = TrainingOptions("model", "rmsprop", 5e-5, clip=0.01)

QUICK = Suite(
    (
        Workload("mlp", "infer", (1, 32, 1000)),
        Workload("resnet18", "infer", (1,)),
        Workload("mlp", "train", (256,), training=_ADAM),
        Workload("resnet18", "train", (16,), "3x64x64", _SGD),
    )
)

CLASSIC = Suite(
    (
        Workload("keras-mlp", "train", (150_000,), None, _ADAM, DENSE_NETWORK, gigaflops=0.0423, megabytes=0.06),
        Workload("resnet18", "train", (1000,), "3x32x32", _SGD, RESNET_TRAINING, gigaflops=0.22, megabytes=0.8),
        Workload("wgan", "train", (64,), None, _CRITIC, WGAN_TRAINING, gigaflops=0.064, megabytes=1),
    ),
    (DRIVER_UPDATE,),
)

SUITES = {"quick": QUICK, "classic": CLASSIC}


def suite_for(name: str | None, models: Sequence[str], matrix: Matrix) -> Suite:
    """An empty one where models are named."""
    if models:
        if name is not None:
            raise InputError("Give models or --suite, and not both.")
        return Suite(())
    options = matrix.options
    own = options.weights or options.inputs or matrix.calibration or options.shapes
    if own or matrix.training != TrainingOptions():
        raise InputError("A suite has its own weights, shapes, inputs and optimisers.", "Name a model to choose them.")
    matrix.check_precisions()
    if (suite := SUITES.get((name or "quick").lower())) is None:
        raise InputError(f"There is no suite {name!r}.", did_you_mean(str(name), SUITES))
    return suite
