"""Finds the classes of training data: in the names of folders, or in a table's column."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from accelc.runtime.errors import InputError
from accelc.runtime.inputs.folders import count_skipped, files_under, is_hidden, some_of
from accelc.runtime.inputs.images import images_among

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


def images_by_class(root: Path) -> dict[str, list[Path]]:
    """In the order of the classes' names. Empty if `root` has no folders."""
    files = files_under(root)
    folders = sorted(item.name for item in root.iterdir() if item.is_dir() and not is_hidden(item, root))
    found: dict[str, list[Path]] = {name: [] for name in folders}
    for image in images_among((file for file in files if file.parent != root), root):
        found[image.relative_to(root).parts[0]].append(image)
    _refuse_splits(root, found)
    for name in (name for name in found if not found[name]):
        held = [file.name for file in files_under(root / name)]
        raise InputError(
            f"The class {name!r} in {root} is empty: it has no image that Pillow reads.",
            f"It has {some_of(held) or 'no files'}. Give it images, or remove its folder.",
        )
    if found:
        count_skipped(root, files, (image for images in found.values() for image in images), "the classes' images")
    return found


def classes_among(labels: Sequence[str], of_the_model: Sequence[str]) -> tuple[str, ...]:
    """The model's own, if the labels are among them. Otherwise the labels, each once, in the order of their names."""
    spellings = {_plain(label): label for label in reversed(dict.fromkeys(labels))}
    if spellings.keys() <= {*map(_plain, of_the_model)}:
        return tuple(of_the_model)
    return tuple(spellings[name] for name in sorted(spellings))


def class_numbers(path: Path, labels: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Letter case matters only where it tells two classes apart."""
    numbers = {_plain(name): number for number, name in enumerate(classes)}
    numbers |= {name: number for number, name in enumerate(classes)}
    for label in dict.fromkeys(labels):
        if label not in numbers and _plain(label) not in numbers:
            raise InputError(f"{path} has the class {label!r}, which the training data does not.")
    return [numbers[label if label in numbers else _plain(label)] for label in labels]


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _refuse_splits(root: Path, found: dict[str, list[Path]]) -> None:
    """`train` can be a class too, and a class may keep its images in folders of its own."""
    inner = {
        name: {image.relative_to(root / name).parts[0] for image in images}
        for name, images in found.items()
        if images and all(image.parent != root / name for image in images)
    }
    named = [name for name in found if name.lower() in _SPLITS]
    are_alike = len(inner) == len(found) > 1 and len(set.intersection(*inner.values())) > 1
    if len(named) > 1 or any(len(inner.get(name, ())) > 1 for name in named) or are_alike:
        parts = named or list(found)
        first = next((name for name in parts if name.lower().startswith("train")), parts[0])
        held_out = "".join(f" --validate {root / name}" for name in [name for name in parts if name != first][:1])
        raise InputError(
            f"{root} holds {some_of([f'{name}/' for name in parts])}, which are parts of a data set and not classes.",
            f"Give --data {root / first}{held_out}.",
        )
