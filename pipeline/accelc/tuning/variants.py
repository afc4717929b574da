"""A candidate on its way into an artifact."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accelc.engines.base import NO_DEVICE, Candidate, Space
from accelc.precision.accuracy import stored_part
from accelc.runtime.files import write_samples
from accelc.runtime.functions import MAIN
from accelc.runtime.manifest import Measurements, Outcome, StoredReduction, Variant
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Sample
from accelc.runtime.training.recipe import EVALUATION
from accelc.sources.export import Export
from accelc.support.files import File, short_hash
from accelc.tuning.builds import Builder

VARIANTS = "variants"


@dataclass(frozen=True)
class NewVariant:
    variant: Variant
    files: dict[str, File]


def new_variant(
    export: Export,
    builder: Builder,
    space: Space,
    candidate: Candidate,
    fallbacks: Sequence[Candidate],
    tolerance: float,
    outcome: Outcome,
    measurements: Measurements | None = None,
) -> NewVariant:
    """Without `measurements`, the variant is a prepared one. `fallbacks` run where it cannot run as it was tuned."""
    device, precision = None if space.route.device == NO_DEVICE else space.route.device, candidate.precision
    shapes, function = export.signature.shapes, export.main(precision)
    first_shape = re.sub(r"\W", "", "x".join(map(str, next(iter(shapes.values()), ()))), flags=re.ASCII)[:24]
    identity = short_hash(repr((shapes, device and device.name)))[:6]
    name = "-".join(filter(None, [candidate.target, precision, first_shape, identity]))
    plan, files = builder.plan(space, candidate, f"{VARIANTS}/{name}")
    files |= builder.graph(candidate.rewrites).files

    def plans(candidates: Sequence[Candidate]) -> tuple[Plan, ...]:
        planned = [builder.plain_plan(each) for each in candidates]
        files.update(item for _, needed in planned for item in needed.items())
        return tuple(each for each, _ in planned)

    untuned = plans([each.in_precision(precision) for each in fallbacks if each.precision in ("fp32", precision)])
    functions = {
        other: plans([replace(each, rewrites=(other, *each.rewrites)) for each in fallbacks])
        for other in export.functions
        if other != MAIN
    }
    reduction = None
    if function.narrowing:  # `tune` and `verify` have no calibration data to make it from
        samples, file = store_samples(stored_part(function.samples), builder.new_folder())
        reduction = StoredReduction(function.graph.name, samples, function.narrowing)
        files |= function.graph.files | {samples: file}
    # Pinned to the versions that it was tuned with, since with any others it runs untuned.
    pinned = [f"{package}=={version}" for package, version in space.route.device.versions.items()]
    requirements = builder.new_folder() / "requirements.txt"
    requirements.write_bytes("".join(f"{line}\n" for line in ["numpy>=2", *(pinned or space.route.packages)]).encode())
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
        untuned=untuned,
        tolerance=function.tolerance or tolerance,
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
    )
    return NewVariant(variant, files | {requirements_of(variant): File.at(requirements)})


def requirements_of(variant: Variant) -> str:
    return f"{VARIANTS}/{variant.name}/requirements.txt"


def store_samples(samples: Sequence[Sample], folder: Path) -> tuple[str, File]:
    """Writes them into an empty folder, and gives their name in an artifact."""
    write_samples(folder / "samples.npz", samples)
    file = File.at(folder / "samples.npz")
    return f"samples/{file.sha256[:16]}.npz", file
