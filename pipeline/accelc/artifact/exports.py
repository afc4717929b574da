"""Exports as an artifact keeps them, from which it can be tuned and timed without its source model."""

from collections.abc import Sequence
from pathlib import Path

from accelc.graph.store import Graph, open_graph
from accelc.precision.accuracy import Bound
from accelc.precision.reduction import Reduction
from accelc.runtime.files import read_samples, write_samples
from accelc.runtime.manifest import Manifest, StoredExport, verify_files
from accelc.runtime.tensors import Sample, Signature, TensorSpec
from accelc.runtime.training.recipe import StoredTraining
from accelc.sources.export import Export
from accelc.support.files import File, files_in, short_hash
from accelc.training.exports import StepExport


def store_export(export: Export, workspace: Path) -> tuple[StoredExport, dict[str, File]]:
    files = export.graph.files

    def store(samples: Sequence[Sample]) -> str:
        path = workspace / f"samples-{short_hash(repr((export.signature, len(files))))}.npz"
        write_samples(path, samples)
        file = File.at(path)
        files[name := f"samples/{file.sha256[:16]}.npz"] = file
        return name

    samples, training = store(export.samples), None
    if isinstance(export, StepExport):
        files[weights := f"weights/{export.weights.sha256}.npz"] = export.weights
        for graph in export.graphs.values():
            files |= graph.files
        graphs = {name: graph.name for name, graph in export.graphs.items()}
        evaluation_samples = store(export.evaluation_samples)
        training = StoredTraining(export.training, weights, graphs, evaluation_samples, export.working_bytes)
    return StoredExport(export.graph.name, samples, export.signature, training), files


def read_export(folder: Path, manifest: Manifest, stored: StoredExport) -> Export:
    def graph(name: str) -> Graph:
        found = open_graph(folder.absolute() / name)
        verify_files(folder, manifest, found.weights)
        return found

    verify_files(folder, manifest, stored.files)
    common = graph(stored.graph), stored.signature, read_samples(folder / stored.samples)
    if (step := stored.training) is None:
        reductions = {}
        for variant in manifest.variants:
            if (kept := variant.reduction) and manifest.export_of(variant) is stored:
                verify_files(folder, manifest, (kept.graph, kept.samples))
                # The few samples that are kept can show an error, and not a rate of agreement.
                samples, bound = read_samples(folder / kept.samples), Bound(variant.tolerance)
                reductions[variant.precision] = Reduction(graph(kept.graph), samples, bound, kept.narrowing)
        return Export(*common, reductions=reductions)
    (weights,) = files_in(folder.absolute(), manifest, [step.weights]).values()
    graphs = {name: graph(path) for name, path in step.graphs.items()}
    evaluation_samples = read_samples(folder / step.evaluation_samples)
    return StepExport(*common, step.training, weights, graphs, evaluation_samples, step.working_bytes)


def most_general(exports: Sequence[StoredExport]) -> StoredExport:
    return max(exports, key=lambda export: export.signature.is_dynamic)


def merged_signature(exports: Sequence[StoredExport]) -> Signature:
    """Gives a name to each axis whose size differs between the exports."""

    def merge(general: TensorSpec, specs: Sequence[TensorSpec]) -> TensorSpec:
        shape = list(general.shape)
        for axis, size in enumerate(shape):
            if isinstance(size, int) and any(spec.shape[axis : axis + 1] != (size,) for spec in specs):
                shape[axis] = "batch" if axis == 0 else f"axis{axis}"
        return TensorSpec(general.name, tuple(shape), general.dtype)

    general = most_general(exports).signature
    inputs = map(merge, general.inputs, zip(*(export.signature.inputs for export in exports), strict=True))
    outputs = map(merge, general.outputs, zip(*(export.signature.outputs for export in exports), strict=True))
    return Signature(tuple(inputs), tuple(outputs), general.ranges)
