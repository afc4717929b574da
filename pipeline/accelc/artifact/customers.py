"""What a zip or a wheel gets beyond its artifact, for someone who has neither accelc nor the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from accelc.artifact.commit import manifest_bytes
from accelc.artifact.contents import Content, checksum_of, read
from accelc.artifact.documents import example_arguments, rendered, signature_of, takes_images
from accelc.artifact.write import RUNTIME, runtime_files
from accelc.engines.base import engine_name
from accelc.engines.guarding import guard
from accelc.graph.store import open_graph
from accelc.runtime.errors import InputError
from accelc.runtime.files import read_samples
from accelc.runtime.functions import MAIN
from accelc.runtime.inputs.text import TOKENIZER
from accelc.runtime.manifest import FORMAT_VERSION, MANIFEST, Checksum, Manifest, Variant
from accelc.runtime.runner import Plan
from accelc.targets.registry import CPU
from accelc.tuning.variants import requirements_of

README = "README.md"
_TOKENIZERS = "tokenizers>=0.23,<1"
"""1.0 has another interface."""


def for_python(
    folder: Path,
    manifest: Manifest,
    contents: Mapping[str, Content],
    workspace: Path,
    include: Sequence[Path] = (),
    package: str = "",
) -> tuple[Manifest, dict[str, Content]]:
    """A zip's members. The runtime is this release's, whichever wrote the artifact."""
    on_cpu, needs = _ways_to_the_cpu(folder, manifest, workspace)
    earlier, included = manifest.included, tuple(dict.fromkeys([*manifest.included, *(path.name for path in include)]))
    manifest = replace(manifest, format_version=FORMAT_VERSION, on_cpu=on_cpu, included=included)
    members = needs | {name: content for name, content in contents.items() if not name.startswith(f"{RUNTIME}/")}
    members |= {name: file.path for name, file in runtime_files().items()} | _requirements(manifest, contents)
    if README not in included:
        members[README] = _readme(manifest, contents, package)
    members = with_included(members, include, replaceable=(README, *earlier))
    known: dict[Content, Checksum] = {
        content: manifest.files[name]
        for name, content in contents.items()
        if name in manifest.files and content == folder / name
    }
    members = dict(sorted(members.items()))
    manifest = replace(manifest, files={name: known.get(each) or checksum_of(each) for name, each in members.items()})
    return manifest, {MANIFEST: manifest_bytes(manifest), **members}


def with_included(
    files: Mapping[str, Content], paths: Sequence[Path], replaceable: Collection[str] = (README,)
) -> dict[str, Content]:
    """Windows and macOS take names that differ in case for one."""
    taken = {MANIFEST, "__init__.py", "__main__.py"}  # which are added last
    taken |= {name.partition("/")[0].lower() for name in files if name not in replaceable}
    for path in paths:
        if path.name.lower() in taken or {"\\", ":"} & set(path.name):
            raise InputError(f"--include cannot add a file named {path.name!r} to this pack.", "Rename it.")
        taken.add(path.name.lower())
    return {**files, **{path.name: path for path in paths}}


def _ways_to_the_cpu(
    folder: Path, manifest: Manifest, workspace: Path
) -> tuple[tuple[Variant, ...], dict[str, Content]]:
    """For a pack without a variant for the CPU: one for each export, with the files that it adds."""
    if any(variant.target == CPU.name for variant in manifest.variants):
        return (), {}
    route, files = CPU.routes[0], dict[str, Content]()

    def plan_of(name: str) -> Plan:
        graph = open_graph(folder.absolute() / name)
        needs = graph.files | guard(graph, route.default, Path(mkdtemp(dir=workspace)))
        files.update({name: file.path for name, file in needs.items()})
        return Plan(*route.key, graph.name, needs=tuple(needs))

    variants = []
    for number, export in enumerate(manifest.exports):
        own = (variant for variant in manifest.variants if manifest.export_of(variant) is export)
        model = min(own, key=lambda variant: variant.precision != export.precision)
        kept = model.reduction if model.precision == export.precision else None
        plans: dict[str, tuple[Plan, ...]] = {
            name: (plan_of(function.graph),) for name, function in export.functions.items()
        }
        main = plans.pop(MAIN)
        variants.append(
            Variant(
                f"cpu-{export.precision}-{number}", CPU.name, None, *route.key, export.precision, model.shapes,
                "prepared", main[0].graph, main, model.tolerance, 0.0, reduction=kept, functions=plans,
            )
        )  # fmt: skip
    return tuple(variants), files


def _requirements(manifest: Manifest, contents: Mapping[str, Content]) -> dict[str, Content]:
    """Each variant's, with what reads the model's kind of input, and what runs it on the CPU."""
    readers = ["pillow"] * takes_images(manifest.model, signature_of(manifest))
    readers += [_TOKENIZERS, "chardet"] * (TOKENIZER in manifest.model.preprocessing)
    if generation := manifest.model.generation:
        readers = [_TOKENIZERS] * (TOKENIZER in manifest.model.preprocessing) + ["pillow"] * bool(generation.diffusion)
        readers += ["jinja2"] * bool(generation.language and generation.language.chat_template)
        readers += ["soundfile", "soxr"] * bool(generation.speech)
    changed: dict[str, Content] = {}
    for variant in manifest.variants:
        # A generator runs all of its networks, and each may have another engine.
        together = [each for each in manifest.variants if generation and _place(each) == _place(variant)]
        names = [name := requirements_of(variant), *map(requirements_of, together)]
        texts = (read(contents.get(each, b"numpy>=2")).decode("utf-8-sig") for each in names)
        lines = list(dict.fromkeys(line for text in texts for line in text.splitlines()))
        has_cpu = not manifest.on_cpu or any(line.startswith("onnxruntime") for line in lines)
        lines += [package for package in (*readers, *["onnxruntime"] * (not has_cpu)) if package not in lines]
        changed[name] = "".join(f"{line}\n" for line in lines).encode()
    return changed


def _place(variant: Variant) -> tuple[str, str | None]:
    return variant.target, variant.device


def _readme(manifest: Manifest, contents: Mapping[str, Content], package: str = "") -> bytes:
    stored = contents[manifest.exports[0].samples]
    return rendered(
        README, manifest.model, signature_of(manifest),
        package=package, command=f"python -m {package}" if package else "python run.py",
        requirements=requirements_of(manifest.variants[-1]), trains=manifest.trains, falls_back=bool(manifest.on_cpu),
        targets=list(dict.fromkeys(variant.target for variant in manifest.variants)),
        variants=[described(variant) for variant in manifest.variants],
        lacks_fallback=not package and all(variant.features for variant in manifest.variants),
        example_arguments=" ".join(f'"{each}"' if " " in each else each for each in example_arguments(manifest.model)),
        has_samples=isinstance(stored, Path) and bool(read_samples(stored)),
    )  # fmt: skip


def described(variant: Variant) -> str:
    code = f", with code for {', '.join(variant.architectures)}" * bool(variant.architectures)
    timed = variant.measurements and variant.measurements.winner.median_ms
    history = f"{timed:.3g} ms a call on {variant.device}" if timed else "not yet run on its device"
    return f"{variant.name}: {engine_name(variant.engine, variant.provider)}{code}; {history}"
