"""Exports as an artifact keeps them, from which it can be tuned and timed without its source model."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from accelc.graph.store import Graph, open_graph
from accelc.runtime.errors import InputError
from accelc.runtime.files import read_samples
from accelc.runtime.functions import MAIN
from accelc.runtime.generation.description import DECODER, DENOISER
from accelc.runtime.manifest import Manifest, StoredExport, StoredFunction, verify_files
from accelc.runtime.tensors import Signature, TensorSpec
from accelc.runtime.training.recipe import EVALUATION, StoredTraining
from accelc.sources.export import Export, Function
from accelc.support.files import File, files_in
from accelc.tuning.variants import store_samples


def store_export(export: Export, workspace: Path) -> tuple[StoredExport, dict[str, File]]:
    files, functions, state, step = {}, {}, None, None
    for name, function in export.functions.items():
        samples, file = store_samples(function.samples, Path(tempfile.mkdtemp(dir=workspace)))
        files[samples] = file
        for graph in (function.graph, *function.forms.values()):
            files |= graph.files
        forms = {form: graph.name for form, graph in function.forms.items()}
        functions[name] = StoredFunction(
            function.graph.name, samples, forms, function.driver.state_names, function.unordered, function.findings
        )
    if export.state:
        files[state := f"weights/{export.state.sha256}.npz"] = export.state
    main = functions[MAIN]
    if export.training and state:
        graphs = {EVALUATION: functions[EVALUATION].graph, **main.forms}
        step = StoredTraining(export.training, state, graphs, functions[EVALUATION].samples, export.working_bytes)
    parts = export.signature, step, functions, state, export.working_bytes
    return StoredExport(main.graph, main.samples, *parts, part=export.part), files


def read_export(folder: Path, manifest: Manifest, stored: StoredExport) -> Export:
    def graph(name: str) -> Graph:
        found = open_graph(folder.absolute() / name)
        verify_files(folder, manifest, found.weights)
        return found

    verify_files(folder, manifest, stored.files)
    if stored.precision != "fp32" or not read_samples(folder / stored.samples):
        lack = "samples" if stored.precision == "fp32" else "the fp32 model"
        raise InputError(
            f"{folder} was packed without {lack}, which this needs.", "Use the artifact that it came from."
        )
    functions, reduced = {}, {}
    for name, item in stored.functions.items():
        forms = {form: graph(path) for form, path in item.forms.items()}
        function = Function(graph(item.graph), read_samples(folder / item.samples), stored.driver(name), forms)
        functions[name] = function.with_findings(item.findings)
    for variant in manifest.variants:
        if (kept := variant.reduction) and manifest.export_of(variant) is stored:
            verify_files(folder, manifest, (kept.graph, kept.samples))
            samples, driver = read_samples(folder / kept.samples), kept.driver(stored.driver(MAIN), variant.precision)
            reduced[variant.precision] = Function(
                graph(kept.graph), samples, driver, {}, variant.tolerance, kept.narrowing
            )
    state = files_in(folder.absolute(), manifest, [stored.state])[stored.state] if stored.state else None
    training = stored.training.training if stored.training else None
    return Export(functions, stored.signature, state, stored.working_bytes, reduced, training, stored.part)


def most_general(exports: Sequence[StoredExport]) -> StoredExport:
    """Of a generator, its main part."""
    return max(exports, key=lambda export: (export.part in (DECODER, DENOISER), export.signature.is_dynamic))


def merged_signature(exports: Sequence[StoredExport]) -> Signature:
    """Gives a name to each axis whose size differs between the exports."""

    def merge(general: TensorSpec, specs: Sequence[TensorSpec]) -> TensorSpec:
        shape = list(general.shape)
        for axis, size in enumerate(shape):
            if isinstance(size, int) and any(spec.shape[axis : axis + 1] != (size,) for spec in specs):
                shape[axis] = "batch" if axis == 0 else f"axis{axis}"
        return TensorSpec(general.name, tuple(shape), general.dtype)

    main = most_general(exports)
    general, exports = main.signature, [export for export in exports if export.part == main.part]
    inputs = map(merge, general.inputs, zip(*(export.signature.inputs for export in exports), strict=True))
    outputs = map(merge, general.outputs, zip(*(export.signature.outputs for export in exports), strict=True))
    return Signature(tuple(inputs), tuple(outputs), general.ranges)
