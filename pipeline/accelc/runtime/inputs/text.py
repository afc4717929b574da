"""Turns text into a model's inputs with its own tokenizer.

The preprocessing names the tokenizer's file under the key `tokenizer`. That name holds within the cache while a model
is compiled, and within its artifact afterwards.
"""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import AccelcWarning, InputError, message_of
from ..memory import require_memory
from ..tensors import Array, AxisRange, Signature, TensorSpec
from .files import open_text, refuse_placeholder

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Text = str | tuple[str, str]

TOKENIZER = "tokenizer"
TOKENIZER_FILE = "tokenizer.json"

_MOST_MEGABYTES = 32
_MOST_CHARACTERS = 131_072
MOST_TOKENS = 8192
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


def load_tokenizer(file: Path) -> "Tokenizer":
    from tokenizers import Tokenizer

    refuse_placeholder(file)
    try:
        return Tokenizer.from_buffer(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is not a {TOKENIZER_FILE}: {message_of(error)}") from error


def tokenize(
    path: Path | str, texts: Sequence[Text], signature: Signature, tokenizer: "Tokenizer"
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
    most = min(filter(None, [lengths.max, (tokenizer.truncation or {}).get("max_length")]), default=MOST_TOKENS)
    if most <= tokenizer.num_special_tokens_to_add(not isinstance(texts[0], str)):
        raise InputError(f"The model takes {most} tokens, which leaves no room for the text in {path}.")
    cut_at(tokenizer, most)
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


def cut_at(tokenizer: "Tokenizer", most: int) -> None:
    tokenizer.enable_truncation(most, direction=(tokenizer.truncation or {}).get("direction", "right"))


def _padded(path: Path | str, rows: Sequence[Array], shortest: int, padding: Mapping[str, Any]) -> dict[str, Array]:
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
