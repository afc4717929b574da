"""Opens the best variants of a generator's networks that work on this machine."""

import os
from contextlib import ExitStack
from pathlib import Path

from ..devices import checked_threads
from ..errors import InputError, advice, file_errors, needing_packages
from ..inputs.text import TOKENIZER, load_tokenizer
from ..loading import Hosts, Opener, in_this_process, matching, open_best
from ..manifest import Manifest, Variant, read_manifest, verify_files
from ..memory import require_memory
from ..session import OpenVariant
from .generator import Generator
from .steps import Steps, has_cache

_SMALLER = advice("Compile it with a smaller --context, or with --precision w4.")


def load_generator(
    path: str | os.PathLike[str],
    target: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    *,
    strict: bool = False,
    device_index: int | None = None,
    hosts: Hosts = in_this_process,
) -> Generator:
    with file_errors(), needing_packages(), ExitStack() as undo:
        manifest, tokenizer = read_manifest(folder := Path(path)), None
        if (generation := manifest.model.generation) is None:
            hint = advice("Compile the model with --generate.", f"Use load{'_trainer' * manifest.trains}.")
            raise InputError(f"{path} was not compiled to generate.", hint)
        if name := manifest.model.preprocessing.get(TOKENIZER):
            verify_files(folder, manifest, [name])
            tokenizer = load_tokenizer(folder / name)
        opener = Opener(folder.absolute(), manifest, hosts, device_index, checked_threads(threads), strict)
        opened = open_parts(opener, target, precision)
        for each in opened.values():
            undo.callback(each.function.close)
        generator = Generator(generation, tokenizer, opened)
        undo.pop_all()
    return generator


def open_parts(opener: Opener, target: str | None, precision: str | None) -> dict[str, OpenVariant]:
    """The main one decides the target. The others take its precision where they have it, and it was named or gains."""
    manifest = opener.manifest
    assert manifest.model.generation
    main = manifest.model.generation.main_part
    variants = _of_part(manifest, main, matching(manifest, target, precision))
    if not variants:
        raise InputError(f"This artifact has no such variant of its {main}.")
    _require_room(manifest, variants)
    with ExitStack() as undo:
        (first,) = open_best(opener, variants, any_target=target is None)
        undo.callback(first.function.close)
        opened, chosen = {main: first}, first.variant
        for part in dict.fromkeys(export.part for export in manifest.exports if export.part != main):
            own = _of_part(manifest, part, matching(manifest, chosen.target, None))
            alike = [variant for variant in own if variant.precision == chosen.precision]
            others = [variant for variant in own if variant.precision == "fp32" and not (precision and alike)]
            if not (alike or others):
                raise InputError(f"This artifact has no {chosen.target} variant of its {part}.")
            (opened[part],) = open_best(
                opener, alike + [each for each in others if each not in alike], any_target=False
            )
            undo.callback(opened[part].function.close)
        undo.pop_all()
    return opened


def _of_part(manifest: Manifest, part: str, variants: list[Variant]) -> list[Variant]:
    return [variant for variant in variants if manifest.export_of(variant).part == part]


def _require_room(manifest: Manifest, variants: list[Variant]) -> None:
    """For the smallest of them. A GPU's runner knows its own memory."""
    signature = manifest.export_of(variants[0]).signature
    cache = Steps(signature).cache_bytes if has_cache(signature) else 0
    if all(variant.target == "cpu" for variant in variants):
        weights = min(sum(manifest.files[name].size for name in variant.needs) for variant in variants)
        require_memory("The model" + " with its cache" * bool(cache), weights + cache, _SMALLER)
