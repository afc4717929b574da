"""Builds models from Hugging Face, timm and torchvision, with example inputs from their own configuration."""

import difflib
import inspect
import logging
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import numpy as np
import torch
from huggingface_hub import constants, errors

from accelc.runtime.errors import (
    AccelcError,
    AccelcWarning,
    InputError,
    UnavailableError,
    did_you_mean,
    is_disk_full,
    message_of,
)
from accelc.runtime.memory import require_memory
from accelc.runtime.tensors import Array
from accelc.sources.files import PIPELINE_FILE, needs_trust
from accelc.sources.framework import model_errors, whole_pipeline
from accelc.sources.options import SourceOptions
from accelc.sources.pytorch.descriptions import PROCESSOR_FILE, processor_settings
from accelc.sources.pytorch.embeddings import MODULES_FILE, build_embedder, hub_file
from accelc.support.packages import require_extra

logger = logging.getLogger(__name__)

Built = TypeVar("Built")

_TOKENS = 128
_DECODER_TOKENS = 16
_IMAGE = (224, 224)
_DETECTOR_IMAGE = (480, 640)
_AUDIO_SECONDS = 2
_NOT_FOUND = {"RepositoryNotFoundError", "GatedRepoError", "RevisionNotFoundError", "HFValidationError"}
_NETWORK = {
    "ConnectError", "ConnectionError", "HfHubHTTPError", "LocalEntryNotFoundError", "OfflineModeIsEnabled",
    "TimeoutError", "TransportError", "URLError",
}  # fmt: skip
_BYTES_FOR_A_PARAMETER = 6
"""It is held once in fp32, with room to work on it."""


def build_hub_model(hub: str, name: str, options: SourceOptions) -> tuple[object, object]:
    pretrained = not (options.random_weights or options.weights)
    if hub == "hf":
        model = with_local_files_first(f"hf:{name}", partial(_transformer, name, pretrained, options.trust), options)
        _warn_if_embedder(model, name)
        return model, _transformer_example(model, _fetch_processor(model, name))
    if hub == "sentence-transformers":
        encoder = partial(_encoder, pretrained=pretrained, trust=options.trust)
        build_it = partial(build_embedder, name, encoder, pretrained, options.trust)
        embedder = with_local_files_first(f"{hub}:{name}", build_it, options)
        if "attention_mask" not in (example := _transformer_example(embedder.encoder, {}) or {}):
            raise InputError(f"{name} takes no text, and accelc knows only sentence-transformers models that do.")
        return embedder, example
    build = partial(_timm if hub == "timm" else _torchvision, name, pretrained)
    return with_local_files_first(f"{hub}:{name}", build, options)


def build_generative(name: str, options: SourceOptions) -> object:
    """A diffusers pipeline, or a Transformers model."""

    def build() -> object:
        if hub_file(name, PIPELINE_FILE):
            return _pipeline(name, options)
        with torch.device("meta"):  # which downloads and allocates no weights
            count = _transformer(name, pretrained=False, trust=options.trust).num_parameters()
        require_memory(f"Compiling {name}, with {count / 1e9:.3g} billion parameters,", _BYTES_FOR_A_PARAMETER * count)
        torch.manual_seed(0)
        return _transformer(name, not (options.random_weights or options.weights), options.trust)

    model: Any = with_local_files_first(f"hf:{name}", build, options)
    if hasattr(model, "main_input_name"):
        _fetch_processor(model, name)
    return model


def _pipeline(name: str, options: SourceOptions) -> object:
    require_extra("diffusers", name)
    if options.random_weights:
        raise InputError("--random-weights cannot be used with a diffusers pipeline.", "Build it in file.py:name.")
    from diffusers import DiffusionPipeline

    load: Any = partial(DiffusionPipeline.from_pretrained, name, trust_remote_code=options.trust)
    weights = [path.stem for path in Path(name).glob("unet/diffusion_pytorch_model.*")]
    variant = "fp16" if weights and all(".fp16" in stem for stem in weights) else None
    return load(variant=variant, local_files_only=constants.HF_HUB_OFFLINE)


def with_local_files_first(what: str, build: Callable[[], Built], options: SourceOptions) -> Built:
    """Hugging Face's client asks the network even for files that it has, and waits long where there is none."""
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        torch.manual_seed(0)
        return build()
    except AccelcError:
        raise
    except Exception:
        logger.debug("%s cannot be built from local files alone", what, exc_info=True)
    finally:
        constants.HF_HUB_OFFLINE = was_offline
    with model_errors(f"{what} cannot be loaded"):
        try:
            torch.manual_seed(0)
            return build()
        except Exception as error:
            if explained := _download_error(what, error, options):
                raise explained from error
            raise


def _download_error(what: str, error: BaseException, options: SourceOptions) -> AccelcError | None:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}
    if any(isinstance(link, OSError) and is_disk_full(link) for link in chain):
        return None
    if kinds & _NOT_FOUND:
        return InputError(
            f"Hugging Face has no model for {what}, or none that you may read.",
            "Check the name. For a private or gated model, log in with `hf auth login`.",
        )
    if not kinds & _NETWORK:
        return None
    hint = "Check the network, or pass --random-weights to time the same architecture without a download."
    if what.startswith(("hf:", "sentence-transformers:")):
        hint = "Check the network, or give a folder with its files. With --random-weights, only config.json is needed."
    elif options.random_weights:
        hint = "Check the network: even with --random-weights, its configuration is needed once."
    return UnavailableError(f"{what} cannot be downloaded: {message_of(chain[-1])[:200]}", hint)


def _timm(name: str, pretrained: bool) -> tuple[object, object]:
    import timm

    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}.", _nearest(name, timm.list_models()))
    if pretrained and ":" not in name and not timm.is_model_pretrained(name):
        raise InputError(f"timm has no pretrained weights for {name!r}.", "Pass --random-weights, or --weights.")
    model = timm.create_model(name, pretrained=pretrained)
    return model, _noise(model.pretrained_cfg.get("input_size", (3, 224, 224)))


def _torchvision(name: str, pretrained: bool) -> tuple[object, object]:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise InputError(f"torchvision has no model {name!r}.", _nearest(name, models.list_models()))
    weights = models.get_model_weights(name).DEFAULT
    family = models.get_model_builder(name).__module__
    extra: dict[str, Any] = {"weights_backbone": None} if ".detection." in family or ".segmentation." in family else {}
    model = models.get_model(name, weights=weights if pretrained else None, **extra)
    transforms = weights.transforms()
    side = (getattr(transforms, "crop_size", None) or [320])[-1]
    # Under the attribute and keys that timm uses, where the adapter looks for them.
    model.pretrained_cfg = {"label_names": weights.meta.get("categories")}
    if ".detection." in family:
        # They take a list of images, and normalise them themselves.
        model.register_forward_pre_hook(lambda _, given: (list(given[0]),))
        model.pretrained_cfg |= {"crop_mode": "squash", "mean": [0.0], "std": [1.0]}
        return model, np.random.default_rng(0).random((1, 3, side, side), np.float32)
    if ".video." in family:
        return model, _noise((3, 16, side, side))
    if hasattr(transforms, "crop_size"):
        model.pretrained_cfg |= {
            "input_size": (3, side, side),
            "crop_pct": side / transforms.resize_size[0],
            "interpolation": transforms.interpolation.value,
            "mean": transforms.mean,
            "std": transforms.std,
        }
    return model, _noise((3, side, side))


def _nearest(name: str, names: list[str]) -> str:
    return did_you_mean(name, difflib.get_close_matches(name.lower(), names, n=5, cutoff=0))


def _noise(sizes: tuple[int, ...]) -> object:
    return np.random.default_rng(0).standard_normal((1, *sizes), np.float32)


def _encoder(name: str, pretrained: bool, trust: bool) -> Any:
    model = _transformer(name, pretrained, trust, with_head=False)
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _warn_if_embedder(model: Any, name: str) -> None:
    is_embedder = name.lower().startswith("sentence-transformers/")
    if model.main_input_name == "input_ids" and not model.can_generate() and not is_embedder:
        with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):  # the model itself is here already
            modules = hub_file(name, MODULES_FILE)
            is_embedder = modules is not None and b"Pooling" in modules.read_bytes()
    if is_embedder:
        warnings.warn(
            f"{name} is a sentence-transformers model, and these are the outputs of its inner {type(model).__name__}. "
            f"None of them is the sentence embedding. For that, compile sentence-transformers:{name}.",
            AccelcWarning, 2,
        )  # fmt: skip


def _transformer(name: str, pretrained: bool, trust: bool, with_head: bool = True) -> Any:
    import transformers

    settings, _ = transformers.PretrainedConfig.get_config_dict(name)
    if "model_type" not in settings and hub_file(name, PIPELINE_FILE):
        raise whole_pipeline(name)
    if not trust and "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise needs_trust(f"{name} comes with Python code of its own, which")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    config.use_cache = False  # one forward pass, with tensors alone for outputs
    # The class that was saved, so that the model keeps its head.
    own = [key for key in getattr(config, "auto_map", None) or {} if key.startswith("AutoModel")] if trust else []
    classes = [*sorted(own, key=len, reverse=True), *(config.architectures or ()), "AutoModel"]
    classes = [item for item in classes if with_head or item.endswith(("AutoModel", "EncoderModel"))]
    kind = next(getattr(transformers, item) for item in classes if hasattr(transformers, item))
    remote = {"trust_remote_code": trust} if kind.__name__.startswith("Auto") else {}
    if pretrained:
        return kind.from_pretrained(name, config=config, dtype=torch.float32, weights_only=not trust, **remote)
    return (kind.from_config(config, **remote) if remote else kind(config)).float()


def _fetch_processor(model: Any, name: str) -> dict[str, Any]:
    """The settings of the model's preprocessor, downloaded unless the cache has them or knows that there are none."""
    is_text_or_local = model.main_input_name == "input_ids" or Path(name).is_dir()
    if not is_text_or_local and huggingface_hub.try_to_load_from_cache(name, PROCESSOR_FILE) is None:
        # Without them the model still compiles, and images get a warning.
        with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
            huggingface_hub.hf_hub_download(name, PROCESSOR_FILE)
    return processor_settings(name)


def _transformer_example(model: Any, processor: dict[str, Any]) -> dict[str, Array] | None:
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
