"""Builds a Transformers model, and works out its example inputs from its configuration."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array
from accelc.sources.pytorch.descriptions import PROCESSOR_FILE, processor_settings

_TOKENS = 128
_DECODER_TOKENS = 16
_IMAGE = (224, 224)
_DETECTOR_IMAGE = (480, 640)
_AUDIO_SECONDS = 2


def build_transformer(name: str, pretrained: bool, trust: bool) -> Any:
    settings, _ = transformers.PretrainedConfig.get_config_dict(name)
    if not trust and "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name} comes with Python code of its own, which would run on this machine.",
            "If you trust its author, pass --trust.",
        )
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    config.use_cache = False  # one forward pass, with tensors alone for outputs
    kind = _model_class(config, trust)
    remote = {"trust_remote_code": trust} if kind.__name__.startswith("Auto") else {}
    if pretrained:
        return kind.from_pretrained(name, config=config, dtype=torch.float32, weights_only=not trust, **remote)
    return (kind.from_config(config, **remote) if remote else kind(config)).float()


def example_for(model: Any, name: str) -> dict[str, Array] | None:
    """Also fetches the settings of the model's preprocessor, unless the cache has them or knows that there are none."""
    is_text_or_local = model.main_input_name == "input_ids" or Path(name).is_dir()
    if not is_text_or_local and huggingface_hub.try_to_load_from_cache(name, PROCESSOR_FILE) is None:
        # Without them the model still compiles, and images get a warning.
        with suppress(huggingface_hub.errors.EntryNotFoundError, huggingface_hub.errors.HfHubHTTPError):
            huggingface_hub.hf_hub_download(name, PROCESSOR_FILE)
    return _example(model, processor_settings(name))


def _model_class(config: Any, trust: bool) -> Any:
    """The class that was saved, so that the model keeps its head."""
    own = [key for key in getattr(config, "auto_map", None) or {} if key.startswith("AutoModel")] if trust else []
    names = [*sorted(own, key=len, reverse=True), *(config.architectures or ()), "AutoModel"]
    return next(getattr(transformers, name) for name in names if hasattr(transformers, name))


def _example(model: Any, processor: dict[str, Any]) -> dict[str, Array] | None:
    config, random = model.config, np.random.default_rng(0)
    arguments = inspect.signature(model.forward).parameters
    example: dict[str, Array] = {}
    main = model.main_input_name
    if main == "input_ids":
        text = getattr(config, "text_config", config)
        length = min(_TOKENS, (getattr(text, "max_position_embeddings", None) or _TOKENS + 2) - 2)
        example = {
            main: random.integers(3, text.vocab_size, (1, length)),
            "attention_mask": np.ones((1, length), np.int64),
        }
        if "token_type_ids" in arguments and getattr(text, "type_vocab_size", 0) > 1:
            example["token_type_ids"] = (np.arange(length) >= length // 2).astype(np.int64)[None]
    if main == "pixel_values" or ("pixel_values" in arguments and hasattr(config, "vision_config")):
        example["pixel_values"] = random.standard_normal(_image_shape(model, processor), np.float32)
    elif main == "input_values":
        example[main] = random.standard_normal((1, _AUDIO_SECONDS * processor.get("sampling_rate", 16000)), np.float32)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        example[main] = random.standard_normal((1, config.num_mel_bins, 2 * config.max_source_positions), np.float32)
    if config.is_encoder_decoder and "decoder_input_ids" in arguments:
        words = getattr(config, "decoder", config).vocab_size
        example["decoder_input_ids"] = random.integers(3, words, (1, _DECODER_TOKENS))
    return {name: array for name, array in example.items() if name in arguments} or None


def _image_shape(model: Any, processor: dict[str, Any]) -> tuple[int, ...]:
    config = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", model.config)
    size = processor.get("crop_size") if processor.get("do_center_crop") else processor.get("size")
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else None
    if "ForObjectDetection" in type(model).__name__ and not isinstance(size, tuple):
        size = _DETECTOR_IMAGE
    size = size or getattr(config, "image_size", None) or _IMAGE
    return (1, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
