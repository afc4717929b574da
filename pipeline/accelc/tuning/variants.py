"""A variant on its way into an artifact."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accelc.precision.accuracy import stored_part
from accelc.precision.reduction import Reduction
from accelc.runtime.devices import Device
from accelc.runtime.files import write_samples
from accelc.runtime.manifest import Measurements, StoredReduction, Variant
from accelc.runtime.tensors import Signature
from accelc.support.files import File, short_hash
from accelc.targets.base import Target
from accelc.tuning.builds import Build

VARIANTS = "variants"


@dataclass(frozen=True)
class NewVariant:
    variant: Variant
    files: dict[str, File]
    requirements: str


def new_variant(
    target: Target,
    signature: Signature,
    build: Build,
    untuned: Sequence[Build],
    tolerance: float,
    *,
    error: float,
    cpu_nodes: Mapping[str, int],
    device: Device | None = None,
    measurements: Measurements | None = None,
    evaluation: Sequence[Build] = (),
) -> NewVariant:
    """Without a `device`, the variant is a prepared one."""
    candidate = build.candidate
    name = _name(target, candidate.precision, signature, device)
    plan, files = build.layout(f"{VARIANTS}/{name}")
    for other in (build, *untuned, *evaluation):
        files |= other.graph.files
    variant = Variant(
        name=name,
        target=target.name,
        device=device.label if device else None,
        engine=plan.engine,
        provider=plan.provider,
        precision=candidate.precision,
        shapes=signature.shapes,
        status="tuned" if device else "prepared",
        graph=plan.graph,
        untuned=tuple(other.layout()[0] for other in untuned),
        tolerance=tolerance,
        error=error,
        cpu_nodes=tuple(sorted(cpu_nodes)),
        cpu_node_counts=dict(cpu_nodes),
        settings=plan.settings,
        files=plan.files,
        needs=plan.needs,
        tuned_on=device,
        measurements=measurements,
        evaluation=tuple(other.layout()[0] for other in evaluation),
    )
    return NewVariant(variant, files, _requirements(target, build, device))


def with_reduction(new: NewVariant, reduction: Reduction, folder: Path) -> NewVariant:
    """Adds what `tune` and `verify` need of a narrower precision, since they have no calibration data."""
    write_samples(folder / "samples.npz", stored_part(reduction.samples))
    file = File.at(folder / "samples.npz")
    stored = StoredReduction(reduction.graph.name, f"samples/{file.sha256[:16]}.npz", reduction.narrowing)
    files = new.files | reduction.graph.files | {stored.samples: file}
    return replace(new, variant=replace(new.variant, reduction=stored), files=files)


def _name(target: Target, precision: str, signature: Signature, device: Device | None) -> str:
    first_shape = "x".join(map(str, signature.inputs[0].shape)) if signature.inputs else ""
    identity = short_hash(repr((signature.shapes, device and device.name)))[:6]
    return "-".join(
        filter(None, [target.name, precision, re.sub(r"\W", "", first_shape, flags=re.ASCII)[:24], identity])
    )


def _requirements(target: Target, build: Build, device: Device | None) -> str:
    """Pinned to the versions that it was tuned with, since with any others it runs untuned."""
    wanted = (build.candidate.engine, build.candidate.provider)
    route = next(route for route in target.routes if (route.engine, route.provider) == wanted)
    pinned = [f"{package}=={version}" for package, version in device.versions.items()] if device else []
    return "".join(f"{line}\n" for line in ["numpy>=2", *(pinned or route.packages)])
