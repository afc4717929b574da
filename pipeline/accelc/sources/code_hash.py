"""A hash of what a model's Python code does, as far as that can be told without running it."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from accelc.sources.examples import is_tensor, to_numpy

_PLAIN = (bool, int, float, complex, str, bytes, type(None), Enum, range, slice)


class CodeHash:
    """Follows the user's own classes and functions to all that they name. An installed library counts by name alone.

    Line numbers, comments and file names do not count, so moving a model or editing code beside it changes nothing.
    """

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._seen: dict[int, object] = {}

    def hexdigest(self) -> str:
        return self._digest.hexdigest()[:32]

    def skip(self, objects: Iterable[object]) -> None:
        """For those that the caller accounts for itself."""
        self._seen.update((id(item), item) for item in objects)

    def add(self, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self._digest.update(f"{value!r};".encode(errors="backslashreplace"))
        elif isinstance(value, tuple):
            self._add_all(value)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._add_object(value)

    def _add_all(self, values: Iterable[object]) -> None:
        for value in values:
            self.add(value)
        self.add("end")

    def _add_object(self, value: Any) -> None:
        if isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, CodeType):
            self._add_all((value.co_code, value.co_names, value.co_consts))
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._add_all((value.__func__, getattr(value, "__self__", None)))
        elif isinstance(value, property):
            self.add(value.fget)
        elif isinstance(value, partial):
            self._add_all((value.func, value.args, value.keywords))
        elif isinstance(value, ModuleType):
            self.add(value.__name__)
        elif isinstance(value, Mapping):
            # Keys that are numbers are often those of hooks, drawn from a counter.
            self._add_all((key if isinstance(key, str) else None, item) for key, item in value.items())
        elif isinstance(value, list):
            self._add_all(value)
        elif isinstance(value, set | frozenset):
            self._add_all(sorted(repr(item) for item in value if isinstance(item, _PLAIN)))
        elif is_tensor(value) and hasattr(value, "__array__") and "Keras" not in type(value).__name__:
            array = to_numpy(value)
            self.add((str(array.dtype), array.shape))
            self._digest.update(repr(array).encode() if array.dtype.hasobject else array.ravel().view("u1").data)
        else:
            self._add_all((type(value), getattr(value, "__name__", None), getattr(value, "__wrapped__", None)))
            if is_users(type(value).__module__) or isinstance(value, SimpleNamespace):
                self.add(getattr(value, "__dict__", None))

    def _add_class(self, kind: type) -> None:
        self.add(kind.__qualname__)
        if is_users(kind.__module__):
            self._add_all(kind.__bases__)
            self._add_all(item for item in vars(kind).items() if not item[0].startswith("__") or item[0] == "__call__")

    def _add_function(self, function: FunctionType) -> None:
        if not is_users(function.__globals__.get("__name__", "")):
            self.add((function.__qualname__, getattr(function, "__wrapped__", None)))
            return
        self._add_all((function.__code__, function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                self.add(cell.cell_contents)
        names = _names_in(function.__code__)
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            self.add(value)
            if isinstance(value, ModuleType) and is_users(value.__name__):
                self._add_all(vars(value).get(name) for name in names)


def _names_in(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for item in code.co_consts if isinstance(item, CodeType) for name in _names_in(item)),
    ]


@cache
def is_users(module: str) -> bool:
    if module.partition(".")[0] in sys.stdlib_module_names - {"__main__"} or module.startswith("accelc."):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return "." not in module or is_users(module.partition(".")[0])
    # By name, since PYTHONPATH or a .pth file may lead to another environment's libraries.
    return {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
