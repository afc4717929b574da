"""Which files of an artifact belong to what, and whether they are as they were written."""

import codecs
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelc.artifact.exports import merged_signature, most_general
from accelc.artifact.write import PORTABLE_GRAPH
from accelc.graph.store import open_graph
from accelc.runtime.errors import InputError
from accelc.runtime.functions import MAIN
from accelc.runtime.manifest import Checksum, Manifest, Variant
from accelc.runtime.records import to_json
from accelc.runtime.training.recipe import EVALUATION
from accelc.support.files import File
from accelc.tuning.variants import VARIANTS

Content = Path | bytes

_TEXT = (".json", ".md", ".py", ".txt")
_MOST_NAMED = 3


def checked_contents(folder: Path, manifest: Manifest) -> dict[str, Content]:
    """Every file of the manifest. Raises `InputError` unless each has its checksum."""
    contents: dict[str, Content] = {}
    problems = []
    for name, checksum in manifest.files.items():
        if not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif (content := _as_written(folder / name, checksum.sha256)) is None:
            problems.append(f"{name} has changed")
        else:
            contents[name] = content
    if problems:
        more = f", and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        raise InputError(
            f"{folder} is damaged: {', '.join(problems[:_MOST_NAMED])}{more}.",
            "Copy the artifact again, or compile it anew.",
        )
    _weights_of(folder, manifest, contents)
    return contents


def keeping_only(manifest: Manifest, variants: Sequence[Variant]) -> Manifest:
    """Without its other variants. Where none is left in fp32, an export keeps only its graph in reduced precision."""
    exports = []
    for export in manifest.exports:
        own = [variant for variant in variants if manifest.export_of(variant) is export]
        if own and (kept := own[0].reduction) and all(variant.precision == own[0].precision for variant in own):
            main = replace(export.functions[MAIN], graph=kept.graph, samples=kept.samples, forms={})
            step = export.training and replace(export.training, graphs={EVALUATION: export.functions[EVALUATION].graph})
            export = replace(
                export, graph=kept.graph, samples=kept.samples, functions=export.functions | {MAIN: main},
                precision=own[0].precision, training=step,
            )  # fmt: skip
        exports += [export] if own else []
    signature = merged_signature(exports)
    return replace(
        manifest, inputs=signature.inputs, outputs=signature.outputs, ranges=signature.ranges,
        exports=tuple(exports), variants=tuple(variants), on_cpu=(),
    )  # fmt: skip


def contents_of(folder: Path, part: Manifest, whole: Manifest, contents: Mapping[str, Content]) -> dict[str, Content]:
    """Without the files that only the rest of `whole` uses."""
    dropped = _used_by(folder, whole) - _used_by(folder, part)
    kept = {name: content for name, content in contents.items() if name not in dropped}
    return kept | {PORTABLE_GRAPH: contents[most_general(part.exports).graph]}


def checksum_of(content: Content) -> Checksum:
    if isinstance(content, Path):
        return Checksum(File.at(content).sha256, content.stat().st_size)
    return Checksum(hashlib.sha256(content).hexdigest(), len(content))


def read(content: Content) -> bytes:
    return content.read_bytes() if isinstance(content, Path) else content


def _as_written(path: Path, sha256: str) -> Content | None:
    """Git and Notepad change the line ends of text on Windows, which changes nothing that it says."""
    if File.at(path).sha256 == sha256:
        return path
    if path.suffix in _TEXT:
        plain = path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        for text in (plain, plain.replace(b"\n", b"\r\n")):
            if hashlib.sha256(text).hexdigest() == sha256:
                return text
    return None


def _used_by(folder: Path, manifest: Manifest) -> set[str]:
    """The files of its exports and variants."""
    named = manifest.files.keys() & set(_strings(to_json(replace(manifest, files={}))))
    folders = tuple(f"{VARIANTS}/{variant.name}/" for variant in manifest.variants)
    return named | _weights_of(folder, manifest, named) | {name for name in manifest.files if name.startswith(folders)}


def _weights_of(folder: Path, manifest: Manifest, names: Iterable[str]) -> set[str]:
    weights: set[str] = set()
    for name in names:
        if name.endswith(".onnx"):
            weights.update(open_graph(folder / name).weights)
            if unlisted := weights - manifest.files.keys():
                raise InputError(f"{folder / name} reads {min(unlisted)!r}, which is no file of the artifact.")
    return weights


def _strings(document: Any) -> Iterator[str]:
    if isinstance(document, str):
        yield document
    elif isinstance(document, dict | list):
        for item in document.values() if isinstance(document, dict) else document:
            yield from _strings(item)
