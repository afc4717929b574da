"""Puts made-up samples in the place of an artifact's own, which may be its user's data."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from accelc.artifact.contents import Content
from accelc.graph.analysis import index_limits
from accelc.graph.store import open_graph
from accelc.runtime.compare import compare
from accelc.runtime.errors import AccelcError, AccelcWarning
from accelc.runtime.files import read_samples
from accelc.runtime.functions import MAIN
from accelc.runtime.manifest import Manifest, StoredExport, Variant
from accelc.runtime.noise import NOISE
from accelc.runtime.tensors import Array, Sample
from accelc.sources.reference import Reference
from accelc.sources.unusual import is_named_mask
from accelc.tuning.variants import store_samples
from accelc.workers.worker import DEFAULT_TIMEOUT

_MARGIN = 4
"""A sample is kept only if rounding moves its results so many times less than is allowed."""


def with_made_up_samples(folder: Path, manifest: Manifest, workspace: Path) -> tuple[Manifest, dict[str, Content]]:
    """Also gives the new files. Their results are those of the graph on ONNX Runtime's plainest kernels."""
    files: dict[str, Content] = {}

    def remade(graph: str, old: str, tolerance: float, is_possible: bool) -> str:
        samples = list(_made_up(folder / graph, read_samples(folder / old), tolerance)) if is_possible else []
        if not samples:
            message = "No made-up samples suit this model, so the pack can check its files, and not its results."
            warnings.warn(message, AccelcWarning, stacklevel=2)
        name, file = store_samples(samples, Path(mkdtemp(dir=workspace)))
        files[name] = file.path
        return name

    def of_export(export: StoredExport) -> StoredExport:
        bound = min(variant.tolerance for variant in manifest.variants if manifest.export_of(variant) is export)
        functions = {
            name: replace(each, samples=remade(each.graph, each.samples, bound, export.state is None))
            for name, each in export.functions.items()
        }
        step = export.training and replace(export.training, evaluation_samples=functions[MAIN].samples)
        return replace(export, samples=functions[MAIN].samples, functions=functions, training=step)

    def of_variant(variant: Variant) -> Variant:
        if (kept := variant.reduction) is None:
            return variant
        # A metric would judge how near it is to fp32, which says nothing on made-up inputs.
        narrowing = replace(kept.narrowing, recheck=replace(kept.narrowing.recheck, metric=None))
        samples = remade(kept.graph, kept.samples, variant.tolerance, is_possible=not manifest.trains)
        return replace(variant, reduction=replace(kept, samples=samples, narrowing=narrowing))

    exports, variants = tuple(map(of_export, manifest.exports)), tuple(map(of_variant, manifest.variants))
    return replace(
        manifest, model=replace(manifest.model, generated_inputs=True), exports=exports, variants=variants
    ), files


def _made_up(path: Path, models: Sequence[Sample], tolerance: float) -> Iterator[Sample]:
    """With the shapes of the first two."""
    graph, random = open_graph(path.absolute()), np.random.default_rng(0)
    limits = index_limits(graph.load())
    feeds = [{name: _like(name, array, limits, random) for name, array in each.inputs.items()} for each in models[:2]]
    with Reference(graph, DEFAULT_TIMEOUT) as reference:
        try:
            results = [reference.run(each) for each in feeds]
            jolted = reference.rounded_at_random(feeds) or results
        except AccelcError:  # the model has rules for its inputs that nothing reveals
            return
    for inputs, outputs, other in zip(feeds, results, jolted, strict=True):
        is_finite = all(np.isfinite(array).all() for array in outputs.values() if array.dtype.kind == "f")
        if is_finite and not compare([other], [outputs], tolerance / _MARGIN).problem:
            yield Sample(inputs, outputs)


def _like(name: str, array: Array, limits: Mapping[str, int], random: np.random.Generator) -> Array:
    if name == NOISE:
        return array
    if is_named_mask(name) or array.dtype.kind not in "fiu":
        return np.full(array.shape, "" if array.dtype.hasobject else 1, array.dtype)
    if array.dtype.kind == "f":
        return np.asarray(random.random(array.shape), array.dtype)
    return np.asarray(
        random.integers(limits.get(name, 256 if array.dtype == np.uint8 else 2), size=array.shape), array.dtype
    )
