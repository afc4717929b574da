"""What timm and Transformers models say about their own classes and images."""

import json
from pathlib import Path
from typing import Any

import torch

PROCESSOR_FILE = "preprocessor_config.json"

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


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
    """In the terms of `accelc.data.images`."""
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


def processor_settings(name: str) -> dict[str, Any]:
    """From a folder or the local cache, never from the network."""
    from huggingface_hub import try_to_load_from_cache

    file: object = Path(name) / PROCESSOR_FILE
    if name and not Path(name).is_dir() and name.count("/") <= 1:
        file = try_to_load_from_cache(name, PROCESSOR_FILE)
    if not name or not isinstance(file, str | Path) or not Path(file).is_file():
        return {}
    settings: dict[str, Any] = json.loads(Path(file).read_bytes())
    return settings


def _side(size: int | dict[str, int] | None) -> int | None:
    return size.get("shortest_edge") or size.get("height") if isinstance(size, dict) else size
