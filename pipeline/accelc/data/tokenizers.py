"""Finds a model's tokenizer, and keeps it in the cache until the artifact is written."""

import json
import os
import re
from pathlib import Path

from tokenizers import Tokenizer

from accelc.runtime.errors import InputError, message_of
from accelc.runtime.files import atomic_write
from accelc.runtime.inputs.text import MOST_TOKENS, TOKENIZER_FILE, cut_at, load_tokenizer
from accelc.support.cache import cache_folder, evict
from accelc.support.files import short_hash


def keep_tokenizer(tokenizer: Tokenizer, pad_id: int | None, pad_side: str | None, most_tokens: int | None) -> str:
    """Saves it in the cache, knowing how to pad and where to cut, and gives its name."""
    padding = tokenizer.padding or {"pad_id": 0, "direction": "right"}
    pad_id = padding["pad_id"] if pad_id is None else pad_id
    tokenizer.enable_padding(
        direction=pad_side or padding["direction"], pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id) or ""
    )
    # Transformers writes 10^30 for a length that it does not know.
    cut_at(tokenizer, most_tokens if most_tokens and most_tokens < 1 << 24 else MOST_TOKENS)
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
