"""A candidate on its way into an artifact."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accelc.engines.base import BY_CHANNELS, NO_DEVICE, Candidate, Space
from accelc.engines.registry import engines
from accelc.precision.accuracy import stored_part
from accelc.runtime.devices import BF16
from accelc.runtime.errors import AccelcWarning, EngineError
from accelc.runtime.files import write_samples
from accelc.runtime.functions import MAIN
from accelc.runtime.kernels.files import REST
from accelc.runtime.manifest import Measurements, Outcome, Variant
from accelc.runtime.reduction import StoredReduction
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Sample
from accelc.runtime.training.recipe import EVALUATION
from accelc.sources.export import Export
from accelc.support import progress
from accelc.support.files import File, short_hash
from accelc.tuning.builds import Builder
from accelc.tuning.options import TuningOptions

VARIANTS = "variants"


@dataclass(frozen=True)
class NewVariant:
    variant: Variant
    files: dict[str, File]


@dataclass(frozen=True)
class Fallbacks:
    """What runs where a variant cannot run as it was tuned, and what runs its other functions."""

    plain: Sequence[Candidate]
    compiled: Space | None = None
    """Its default is built for each function, and goes first if the variant is of its engine."""
    for_processors: Sequence[Space] = ()
    """Their defaults are built for the main function."""


def new_variant(
    export: Export,
    builder: Builder,
    space: Space,
    candidate: Candidate,
    fallbacks: Fallbacks,
    options: TuningOptions,
    outcome: Outcome,
    measurements: Measurements | None = None,
) -> NewVariant:
    """Without `measurements`, the variant is a prepared one."""
    device, precision = None if space.route.device == NO_DEVICE else space.route.device, candidate.precision
    shapes, function = export.signature.shapes, export.main(precision)
    first_shape = re.sub(r"\W", "", "x".join(map(str, next(iter(shapes.values()), ()))), flags=re.ASCII)[:24]
    identity = short_hash(repr((shapes, device and device.name)))[:6]
    name = "-".join(filter(None, [candidate.target, precision, first_shape, identity]))
    plan, files = builder.plan(space, candidate, f"{VARIANTS}/{name}")
    files |= builder.graph(candidate.rewrites).files

    if precision == "int8" and space.for_int8.rewrites:  # any other way would compute in floats, and pass for int8
        fallbacks = Fallbacks([space.for_int8.applied_to(space.route.default.in_precision(precision))])
    functions = {}
    for each in export.functions:
        planned = _untuned(builder, fallbacks, candidate, each, f"{VARIANTS}/{name}")
        files.update(item for _, needed in planned for item in needed.items())
        functions[each] = tuple(way for way, _ in planned)
    untuned = functions.pop(MAIN)
    if precision == "bf16":  # any other way would compute in fp32, and pass for bf16
        untuned = (plan := replace(plan, features=tuple(sorted({*plan.features, BF16}))),)
    for piece in export.pieces:
        cut = replace(candidate, rewrites=(*candidate.rewrites, piece + BY_CHANNELS * bool(space.compiler)))
        way, needed = builder.plan(space, cut, f"{VARIANTS}/{name}")
        functions[piece] = (way,)
        files |= needed | builder.graph(cut.rewrites).files
    carried = []
    for other in fallbacks.for_processors:
        progress.step(f"{candidate.target}: compiling {precision} kernels for {', '.join(other.architectures)}")
        way, needed = builder.plan(other, other.default, f"{VARIANTS}/{name}")
        carried.append(way)
        files |= needed | builder.graph(other.default.rewrites).files
    reduction = None
    if function.narrowing:  # `tune` and `verify` have no calibration data to make it from
        samples, file = store_samples(stored_part(function.samples), builder.new_folder())
        reduction = StoredReduction(function.graph.name, samples, function.narrowing)
        files |= function.graph.files | {samples: file}
    # Pinned to the versions that it was tuned and checked with.
    pinned = [f"{package}=={version}" for package, version in space.route.device.versions.items()]
    packages = ["numpy>=2", *(pinned or space.route.packages), *["onnxruntime"] * (REST in plan.files)]
    requirements = builder.new_folder() / "requirements.txt"
    requirements.write_bytes("".join(f"{line}\n" for line in packages).encode())
    variant = Variant(
        name=name,
        target=candidate.target,
        device=device.label if device else None,
        engine=plan.engine,
        provider=plan.provider,
        precision=precision,
        shapes=shapes,
        status="tuned" if device else "prepared",
        graph=plan.graph,
        untuned=(*untuned, *(way for way in carried if way.engine != plan.engine)),
        tolerance=function.tolerance or options.tolerance,
        error=outcome.error or 0.0,
        cpu_nodes=tuple(sorted(outcome.cpu_nodes)),
        cpu_node_counts=outcome.cpu_nodes,
        settings=plan.settings,
        files=plan.files,
        needs=plan.needs,
        tuned_on=device,
        measurements=measurements,
        evaluation=functions.get(EVALUATION, ()),
        reduction=reduction,
        functions=functions,
        architectures=tuple(
            name for each in (fallbacks.compiled or space, *fallbacks.for_processors) for name in each.architectures
        ),
        winograd_allowed=options.winograd,
        uses_winograd=builder.spreads(space, candidate)
        or any(builder.spreads(each, each.default) for each in fallbacks.for_processors if each.default == candidate),
        features=plan.features,
        carried=tuple(way for way in carried if way.engine == plan.engine),
    )
    return NewVariant(variant, files | {requirements_of(variant): File.at(requirements)})


def _untuned(
    builder: Builder, fallbacks: Fallbacks, winner: Candidate, function: str, folder: str
) -> list[tuple[Plan, dict[str, File]]]:
    """The ways to run one function, the best first, each with its files."""

    def of_function(candidate: Candidate) -> Candidate:
        if function == MAIN:
            return candidate.in_precision(winner.precision)
        return replace(candidate, rewrites=(function, *candidate.rewrites))

    fitting = [each for each in fallbacks.plain if each.precision in ("fp32", winner.precision)]
    plain = [builder.plain_plan(of_function(each)) for each in fitting]
    if (space := fallbacks.compiled) is None:
        return plain
    candidate = of_function(space.default)
    try:
        plan, files = builder.plan(space, candidate, folder)
    except EngineError as error:
        if function == MAIN:
            raise
        message = f"The function {function!r} will need {plain[0][0].engine} on {winner.target}. {error.message}"
        warnings.warn(message, AccelcWarning, stacklevel=2)
        return plain
    files |= builder.graph(candidate.rewrites).files
    routes = engines()[plan.engine].routes_for_code_of(space.route)
    compiled = [(replace(plan, provider=route.provider, systems=route.systems), files) for route in routes]
    return compiled + plain if plan.engine == winner.engine else plain + compiled


def requirements_of(variant: Variant) -> str:
    return f"{VARIANTS}/{variant.name}/requirements.txt"


def store_samples(samples: Sequence[Sample], folder: Path) -> tuple[str, File]:
    """Writes them into an empty folder, and gives their name in an artifact."""
    write_samples(folder / "samples.npz", samples)
    file = File.at(folder / "samples.npz")
    return f"samples/{file.sha256[:16]}.npz", file
