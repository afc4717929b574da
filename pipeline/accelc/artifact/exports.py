"""Exports as an artifact keeps them, from which it can be tuned and timed without its source model."""

from collections.abc import Sequence
from pathlib import Path

from accelc.files import File, short_hash
from accelc.graph.store import open_graph
from accelc.runtime.manifest import Manifest, StoredExport, verify_files
from accelc.runtime.samples import read_samples, write_samples
from accelc.runtime.tensors import Signature, TensorSpec
from accelc.sources.base import Export


def store_export(export: Export, workspace: Path) -> tuple[StoredExport, dict[str, File]]:
    path = workspace / f"samples-{short_hash(repr(export.signature))}.npz"
    write_samples(path, export.samples)
    samples = File.at(path)
    name = f"samples/{samples.sha256[:16]}.npz"
    return StoredExport(export.graph.name, name, export.signature), {**export.graph.files, name: samples}


def read_export(folder: Path, manifest: Manifest, stored: StoredExport) -> Export:
    verify_files(folder, manifest, [stored.graph, stored.samples])
    graph = open_graph(folder.absolute() / stored.graph)
    verify_files(folder, manifest, graph.weights)
    return Export(graph, stored.signature, read_samples(folder / stored.samples))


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
