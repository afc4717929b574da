"""What was read for a model, and the reading of an artifact's own kinds of input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from ..manifest import Manifest, verify_files
from ..tensors import Array, Signature
from .text import TOKENIZER, Text, load_tokenizer, tokenize

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class Samples:
    arrays: dict[str, Array]
    """In the inputs' types. Samples run along the first axis, which an input without axes gains."""
    images: Sequence[Path] = ()
    texts: Sequence[Text] = ()
    tokenizer: "Tokenizer | None" = None
    truncated: int = 0
    """How many of the texts were cut short."""
    columns: tuple[str, ...] | None = None
    """For a table, the names of its columns in the order of the inputs' values, if it has any."""
    skipped_files: int = 0


def from_images(files: Sequence[Path], manifest: Manifest) -> Samples:
    from .images import read_images

    if len(inputs := manifest.inputs) != 1:
        raise InputError(f"Images feed a model with one input, and this has {len(inputs)}.", "Give an .npz file.")
    return Samples({inputs[0].name: read_images(files, inputs[0], manifest.model.preprocessing)}, files)


def from_texts(source: Path | str, texts: Sequence[Text], folder: Path, manifest: Manifest) -> Samples:
    if (name := tokenizer_of(folder, manifest)) is None:
        raise InputError("This model has no tokenizer, so it takes no text.", "Give an .npz file.")
    arrays, cut = tokenize(source, texts, longest(manifest), tokenizer := load_tokenizer(folder / name))
    return Samples(arrays, texts=texts, tokenizer=tokenizer, truncated=cut)


def tokenizer_of(folder: Path, manifest: Manifest) -> str | None:
    """The name of its file, once that is found to be whole."""
    name: str | None = manifest.model.preprocessing.get(TOKENIZER)
    if name and name not in manifest.files:
        raise InputError(f"The tokenizer {name!r} is no file of {folder}.")
    verify_files(folder, manifest, [name] if name else [])
    return name


def longest(manifest: Manifest) -> Signature:
    """Where it was compiled for several lengths, the one that cuts the least text."""
    signatures = [export.signature for export in manifest.exports]
    return max(signatures, key=lambda each: [math.inf if isinstance(n, str) else n for n in each.inputs[0].shape[1:]])
