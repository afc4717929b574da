"""Dataclasses to and from JSON, checked against their annotations.

The runtime may need only NumPy, which rules out a validation library.
"""

import dataclasses
import difflib
import json
import types
from functools import cache
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import numpy as np

Record = TypeVar("Record")


def to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {item.name: to_json(getattr(value, item.name)) for item in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value.name if isinstance(value, np.dtype) else value


def from_json(kind: type[Record], data: Any) -> Record:
    """Raises `ValueError`, naming the field, if `data` does not fit.

    Keys that `kind` does not have are ignored, unless one is spelt nearly as a field that is absent.
    """
    return cast(Record, _read(kind, data, kind.__name__.lower()))


_hints = cache(get_type_hints)


def _read(kind: Any, data: Any, where: str) -> Any:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind is Any or (origin is Literal and data in arguments):
        return data
    if origin in (Union, types.UnionType):
        if type(data) in arguments:
            return data
        return _read(float if float in arguments else arguments[0], data, where)
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _read_dataclass(kind, data, where)
    if origin is dict and isinstance(data, dict):
        return {key: _read(arguments[1], item, f"{where}.{key}") for key, item in data.items()}
    if origin in (list, tuple) and isinstance(data, list):
        return origin(_read(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(data))
    if origin is np.dtype and isinstance(data, str) and data in np.sctypeDict:
        return np.dtype(data)
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    raise ValueError(f"{where} cannot be {json.dumps(data)[:60]}")


def _read_dataclass(kind: Any, data: dict[str, Any], where: str) -> Any:
    values = {}
    unknown = data.keys() - _hints(kind).keys()
    for item in dataclasses.fields(kind):
        if item.name in data:
            values[item.name] = _read(_hints(kind)[item.name], data[item.name], f"{where}.{item.name}")
        elif misspelt := [key for key in unknown if difflib.get_close_matches(key.lower(), [item.name], cutoff=0.75)]:
            raise ValueError(f"{where}.{item.name} is missing; {misspelt[0]!r} may be meant for it")
        elif item.default is dataclasses.MISSING and item.default_factory is dataclasses.MISSING:
            raise ValueError(f"{where}.{item.name} is missing")
    return kind(**values)
