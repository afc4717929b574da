"""What a run gave."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from accelc.runtime.manifest import ModelInfo
from accelc.runtime.session import Session
from accelc.runtime.tensors import Array, Arrays, format_shape

_TOP = 5
_SAMPLES_SHOWN = 20


def describe_outputs(
    session: Session, outputs: Arrays, model: ModelInfo, images: Sequence[Path], file: Path | None
) -> dict[str, Any]:
    """`images` are the files that the samples came from, if they did."""
    classes = model.classes
    scores = next((array for array in outputs.values() if classes and array.shape[1:] == (len(classes),)), ())
    return {
        "target": session.target,
        "device": session.device,
        "engine": session.engine,
        "provider": session.provider,
        "tuned": session.tuned,
        "file": file and str(file),
        "outputs": [{"name": name, "shape": array.shape, "dtype": array.dtype.name} for name, array in outputs.items()],
        "images": [str(image) for image in images],
        "top_classes": [_top_classes(row, classes, model.multi_label) for row in scores],
    }


def outputs_report(description: dict[str, Any]) -> str:
    lines = ["Ran with {engine} on {target} ({device}).".format_map(description)]
    lines += [f"{item['name']}: {item['dtype']} {format_shape(item['shape'])}" for item in description["outputs"]]
    samples = description["top_classes"]
    titles = description["images"] or [f"Sample {index + 1}" for index in range(len(samples))]
    for title, top in zip(titles, samples[:_SAMPLES_SHOWN], strict=False):
        lines += [f"{title}:", *(f"  {item['probability']:6.1%}  {item['class']}" for item in top)]
    if len(samples) > _SAMPLES_SHOWN:
        lines.append(f"And {len(samples) - _SAMPLES_SHOWN} more, which --json lists.")
    lines.append(f"Saved to {description['file']}." if description["file"] else "Save the outputs with -o FILE.npz.")
    return "\n".join(lines)


def _top_classes(scores: Array, classes: Sequence[str], multi_label: bool) -> list[dict[str, Any]]:
    scores = scores.astype(np.float64)
    if not np.isfinite(scores).all():
        return []
    if multi_label or scores.size == 1:  # each logit is for or against
        scores = (1 + np.tanh(scores / 2)) / 2
    elif scores.min() < 0 or abs(scores.sum() - 1) > 1e-3:  # logits, and not yet probabilities
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    best = np.argsort(-scores)[:_TOP]
    return [{"index": int(index), "class": classes[index], "probability": float(scores[index])} for index in best]
