"""Opens the best variants of a generator's networks that work on this machine."""

import os
import warnings
from contextlib import ExitStack
from pathlib import Path

from ..devices import checked_threads
from ..errors import AccelcWarning, EngineError, InputError, UnavailableError, advice, file_errors, needing_packages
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
    """The main one decides the target. Unless that was named, it is given up if another part cannot run there."""
    manifest = opener.manifest
    assert manifest.model.generation
    main = manifest.model.generation.main_part
    variants = _of_part(manifest, main, matching(manifest, target, precision))
    if not variants:
        raise InputError(f"This artifact has no such variant of its {main}.")
    while True:
        _require_room(manifest, variants)
        (first,) = open_best(opener, variants, any_target=target is None)
        try:
            return _with_others(opener, first, precision)
        except (EngineError, UnavailableError) as error:
            variants = [variant for variant in variants if variant.target != first.variant.target]
            if opener.strict or not variants:
                raise
            warnings.warn(f"Falling back from {first.variant.target}. {error.message}", AccelcWarning, stacklevel=4)


def _with_others(opener: Opener, first: OpenVariant, precision: str | None) -> dict[str, OpenVariant]:
    """Each in the precision that was named, if it has that."""
    manifest, target = opener.manifest, first.variant.target
    opened = {manifest.export_of(first.variant).part: first}
    with ExitStack() as undo:
        undo.callback(first.function.close)
        for part in (export.part for export in manifest.exports if export.part not in opened):
            if not (own := _of_part(manifest, part, matching(manifest, target, None))):
                raise UnavailableError(f"This artifact has no {target} variant of its {part}.")
            named = [variant for variant in own if variant.precision == precision]
            (opened[part],) = open_best(opener, named or own, any_target=False)
            undo.callback(opened[part].function.close)
        undo.pop_all()
    return opened


def _of_part(manifest: Manifest, part: str, variants: list[Variant]) -> list[Variant]:
    return [variant for variant in variants if manifest.export_of(variant).part == part]


def _require_room(manifest: Manifest, variants: list[Variant]) -> None:
    """For the smallest of them, and of each other part's. A GPU's runner knows its own memory."""
    if any(variant.target != "cpu" for variant in variants):
        return
    main, on_cpu = manifest.export_of(variants[0]), matching(manifest, "cpu", None)
    parts = [variants, *(_of_part(manifest, export.part, on_cpu) for export in manifest.exports if export is not main)]
    sizes = ([sum(manifest.files[name].size for name in variant.needs) for variant in part] for part in parts)
    cache = Steps(main.signature).cache_bytes if has_cache(main.signature) else 0
    needed = cache + sum(min(each, default=0) for each in sizes)
    require_memory("The model" + " with its cache" * bool(cache), needed, _SMALLER)
