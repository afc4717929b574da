"""Says how a file's weights differ from a model's."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import format_shape

Shapes = Mapping[str, tuple[int, ...]]

_SHOWN = 6


def mismatches(model: Shapes, file: Shapes) -> list[str]:
    problems = [
        f"{key} is {format_shape(file[key])} in the file and {format_shape(shape)} in the model"
        for key, shape in model.items()
        if file.get(key, shape) != shape
    ]
    missing = [f"{key} is not in the file" for key in model if key not in file]
    unknown = [f"{key} is not in the model" for key in file if key not in model]
    # In turn, so that the first few show both spellings of a renamed key.
    return problems + [problem for pair in zip_longest(missing, unknown) for problem in pair if problem]


def misfit_error(path: Path, problems: Sequence[str]) -> InputError:
    more = [f"and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
    return InputError("\n  ".join([f"The weights in {path} do not fit the model:", *problems[:_SHOWN], *more]))
