"""Which columns of a table feed which of a model's inputs.

The preprocessing may hold under `columns` the names that they had when the model was compiled.
"""

import math
import re
import warnings
from collections.abc import Collection, Sequence

from accelc.data.tables import LABEL_NAMES, Table, key_of
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.inputs.folders import some_of
from accelc.runtime.inputs.text import Text, has_token_input
from accelc.runtime.tensors import Array, TensorSpec

COLUMNS = "columns"

_TEXT_NAMES = (
    ("text", "textpair"), ("sentence1", "sentence2"), ("question", "context"), ("premise", "hypothesis"),
    ("query", "passage"), ("text",), ("sentence",),
)  # fmt: skip
_ROW_NAMES = ("", "id", "index", "unnamed0")
_MOST_LISTED = 8


def text_columns(table: Table, taken: Collection[int] = ()) -> list[int]:
    """One, or a pair: those with a usual name, or else the only one that has sentences. Empty if none has any."""
    keys = _keys(table)
    for names in _TEXT_NAMES:
        if set(names) <= set(keys):
            return [*map(keys.index, names)]
    others = [column for column in table.columns if column not in _labels_and_ids(table) | {*taken}]
    found = [column for column in others if any(" " in cell for cell in table.cells[:1000, column])]
    if len(found) > 1:
        raise InputError(
            f"{table.path} has text in several columns: {_titles(table, found)}.",
            "Name the one for the model `text`, and a second one `text_pair`.",
        )
    if found and table.header:
        message = f"{table.path} has no column named `text`, so the texts are those below {table.title(found[0])}."
        warnings.warn(message, AccelcWarning, 2)
    return found


def texts_in(table: Table, columns: Sequence[int]) -> Sequence[Text]:
    first, *others = map(table.words, columns)
    return list(zip(first, others[0], strict=True)) if others else first


def label_columns(table: Table, width: int) -> list[int]:
    """Those with a usual name, or else the last."""
    for name in (*LABEL_NAMES, "y"):
        if len(found := _named(table, name)) == width:
            return found
    texts = {column for column, key in enumerate(_keys(table)) if any(key in names for names in _TEXT_NAMES)}
    if len(last := [column for column in table.columns if column not in texts][-width:]) < width:
        raise InputError(f"{table.path} has no labels.", "Give them in a column named `label`.")
    message = f"{table.path} has no column named `label`, so the labels are taken from its end: {_titles(table, last)}."
    warnings.warn(message, AccelcWarning, 2)
    return last


def number_columns(
    table: Table, inputs: Sequence[TensorSpec], known: Sequence[str] = (), taken: Collection[int] = ()
) -> list[int]:
    """In the order of the inputs' values. `known` are the names that those had before, and `taken` are the labels."""
    keys, widths = _keys(table), [_width(spec) for spec in inputs]
    if known and table.header and {*map(key_of, known)} & set(keys):
        if missing := [name for name in known if key_of(name) not in keys]:
            raise InputError(f"{table.path} has no column {missing[0]!r}.", f"The model takes: {', '.join(known)}.")
        return [keys.index(key_of(name)) for name in known]
    named = [_named(table, key_of(spec.name)) for spec in inputs]
    if [*map(len, named)] == widths:
        return [column for columns in named for column in columns]
    aside = _labels_and_ids(table) | {*taken}
    free = [column for column in table.columns if column not in aside and table.has_numbers(column)]
    needed = sum(filter(None, widths)) if all(widths) else len(free)
    if len(free) == needed + 1 and keys and keys[free[-1]] == "y":
        free.pop()
    if has_token_input(inputs) and (len(inputs) > 1 or len(free) != needed or not free) and table.header:
        raise InputError(
            f"{table.path} has neither a column of text nor the numbers for {'; '.join(map(str, inputs))}.",
            f"Its columns are: {_titles(table, table.columns)}. Name one `text`, or name them after the inputs.",
        )
    if len(inputs) > 1 and (table.header or not all(widths)):
        spec = next(spec for spec, columns, width in zip(inputs, named, widths, strict=True) if len(columns) != width)
        raise InputError(
            f"{table.path} does not name the columns for input {spec}.",
            "Name a column after its input, with a number for each of several: x0, x1 and so on.",
        )
    if len(free) != needed or not free:
        others = [column for column in table.columns if column not in free]
        raise InputError(
            f"{table.path} has {len(free)} columns of numbers, and the model takes {'; '.join(map(str, inputs))}.",
            f"They are: {_titles(table, free) or 'none'}."
            + f" Labels, ids and text are set aside: {_titles(table, others)}." * bool(others)
            + " Name a column of labels `label`." * (len(free) > needed),
        )
    return free


def numbers_in(table: Table, columns: Sequence[int], inputs: Sequence[TensorSpec]) -> dict[str, Array]:
    arrays, start = {}, 0
    for spec in inputs:
        own = columns[start : start + (_width(spec) or len(columns))]
        row = [size if isinstance(size, int) else -1 for size in spec.shape[1:]]
        if row.count(-1) > 1 or len(own) % math.prod(row):
            raise InputError(f"The {len(own)} columns of {table.path} cannot be arranged as a sample of {spec}.")
        arrays[spec.name] = table.numbers(own, spec.dtype).reshape(len(table.lines), *row)
        start += len(own)
    return arrays


def names_of(table: Table, columns: Sequence[int]) -> tuple[str, ...]:
    """Empty unless they tell the columns apart."""
    keys = _keys(table)
    if table.header is None or any(not keys[column] or keys.count(keys[column]) > 1 for column in columns):
        return ()
    return tuple(table.header[column] for column in columns)


def say_unused(table: Table, used: Collection[int]) -> None:
    if unused := sorted({*table.columns} - {*used}):
        message = f"Skipped {len(unused)} of the {len(table.columns)} columns of {table.path}"
        warnings.warn(f"{message}: {_titles(table, unused)}.", AccelcWarning, 2)


def _keys(table: Table) -> list[str]:
    return [*map(key_of, table.header or ())]


def _labels_and_ids(table: Table) -> set[int]:
    labels = {column for name in LABEL_NAMES for column in _named(table, name)}
    return labels | {column for column, key in enumerate(_keys(table)) if key in _ROW_NAMES}


def _named(table: Table, key: str) -> list[int]:
    """The column of this name, or else those that add a number to it, in the order of their numbers."""
    keys = _keys(table)
    if key in keys:
        return [column for column, other in enumerate(keys) if other == key]
    matches = {column: re.fullmatch(f"{key}([0-9]{{1,9}})", other) for column, other in enumerate(keys)}
    return [column for _, column in sorted((int(match[1]), column) for column, match in matches.items() if match)]


def _width(spec: TensorSpec) -> int | None:
    sizes = [size for size in spec.shape[1:] if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(spec.shape[1:]) else None


def _titles(table: Table, columns: Sequence[int]) -> str:
    return some_of([*map(table.title, columns)], _MOST_LISTED)
