"""What a run gave."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..boxes import detection_outputs, detections_in
from ..manifest import ModelInfo
from ..session import Session
from ..tensors import Array, Arrays, format_shape
from .samples import Samples
from .text import role_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TOP = 5
_SAMPLES_SHOWN = 20
_VALUES_SHOWN = 6
_TITLE_WIDTH = 80


def describe_outputs(
    session: Session, outputs: Arrays, model: ModelInfo, samples: Samples, file: Path | None
) -> dict[str, Any]:
    classes, apart = model.classes, _apart(session, outputs, len(samples.images))
    detections = [_detections(each, classes) for each in apart]
    arrays = [] if any(detections) else outputs.values()
    scores = next((array for array in arrays if classes and array.shape[1:] == (len(classes),)), ())
    return {
        "target": session.target,
        "device": session.device,
        "engine": session.engine,
        "provider": session.provider,
        "tuned": session.tuned,
        "file": file and str(file),
        "outputs": [{"name": name, "shape": array.shape, "dtype": array.dtype.name} for name, array in outputs.items()],
        "images": [str(image) for image in samples.images],
        "texts": list(samples.texts),
        "truncated": samples.truncated,
        "skipped_files": samples.skipped_files,
        "top_classes": [_top_classes(row, classes, model.multi_label) for row in scores],
        "detections": detections if None not in detections else [],
        **_by_token(outputs, samples, classes),
    }


def outputs_report(description: dict[str, Any], outputs: Arrays, samples: Samples, has_json: bool = True) -> str:
    lines = ["Ran with {engine} on {target} ({device}).".format_map(description), *_shapes(description["outputs"])]
    results = (
        [[f"{item['probability']:6.1%}  {item['class']}" for item in top] for top in description["top_classes"]]
        or [
            [*map(_detection, found[:_TOP]), *_more(found)] or ["Nothing found."] for found in description["detections"]
        ]
        or [[f"{item['probability']:6.1%}  {item['token']!r}" for item in top] for top in description["top_tokens"]]
        or [[" ".join(f"{token}/{name}" for token, name in row)] for row in description["token_classes"]]
        or _first_values(outputs, samples)
    )
    titles = description["images"] or [*map(_title, samples.texts)] or [f"Sample {n + 1}" for n in range(len(results))]
    for title, result in zip(titles, results[:_SAMPLES_SHOWN], strict=False):
        lines += [f"{title}:", *(f"  {line}" for line in result)]
    if len(results) > _SAMPLES_SHOWN:
        is_listed = any(description[key] for key in ("top_classes", "detections", "top_tokens", "token_classes"))
        lines.append(f"And {len(results) - _SAMPLES_SHOWN} more{', which --json lists' * (is_listed and has_json)}.")
    lines.append(f"Saved to {description['file']}." if description["file"] else "Save the outputs with -o FILE.npz.")
    return "\n".join(lines)


def _apart(session: Session, outputs: Arrays, images: int) -> list[dict[str, Array]]:
    """Each image's outputs, whether `run_all` joined them or gave them as `NAME/0` and so on."""

    def own(name: str, rank: int, index: int) -> Array:
        if name not in outputs:
            return outputs[f"{name}/{index}"]
        return outputs[name][index] if outputs[name].ndim > rank else outputs[name][index : index + 1]

    if images == 1:
        return [dict(outputs)]
    if any(spec.name in outputs and outputs[spec.name].shape[:1] != (images,) for spec in session.outputs):
        return []
    return [{spec.name: own(spec.name, len(spec.shape), index) for spec in session.outputs} for index in range(images)]


def _shapes(outputs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """One line stands for `NAME/0`, `NAME/1` and so on."""
    names = {item["name"] for item in outputs}
    groups: dict[str, list[dict[str, Any]]] = {}
    for item in outputs:
        stem, _, number = item["name"].rpartition("/")
        groups.setdefault(stem if number.isdecimal() and f"{stem}/0" in names else item["name"], []).append(item)
    for group in groups.values():
        name = " to ".join(dict.fromkeys((group[0]["name"], group[-1]["name"])))
        shapes = ", ".join(format_shape(item["shape"]) for item in group[:_VALUES_SHOWN])
        yield f"{name}: {group[0]['dtype']} {shapes}{', ...' * (len(group) > _VALUES_SHOWN)}"


def _top_classes(scores: Array, classes: Sequence[str], multi_label: bool) -> list[dict[str, Any]]:
    return [{"index": index, "class": classes[index], "probability": p} for index, p in _likeliest(scores, multi_label)]


def _likeliest(scores: Array, multi_label: bool = False) -> list[tuple[int, float]]:
    scores = scores.astype(np.float64)
    if not np.isfinite(scores).all():
        return []
    if multi_label or scores.size == 1:  # each logit is for or against
        scores = (1 + np.tanh(scores / 2)) / 2
    elif scores.min() < 0 or abs(scores.sum() - 1) > 1e-3:  # logits, and not yet probabilities
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    return [(int(index), float(scores[index])) for index in np.argsort(-scores)[:_TOP]]


def _detections(outputs: Arrays, classes: Sequence[str]) -> list[dict[str, Any]] | None:
    """The best first. None if these are no detections."""
    if not (names := detection_outputs(outputs)) or not all(np.isfinite(outputs[name]).all() for name in names):
        return None
    found = detections_in(outputs, names)[0]
    return [
        {
            "class": classes[label] if 0 <= (label := int(found.labels[index])) < len(classes) else str(label),
            "score": float(found.scores[index]),
            "box": found.boxes[index].tolist(),
        }
        for index in np.argsort(-found.scores, kind="stable")
    ]


def _detection(item: dict[str, Any]) -> str:
    return f"{item['score']:6.3f}  {item['class']} at [{', '.join(f'{side:.4g}' for side in item['box'])}]"


def _more(found: Sequence[object]) -> list[str]:
    return [f"And {len(found) - _TOP} more."] if len(found) > _TOP else []


def _by_token(outputs: Arrays, samples: Samples, classes: Sequence[str]) -> dict[str, list[Any]]:
    """From an output that has scores for each token: a language model's, or a tagger's."""
    found: dict[str, list[Any]] = {"top_tokens": [], "token_classes": []}
    if (tokenizer := samples.tokenizer) is None:
        return found
    arrays = {role_of(name): array for name, array in samples.arrays.items()}
    ids = arrays["ids"]
    places = [*map(np.flatnonzero, arrays.get("mask", ids != (tokenizer.padding or {}).get("pad_id")))]
    for scores in (array for array in outputs.values() if array.ndim == 3 and array.shape[:2] == ids.shape):
        rows = [(ids[row, real].tolist(), scores[row, real]) for row, real in enumerate(places)]
        if scores.shape[2] == len(classes):
            return found | {"token_classes": [_token_classes(tokenizer, *row, classes) for row in rows]}
        if 0.9 < scores.shape[2] / tokenizer.get_vocab_size() < 1.1:
            guesses = [_top_tokens(tokenizer, *row) for row in rows]
            return found | {"top_tokens": guesses if any(guesses) else []}
    return found


def _token_classes(tokenizer: "Tokenizer", ids: list[int], scores: Array, classes: Sequence[str]) -> list[list[str]]:
    words = [(token, row) for token, row in zip(ids, scores, strict=True) if tokenizer.decode([token])]
    return [[str(tokenizer.id_to_token(token)), classes[row.argmax()]] for token, row in words]


def _top_tokens(tokenizer: "Tokenizer", ids: list[int], scores: Array) -> list[dict[str, Any]]:
    """For the first mask token, or else for what follows a text that the tokenizer has not closed."""
    special = {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
    masks = [place for place, token in enumerate(ids) if "mask" in special.get(token, "").lower()]
    if not masks and (not ids or ids[-1] in special):
        return []
    best = _likeliest(scores[masks[0] if masks else -1])
    return [{"index": n, "token": tokenizer.decode([n], skip_special_tokens=False), "probability": p} for n, p in best]


def _first_values(outputs: Arrays, samples: Samples) -> list[list[str]]:
    """For text and tables, of the outputs that have a number or a row of them for each sample."""
    count = len(next(iter(samples.arrays.values()))) if samples.texts or samples.columns is not None else 0
    rows = {name: array for name, array in outputs.items() if array.shape[:1] == (count,) and array.ndim <= 2}

    def shown(values: Array) -> str:
        first = [
            f"{value:.6g}" if isinstance(value, float) else str(value) for value in values[:_VALUES_SHOWN].tolist()
        ]
        return ", ".join(first + ["..."] * (len(values) > _VALUES_SHOWN))

    return [
        [f"{name}: {shown(array[index : index + 1].ravel())}" for name, array in rows.items()]
        for index in range(count if rows else 0)
    ]


def _title(text: str | tuple[str, str]) -> str:
    line = text if isinstance(text, str) else " | ".join(text)
    return repr(line if len(line) <= _TITLE_WIDTH else f"{line[: _TITLE_WIDTH - 3]}...")
