"""Photographs and sentences that come with packages, in two sets that have no source in common."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage.data
import sklearn.datasets
from PIL import Image

_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def photographs(count: int, for_calibration: bool) -> dict[str, np.ndarray]:
    """Crops of scikit-image's and scikit-learn's sample photographs."""
    china, flower = sklearn.datasets.load_sample_images().images
    data = skimage.data
    if for_calibration:
        pictures = [data.astronaut(), data.coffee(), china, data.coins(), data.stereo_motorcycle()[0]]
    else:
        pictures = [data.chelsea(), data.rocket(), flower, data.camera(), data.hubble_deep_field(), data.clock()]
    return _crops([Image.fromarray(picture) for picture in pictures], count)


def photographs_in(folder: Path, count: int) -> dict[str, np.ndarray]:
    return _crops([Image.open(path) for path in sorted(folder.glob("*.jpg"))], count)


def _crops(pictures: list[Image.Image], count: int) -> dict[str, np.ndarray]:
    """As ImageNet models want them."""
    random, crops, pictures = np.random.default_rng(0), [], [picture.convert("RGB") for picture in pictures]
    for number in range(count):
        picture = pictures[number % len(pictures)]
        side = int(min(picture.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in picture.size)
        crop = picture.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
        crops.append((np.asarray(crop, np.float32) / 255 - _MEAN) / _STD)
    return {"x": np.ascontiguousarray(np.stack(crops).transpose(0, 3, 1, 2))}


def texts(count: int, for_calibration: bool) -> list[str]:
    """Sentences of the Python language reference. Few have a clear sentiment."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;-]{40,300}\.", text)))
    np.random.default_rng(0).shuffle(found)
    return found[int(for_calibration) :: 2][:count]


def sentences(count: int, for_calibration: bool) -> dict[str, np.ndarray]:
    """`texts`, as DistilBERT's tokens."""
    from transformers import AutoTokenizer

    from accelc_models.distilbert import NAME, TOKENS

    chosen = texts(count, for_calibration)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(chosen, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np")
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}
