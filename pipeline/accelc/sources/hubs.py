"""Builds models from Hugging Face, timm and torchvision, with example inputs from their own configuration."""

import difflib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from accelc.runtime.errors import AccelcError, InputError, UnavailableError, did_you_mean, is_disk_full, message_of
from accelc.sources.framework import model_errors
from accelc.sources.options import SourceOptions

Built = TypeVar("Built")

_NOT_FOUND = {"RepositoryNotFoundError", "GatedRepoError", "RevisionNotFoundError", "HFValidationError"}
_NETWORK = {
    "ConnectError", "ConnectionError", "HfHubHTTPError", "LocalEntryNotFoundError", "OfflineModeIsEnabled",
    "TimeoutError", "TransportError", "URLError",
}  # fmt: skip


def build_hub_model(hub: str, name: str, options: SourceOptions) -> tuple[object, object]:
    pretrained = not (options.random_weights or options.weights)
    if hub == "hf":
        from accelc.sources.pytorch.hugging_face import build_transformer, example_for

        model = with_local_files_first(
            f"hf:{name}", partial(build_transformer, name, pretrained, options.trust), options
        )
        return model, example_for(model, name)
    build = partial(_timm if hub == "timm" else _torchvision, name, pretrained)
    return with_local_files_first(f"{hub}:{name}", build, options)


def with_local_files_first(what: str, build: Callable[[], Built], options: SourceOptions) -> Built:
    """Hugging Face's client asks the network even for files that it has, and waits long where there is none."""
    import torch
    from huggingface_hub import constants

    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        torch.manual_seed(0)
        return build()
    except AccelcError:
        raise
    except Exception:  # noqa: BLE001 (if the fault is not a missing file, it comes again below)
        pass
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
    if what.startswith("hf:"):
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
