"""A sentence-transformers model: an encoder, then the pooling and the further steps that its `modules.json` lists."""

import json
import warnings
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from torch import Tensor, nn

from accelc.runtime.errors import AccelcWarning, InputError, message_of
from accelc.sources.pytorch.files import load_weights

MODULES_FILE = "modules.json"

_EMBEDDING = "sentence_embedding"
_OWN_CODE = "Load it with the sentence-transformers package in file.py:name, and compile that."
# Older versions save a flag for each mode, and join the results in this order.
_POOLING_FLAGS = {
    "cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens", "lasttoken": "lasttoken",
}  # fmt: skip


class SentenceEmbedder(nn.Module):
    def __init__(self, encoder: Any, modes: list[str], steps: list[nn.Module], settings: dict[str, Any]) -> None:
        super().__init__()
        self.encoder, self.modes, self.steps = encoder, modes, nn.Sequential(*steps)
        # For its tokenizer.
        self.max_seq_length, self.do_lower_case = settings.get("max_seq_length"), settings.get("do_lower_case")

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        mask = attention_mask[..., None].to(tokens.dtype)
        return {_EMBEDDING: self.steps(torch.cat([_pooled(mode, tokens, mask) for mode in self.modes], 1))}


def _pooled(mode: str, tokens: Tensor, mask: Tensor) -> Tensor:
    """All but the maximum are weighted means, wherever the padding lies."""
    if mode == "max":
        return tokens.masked_fill(mask == 0, -torch.inf).amax(1)
    weights = mask
    if mode == "weightedmean":
        weights = mask * mask.cumsum(1)
    elif mode in ("cls", "lasttoken"):
        weights = mask * (mask.cumsum(1) == (1 if mode == "cls" else mask.sum(1, keepdim=True)))
    total = weights.sum(1).clamp(min=1e-9)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Dense(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        activation = settings.get("activation_function", "torch.nn.Tanh")
        kind = getattr(nn, activation.rpartition(".")[2], None) if activation.startswith("torch.") else None
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise InputError(f"The model's Dense module has the activation {activation}, not one of torch.nn's.")
        self.activation = kind()
        projection = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)
        self.residual = projection if settings.get("use_residual") else None

    def forward(self, x: Tensor) -> Any:
        result = self.activation(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class _LayerNorm(nn.Sequential):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings["dimension"])


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


_STEPS: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    "Dense": _Dense, "LayerNorm": _LayerNorm, "Normalize": lambda _: _Normalize(), "Dropout": lambda _: nn.Identity(),
}  # fmt: skip


def build_embedder(name: str, load_encoder: Callable[[str], Any], pretrained: bool, trust: bool) -> SentenceEmbedder:
    """`name` is a model on the hub or a folder, and so is what `load_encoder` takes."""
    (_, first), (_, pooling), *rest = _modules(name)
    steps = []
    for kind, folder in rest:
        settings = _read(name, folder / "config.json") or {}
        if {settings.get("module_input_name"), settings.get("module_output_name")} - {None, _EMBEDDING}:
            raise InputError(f"The {kind} module of {name} works on something other than the embedding.", _OWN_CODE)
        steps.append(step := _STEPS[kind](settings))
        if pretrained and step.state_dict():
            file = hub_file(name, folder / "model.safetensors") or hub_file(name, folder / "pytorch_model.bin")
            if file is None:
                raise InputError(f"{name} lacks the weights of its {kind} module, {folder / 'model.safetensors'}.")
            load_weights(step, file, trust)
    modes, settings = _pooling_modes(name, pooling), _read(name, first / "sentence_bert_config.json") or {}
    is_plain = settings.get("transformer_task", "feature-extraction") == "feature-extraction"
    if not is_plain or settings.get("module_output_name", "token_embeddings") != "token_embeddings":
        raise InputError(f"The Transformer module of {name} gives something other than token embeddings.", _OWN_CODE)
    overall = _read(name, PurePosixPath("config_sentence_transformers.json")) or {}
    embedder = SentenceEmbedder(load_encoder(_folder(name, first)), modes, steps, settings)
    if prompt := (overall.get("prompts") or {}).get(overall.get("default_prompt_name")):
        warnings.warn(f"{name} expects {prompt!r} before each text, and accelc does not add it.", AccelcWarning, 2)
    return embedder


def _modules(name: str) -> list[tuple[str, PurePosixPath]]:
    """The kind and the folder of each."""
    if (listed := _read(name, PurePosixPath(MODULES_FILE))) is None:
        raise InputError(
            f"{name} has no {MODULES_FILE}, so it is not a sentence-transformers model.",
            f"Check the name, or compile it as hf:{name}.",
        )
    if not isinstance(listed, list) or not all(isinstance(item, dict) and "type" in item for item in listed):
        raise InputError(f"The {MODULES_FILE} of {name} is not a list of modules, each with its type.")
    types, folders = [str(item["type"]) for item in listed], [PurePosixPath(item.get("path", "")) for item in listed]
    kinds = [item.rpartition(".")[2] if item.startswith("sentence_transformers.") else item for item in types]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= _STEPS.keys():
        raise InputError(
            f"{name} has the modules {', '.join(kinds) or 'none'}, and accelc knows only Transformer, then Pooling, "
            f"then any of {', '.join(_STEPS)}.", _OWN_CODE,
        )  # fmt: skip
    if outside := [folder for folder in folders if folder.is_absolute() or ".." in folder.parts]:
        raise InputError(f"The {MODULES_FILE} of {name} points outside the model's folder, to {outside[0]}.")
    return list(zip(kinds, folders, strict=True))


def _pooling_modes(name: str, folder: PurePosixPath) -> list[str]:
    if (settings := _read(name, folder / "config.json")) is None:
        raise InputError(f"{name} lacks {folder / 'config.json'}, which says how it pools its tokens.")
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if settings.get(f"pooling_mode_{flag}")]
    named = settings.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := [mode for mode in modes if mode not in _POOLING_FLAGS]:
        raise InputError(f"{name} pools its tokens by {unknown[0]!r}, which accelc does not know.", _OWN_CODE)
    if not settings.get("include_prompt", True):
        warnings.warn(f"{name} leaves a prompt's tokens out of its pooling, and accelc pools all.", AccelcWarning, 2)
    return modes


def _folder(name: str, inner: PurePosixPath) -> str:
    if not inner.parts:
        return name
    root = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=f"{inner}/*")
    return str(Path(root, inner))


def _read(name: str, file: PurePosixPath) -> Any:
    path = hub_file(name, file)
    try:
        return path and json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} of {name} cannot be read: {message_of(error)}") from error


def hub_file(name: str, file: PurePosixPath | str) -> Path | None:
    """None if the model has no such file. The network is asked only if the cache does not know."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        found = try_to_load_from_cache(name, str(file)) or hf_hub_download(name, str(file))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:  # a mirror gives the status alone, without the hub's code for it
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND:
            return None
        raise
    return Path(found) if isinstance(found, str) else None
