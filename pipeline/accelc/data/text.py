"""Turns text into a model's inputs with its own tokenizer.

The preprocessing names the tokenizer's file under the key `tokenizer`. That name holds within the cache while a model
is compiled, and within its artifact afterwards.
"""

import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from accelc.data.files import open_text, refuse_placeholder
from accelc.runtime.errors import AccelcWarning, InputError, message_of
from accelc.runtime.files import atomic_write
from accelc.runtime.tensors import Array, AxisRange, Signature, TensorSpec
from accelc.support.cache import cache_folder, evict
from accelc.support.files import short_hash
from accelc.support.memory import require_memory

Text = str | tuple[str, str]

TOKENIZER = "tokenizer"
TOKENIZER_FILE = "tokenizer.json"

_MOST_MEGABYTES = 32
_MOST_CHARACTERS = 131_072
_MOST_TOKENS = 8192
_ROLES = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}


def read_lines(file: Path) -> list[str]:
    """Each line that has any text is a sample."""
    with open_text(file, _MOST_MEGABYTES) as stream:
        lines = [line.strip() for line in stream]
    for number, line in enumerate(lines, start=1):
        if len(line) > _MOST_CHARACTERS:
            problem = f"{file}, line {number}, has {len(line):,} characters, and the most is {_MOST_CHARACTERS:,}."
            raise InputError(problem, "Each line is one sample.")
    return [line for line in lines if line]


def role_of(name: str) -> str:
    """What an input of this name holds: `ids`, `mask`, `types` or `positions`."""
    return next((role for word, role in _ROLES.items() if word in name.lower()), "ids")


def has_token_input(inputs: Sequence[TensorSpec]) -> bool:
    return any(len(spec.shape) == 2 and spec.dtype.kind in "iu" and role_of(spec.name) == "ids" for spec in inputs)


def keep_tokenizer(tokenizer: Tokenizer, pad_id: int | None, pad_side: str | None, most_tokens: int | None) -> str:
    """Saves it in the cache, knowing how to pad and where to cut, and gives its name."""
    padding = tokenizer.padding or {"pad_id": 0, "direction": "right"}
    pad_id = padding["pad_id"] if pad_id is None else pad_id
    tokenizer.enable_padding(
        direction=pad_side or padding["direction"], pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id) or ""
    )
    # Transformers writes 10^30 for a length that it does not know.
    _cut_at(tokenizer, most_tokens if most_tokens and most_tokens < 1 << 24 else _MOST_TOKENS)
    content = tokenizer.to_str()
    name = f"tokenizers/{short_hash(content)}.json"
    with atomic_write(cache_folder() / name) as partial:
        partial.write_bytes(content.encode())
    evict((cache_folder() / name).parent)
    return name


def keep_tokenizer_file(path: Path) -> str:
    """From a `tokenizer.json` or its folder, with the settings that Transformers saves beside it."""
    file = path / TOKENIZER_FILE if path.is_dir() else path
    tokenizer, beside = load_tokenizer(file), file.with_name("tokenizer_config.json")
    try:
        settings = json.loads(beside.read_bytes()) if beside.is_file() else {}
    except ValueError as error:
        raise InputError(f"{beside} cannot be read: {message_of(error)}") from error
    pad = settings.get("pad_token") or settings.get("eos_token")
    pad_id = tokenizer.token_to_id(pad["content"] if isinstance(pad, dict) else pad) if pad else None
    most = (tokenizer.truncation or {}).get("max_length") or settings.get("model_max_length")
    return keep_tokenizer(tokenizer, pad_id, settings.get("padding_side"), most and int(most))


def tokenizer_near(model: str) -> Path | None:
    """Beside a model's file or script, or above the folder `onnx`, in which Hugging Face's exports lie."""
    if not os.access(path := Path(re.sub(r"(?<=\.py):[\w.]*$", "", model)).absolute(), os.F_OK):
        return None
    folder = path if path.is_dir() else path.parent
    places = (folder, folder.parent) if folder.name == "onnx" else (folder,)
    return next((file for place in places if (file := place / TOKENIZER_FILE).is_file()), None)


def load_tokenizer(file: Path) -> Tokenizer:
    refuse_placeholder(file)
    try:
        return Tokenizer.from_buffer(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is not a {TOKENIZER_FILE}: {message_of(error)}") from error


def tokenize(
    path: Path, texts: Sequence[Text], signature: Signature, tokenizer: Tokenizer
) -> tuple[dict[str, Array], int]:
    """Gives the inputs, and how many of the texts were cut short."""
    by_role = {role_of(spec.name): spec for spec in signature.inputs}
    if not has_token_input(signature.inputs) or any(
        len(spec.shape) != 2 or by_role[role_of(spec.name)] is not spec for spec in signature.inputs
    ):
        takes = "; ".join(map(str, signature.inputs))
        problem = f"{path} is text, which gives one set of tokens with its mask, and the model takes {takes}."
        raise InputError(problem, "Give an .npz file.")
    if not texts:
        raise InputError(f"{path} has no text.")
    axis = by_role["ids"].shape[1]
    lengths = AxisRange(axis, axis) if isinstance(axis, int) else signature.ranges.get(axis, AxisRange())
    most = min(filter(None, [lengths.max, (tokenizer.truncation or {}).get("max_length")]), default=_MOST_TOKENS)
    if most <= tokenizer.num_special_tokens_to_add(not isinstance(texts[0], str)):
        raise InputError(f"The model takes {most} tokens, which leaves no room for the text in {path}.")
    _cut_at(tokenizer, most)
    require_memory(f"Tokenizing {path}", 40 * len(texts) * lengths.min, "Give fewer samples.")
    rows, cut = [], 0
    for text in texts:
        encoding = tokenizer.encode(text) if isinstance(text, str) else tokenizer.encode(*text)
        rows.append(np.array([encoding.ids, encoding.type_ids, encoding.attention_mask], np.int32))
        cut += bool(encoding.overflowing)
    if cut:
        limit = "the model takes" if most == lengths.max else "its tokenizer allows"
        message = f"{cut:,} of the {len(texts):,} texts in {path} are cut to the {most} tokens that {limit}."
        warnings.warn(message, AccelcWarning, 2)
    arrays = _padded(path, rows, lengths.min, tokenizer.padding or {})
    if "mask" not in by_role and not arrays["mask"].all():
        message = f"The model has no attention mask, so it sees the padding of the shorter texts in {path}."
        warnings.warn(message, AccelcWarning, 2)
    return {spec.name: arrays[role].astype(spec.dtype) for role, spec in by_role.items()}, cut


def _cut_at(tokenizer: Tokenizer, most: int) -> None:
    tokenizer.enable_truncation(most, direction=(tokenizer.truncation or {}).get("direction", "right"))


def _padded(path: Path, rows: Sequence[Array], shortest: int, padding: Mapping[str, Any]) -> dict[str, Array]:
    """Each row holds a text's ids, types and mask."""
    length = max(shortest, *(row.shape[1] for row in rows))
    require_memory(f"Tokenizing {path}", 40 * len(rows) * length, "Give fewer samples.")
    block = np.zeros((3, len(rows), length), np.int32)
    block[0] = padding.get("pad_id", 0)
    for index, row in enumerate(rows):
        start = length - row.shape[1] if padding.get("direction") == "left" else 0
        block[:, index, start : start + row.shape[1]] = row
    ids, types, mask = block
    return {"ids": ids, "types": types, "mask": mask, "positions": (mask.cumsum(axis=1) - 1).clip(min=0)}
