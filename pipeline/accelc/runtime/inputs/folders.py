"""Lists a folder's files, and owns up to those that are not read."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..errors import AccelcWarning

_MOST_NAMED = 3


def files_under(path: Path) -> list[Path]:
    """Every file at any depth, behind links too, with 2 before 10. A file stands for itself."""
    return sorted(_walk(path, frozenset()), key=natural_order)


def is_hidden(file: Path, folder: Path) -> bool:
    """What systems and editors leave beside a user's files, such as `._cat.jpg` and `.ipynb_checkpoints`."""
    return any(part.startswith(".") or part == "__MACOSX" for part in file.relative_to(folder).parts)


def count_skipped(folder: Path, files: Collection[Path], read: Iterable[Path], kind: str) -> int:
    """Warns of those of the folder's `files` that are not `read`."""
    taken = set(read)
    if skipped := [file.relative_to(folder).as_posix() for file in files if file not in taken]:
        message = f"Skipped {len(skipped):,} of the {len(files):,} files in {folder}, and read only {kind}"
        warnings.warn(f"{message}. Skipped: {some_of(skipped)}.", AccelcWarning, 2)
    return len(skipped)


def some_of(names: Collection[object], most: int = _MOST_NAMED) -> str:
    named = ", ".join(map(str, list(names)[:most]))
    return f"{named} and {len(names) - most:,} more" if len(names) > most else named


def natural_order(path: Path) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def _walk(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for entry in path.iterdir():
            yield from _walk(entry, above | {real})
