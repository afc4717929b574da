"""Adds new variants to an artifact, and decides which of the earlier ones stay."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from accelc import __version__, runtime
from accelc.artifact.commit import commit, earlier_manifest, sole_writer
from accelc.artifact.exports import merged_signature, most_general, store_export
from accelc.graph.store import open_graph
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.inputs.text import TOKENIZER
from accelc.runtime.manifest import FORMAT_VERSION, Checksum, Manifest, ModelInfo, StoredExport, Variant, verify_files
from accelc.sources.export import Export
from accelc.support.cache import cache_folder
from accelc.support.files import File, files_in
from accelc.tuning.variants import NewVariant, requirements_of

PORTABLE_GRAPH = "model.onnx"
RUNTIME = "accelc_runtime"
TEMPLATES = Path(__file__).with_name("templates")


def write_artifact(
    folder: Path, model: ModelInfo, exports: Sequence[Export], new: Sequence[NewVariant], logs: Path
) -> Manifest:
    with sole_writer(folder), tempfile.TemporaryDirectory(prefix="accelc-") as temporary:
        earlier = earlier_manifest(folder, logs)
        files = runtime_files() | _tokenizer_files(folder, earlier, model)
        stored = []
        for export in exports:
            entry, export_files = store_export(export, Path(temporary))
            stored.append(entry)
            files |= export_files
        variants, included = [], earlier.included if earlier else ()
        if earlier is not None:
            files |= files_in(folder, earlier, included)
            for variant in _survivors(earlier, model, stored, [item.variant for item in new]):
                own = earlier.export_of(variant)
                exported_again = any(entry.signature.shapes == variant.shapes for entry in stored)
                if kept := _files_to_keep(folder, earlier, variant, None if exported_again else own):
                    variants.append(variant)
                    stored += [] if exported_again else [own]
                    files = kept | files
        for item in new:
            variants.append(item.variant)
            files |= item.files
        stored = [entry for entry in stored if any(entry.signature.shapes == variant.shapes for variant in variants)]
        files[PORTABLE_GRAPH] = files[most_general(stored).graph]
        signature = merged_signature(stored)
        checksums = {name: Checksum(file.sha256, file.path.stat().st_size) for name, file in sorted(files.items())}
        manifest = Manifest(
            FORMAT_VERSION, __version__, model, signature.inputs, signature.outputs, signature.ranges,
            tuple(stored), tuple(variants), checksums, included=included,
        )  # fmt: skip
        commit(folder, manifest, files, earlier)
    return manifest


def _survivors(
    earlier: Manifest, model: ModelInfo, exports: Sequence[StoredExport], new: Sequence[Variant]
) -> list[Variant]:
    def interface(export: StoredExport) -> object:
        types = [(spec.name, spec.dtype) for spec in (*export.signature.inputs, *export.signature.outputs)]
        sizes = export.part and export.signature  # a generator has one size for each part
        return types, sizes, export.training and export.training.training.recipe

    has_same_parts = {old.part for old in earlier.exports} == {export.part for export in exports}
    changed = (
        earlier.model.fingerprint != model.fingerprint
        or not has_same_parts
        or any(
            interface(old) != interface(export)
            or (old.signature.shapes == export.signature.shapes and old.graph != export.graph)
            for old in earlier.exports
            for export in exports
            if old.part == export.part
        )
    )
    if changed:
        names = ", ".join(variant.name for variant in earlier.variants)
        what = "The model, or how it is trained," if earlier.trains or exports[0].training else "The model"
        warnings.warn(f"{what} has changed, so its earlier variants are replaced: {names}.", AccelcWarning, 2)
        return []
    kept = [old for old in earlier.variants if not any(_replaces(variant, old) for variant in new)]
    return [_without_stale_lead(old, new) for old in kept]


def _without_stale_lead(old: Variant, new: Sequence[Variant]) -> Variant:
    """A reduced precision's lead was over an fp32 variant, and says nothing about the one that replaces that."""
    if old.measurements and any(_replaces(variant, replace(old, precision="fp32")) for variant in new):
        return replace(old, measurements=replace(old.measurements, over_fp32=None))
    return old


def _replaces(new: Variant, old: Variant) -> bool:
    alike = (new.target, new.precision, new.shapes) == (old.target, old.precision, old.shapes)
    return alike and old.device in (None, new.device)


def _files_to_keep(folder: Path, earlier: Manifest, variant: Variant, export: StoredExport | None) -> dict[str, File]:
    """Empty, with a warning, if any of them is damaged."""
    own = export.files if export else ()
    own += (variant.reduction.graph, variant.reduction.samples) if variant.reduction else ()
    graphs = {plan.graph for plan in variant.plans}
    graphs |= {name for name in own if name.endswith(".onnx")}
    try:
        verify_files(folder, earlier, graphs)
        names = {name for graph in graphs for name in open_graph(folder / graph).files}
        names |= {*own, *(name for plan in variant.plans for name in plan.needs)}
        verify_files(folder, earlier, names)
    except InputError as error:
        warnings.warn(
            f"Variant {variant.name} is damaged, and is dropped. {error.message}", AccelcWarning, stacklevel=2
        )
        return {}
    requirements = requirements_of(variant)  # text, which git or an editor may have saved with other line ends
    extra = {requirements: File.at(folder / requirements)} if (folder / requirements).is_file() else {}
    return files_in(folder, earlier, names) | extra


def _tokenizer_files(folder: Path, earlier: Manifest | None, model: ModelInfo) -> dict[str, File]:
    """A compilation has left it in the cache, and `tune` finds it in the artifact."""
    if (name := model.preprocessing.get(TOKENIZER)) is None:
        return {}
    if (cached := cache_folder() / name).is_file() or earlier is None or name not in earlier.files:
        return {name: File.at(cached)}
    verify_files(folder, earlier, [name])
    return files_in(folder, earlier, [name])


def runtime_files() -> dict[str, File]:
    folder = Path(runtime.__file__).parent
    files = {f"{RUNTIME}/{path.relative_to(folder).as_posix()}": File.at(path) for path in folder.rglob("*.py")}
    return files | {"run.py": File.at(TEMPLATES / "run.py.txt")}
