"""What timm and Transformers models say about their own classes, images and text."""

import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tokenizers import normalizers

from accelc.data.tokenizers import keep_tokenizer
from accelc.runtime.errors import AccelcWarning, message_of
from accelc.runtime.inputs.text import TOKENIZER, TOKENIZER_FILE

PROCESSOR_FILE = "preprocessor_config.json"

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_VOCABULARIES = (
    TOKENIZER_FILE,
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)


def configuration(module: torch.nn.Module) -> dict[str, Any] | None:
    """A Transformers model's settings, without those that say only where it came from."""
    config = getattr(module, "config", None)
    if config is None or not hasattr(config, "to_diff_dict"):
        return None
    settings: dict[str, Any] = json.loads(config.to_json_string())
    return {key: value for key, value in settings.items() if key not in ("_name_or_path", "transformers_version")}


def classes(module: torch.nn.Module) -> tuple[str, ...]:
    if labels := (configuration(module) or {}).get("id2label"):
        return tuple(str(labels.get(str(index), index)) for index in range(max(map(int, labels)) + 1))
    config = getattr(module, "pretrained_cfg", None) or {}
    if config.get("label_names"):
        return tuple(map(str, config["label_names"]))
    if config.get("num_classes") == getattr(module, "num_classes", None) == 1000:
        from timm.data import ImageNetInfo

        info = ImageNetInfo()
        return tuple(info.index_to_description(index).partition(",")[0] for index in range(1000))
    return ()


def preprocessing(module: torch.nn.Module) -> dict[str, Any]:
    """In the terms of `runtime.inputs.images` and `runtime.inputs.text`."""
    return _for_images(module) | _for_text(module)


def _for_images(module: torch.nn.Module) -> dict[str, Any]:
    config = getattr(module, "pretrained_cfg", None) or {}
    if "mean" in config:
        return {
            "crop_fraction": config.get("crop_pct", 1.0),
            "keep_aspect": config.get("crop_mode") != "squash",
            "interpolation": config.get("interpolation", "bilinear"),
            "scale": 1 / 255,
            "mean": list(config["mean"]),
            "std": list(config["std"]),
        }
    processor = processor_settings(getattr(module, "name_or_path", ""))
    if "image_mean" not in processor:
        return {}
    size, crop = _side(processor.get("size")), _side(processor.get("crop_size"))
    normalises = processor.get("do_normalize", True)
    fraction = crop / size if size and crop and processor.get("do_center_crop") else processor.get("crop_pct")
    return {
        "crop_fraction": fraction or 1.0,
        "keep_aspect": fraction is not None,
        "interpolation": _RESAMPLING.get(processor.get("resample", 2), "bilinear"),
        "scale": processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0,
        "mean": processor["image_mean"] if normalises else [0.0],
        "std": processor["image_std"] if normalises else [1.0],
    }


def _for_text(module: torch.nn.Module) -> dict[str, Any]:
    """The module may be the user's own, around a Transformers model."""
    configs = (getattr(part, "config", None) for part in module.modules())
    config: Any = next((item for item in configs if getattr(item, "name_or_path", None)), None)
    if not hasattr(text := getattr(config, "text_config", config), "vocab_size"):
        return {}
    try:
        if (tokenizer := tokenizer_in(config.name_or_path)) is None:
            return {}
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # noqa: BLE001 (whatever stops Transformers here, the model itself still compiles)
        message = f"The artifact will take no text, since the tokenizer of {config.name_or_path} cannot be loaded"
        warnings.warn(f"{message}: {message_of(error)[:200]}", AccelcWarning, 2)
        return {}
    if getattr(module, "do_lower_case", False):  # sentence-transformers does that before it tokenizes
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    limits = (getattr(text, "max_position_embeddings", None), tokenizer.model_max_length)
    most = getattr(module, "max_seq_length", None) or min(limit for limit in limits if limit and limit > 0)
    pads = (tokenizer.pad_token_id, getattr(text, "pad_token_id", None), tokenizer.eos_token_id)
    pad_id = next((pad for pad in pads if pad is not None and pad >= 0), None)
    return {TOKENIZER: keep_tokenizer(backend, pad_id, tokenizer.padding_side, int(most))}


def tokenizer_in(name: str) -> Any:
    """None where there is no vocabulary, for which Transformers would make a tokenizer that knows no word."""
    from huggingface_hub import constants
    from transformers import AutoTokenizer

    def has_vocabulary() -> bool:
        return any(_local_file(name, file) for file in _VOCABULARIES)

    may_fetch = not Path(name).is_dir() and _local_file(name, "config.json") and not constants.HF_HUB_OFFLINE
    # A cached vocabulary without its settings would be read with the defaults, such as lower case.
    is_whole = has_vocabulary() and (not may_fetch or _local_file(name, "tokenizer_config.json"))
    if not (is_whole or may_fetch):
        return None
    tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=bool(is_whole), trust_remote_code=False)
    return tokenizer if has_vocabulary() else None


def processor_settings(name: str) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(file.read_bytes()) if (file := _local_file(name, PROCESSOR_FILE)) else {}
    return settings


def _local_file(name: str, file_name: str) -> Path | None:
    """In a folder or the local cache, never on the network."""
    from huggingface_hub import try_to_load_from_cache

    file: object = Path(name) / file_name
    if name and not Path(name).is_dir() and name.count("/") <= 1:
        with suppress(ValueError):  # the name of a folder that is gone
            file = try_to_load_from_cache(name, file_name)
    return Path(file) if name and isinstance(file, str | Path) and Path(file).is_file() else None


def _side(size: int | dict[str, int] | None) -> int | None:
    return size.get("shortest_edge") or size.get("height") if isinstance(size, dict) else size
