"""Names the tensors in nested inputs and outputs, for any framework."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from accelc.data.samples import image_files, read_arrays
from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array
from accelc.sources.options import SourceOptions, given_shapes

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def is_tensor(value: object) -> bool:
    """PyTorch's nested tensors are none: they raise an error when asked for their shape."""
    return not getattr(value, "is_nested", False) and hasattr(value, "shape") and hasattr(value, "dtype")


def to_numpy(tensor: Any) -> Array:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if "bfloat16" in str(tensor.dtype) else tensor
    return np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def map_tensors(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """Rebuilds `value` with each tensor changed. A tensor's name is its path, such as `pair_0`."""

    def inner(key: object, item: Any) -> Any:
        return map_tensors(item, change, f"{name}_{key}" if name else str(key))

    if is_tensor(value):
        return change(name, value)
    if isinstance(value, Mapping):
        return {key: inner(key, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(inner, value._fields, value))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(inner(index, item) for index, item in enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{key: inner(key, getattr(value, key)) for key in names})
    return value


def named_tensors(value: object, name: str = "") -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def note(path: str, tensor: Any) -> Any:
        found.append((path, tensor))
        return tensor

    map_tensors(value, note, name)
    return found


def arrays_in(value: object) -> list[Array]:
    """Copies, since a model may go on to write to its tensors."""
    return [to_numpy(tensor).copy() for _, tensor in named_tensors(value)]


def named_outputs(result: object, input_names: Sequence[str]) -> dict[str, Any]:
    """Under their keys or fields, where they have them. ONNX needs every name to differ, from the inputs' too."""
    is_plain = is_tensor(result) or (isinstance(result, list | tuple) and not hasattr(result, "_fields"))
    outputs: dict[str, Any] = {}
    for name, tensor in named_tensors(result, "output" if is_plain else ""):
        while not name or name in outputs or name in input_names:
            name += "_output"
        outputs[name] = tensor
    if not outputs:
        raise InputError(f"The model returns a {type(result).__name__}, with no tensor in it.")
    return outputs


def portable(example_inputs: object) -> object:
    """With NumPy arrays for tensors, so that it can be sent to a worker."""
    return map_tensors(example_inputs, lambda _, tensor: to_numpy(tensor))


class ExampleCall:
    """Example arguments, in which the tensors can be replaced by name."""

    def __init__(self, function: Callable[..., Any], example: object) -> None:
        parameters = _parameters_of(function)
        if isinstance(example, Mapping):
            args, kwargs = (), dict(example)
        else:
            args, kwargs = (tuple(example) if isinstance(example, tuple | list) else (example,)), {}
        if parameters is not None:
            args, kwargs = _bind(inspect.Signature(parameters), args, kwargs)
        names = [item.name for item in parameters or () if item.kind < inspect.Parameter.VAR_POSITIONAL]
        extra = ["input"] if len(args) == 1 else [f"input_{index}" for index in range(len(names), len(args))]
        self._positional = [*names, *extra][: len(args)]
        self._arguments: Any = portable({**dict(zip(self._positional, args, strict=True)), **kwargs})
        tensors = named_tensors(self._arguments)
        self.examples: dict[str, Array] = dict(tensors)
        self.constants = map_tensors(self._arguments, lambda name, _: name)
        if not tensors or len(self.examples) < len(tensors):
            raise InputError("The example inputs must hold at least one tensor, and no two of the same name.")

    def __call__(self, function: Callable[..., Any], tensors: Mapping[str, Any]) -> Any:
        arguments = map_tensors(self._arguments, lambda name, _: tensors[name])
        return function(*[arguments.pop(name) for name in self._positional], **arguments)


def _parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # native code does not say
        return None


def example_from_options(function: Callable[..., Any], options: SourceOptions) -> object:
    """For a model that came without example inputs: what --inputs or --shape say about them."""
    parameters = [item for item in _parameters_of(function) or () if item.kind not in _VARIADIC]
    names = [item.name for item in parameters] or ["input"]
    arrays: dict[str, Array] = {}
    if options.inputs is not None and not image_files(options.inputs):  # an image has no shape of its own
        arrays = {name: rows[:1] for name, rows in read_arrays(options.inputs, names).items()}
    for name, sizes in given_shapes(names, options.shapes).items():
        arrays.setdefault(name, _blank(name, sizes))
    required = [item.name for item in parameters if item.default is item.empty]
    if missing := [name for name in required if name not in arrays] or ([] if arrays else names[:1]):
        raise InputError(
            f"The model does not say what shape its input {missing[0]!r} has.",
            f"Give --shape {missing[0]}=1x3x224x224 with the right sizes, or --inputs, or return (model, inputs).",
        )
    return arrays if parameters else tuple(arrays.values())


def _blank(name: str, sizes: tuple[int, ...]) -> Array:
    words = set(name.lower().split("_"))
    if "mask" in words:
        return np.ones(sizes, np.int64 if "attention" in words else np.float32)
    if words & {"ids", "idx", "index", "indices", "tokens"}:
        return np.zeros(sizes, np.int64)
    return np.random.default_rng(0).standard_normal(sizes, np.float32)


def _bind(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Also takes a dict that is itself the one argument, a pair (args, kwargs), and keyword-only ones by position."""
    named = [name for name, item in signature.parameters.items() if item.kind not in _VARIADIC]
    readings = [(args, kwargs)]
    if kwargs:
        readings.append(((kwargs,), {}))
    else:
        if len(args) == 2 and isinstance(args[0], tuple) and isinstance(args[1], Mapping):
            readings.append((args[0], dict(args[1])))
        if args and isinstance(args[-1], Mapping):
            readings.append((args[:-1], dict(args[-1])))
        readings.append(((), dict(zip(named, args, strict=True))) if len(args) == len(named) else ((args,), {}))
    errors = []
    for positional, keywords in readings:
        try:
            bound = signature.bind(*positional, **keywords)
        except TypeError as error:
            errors.append(error)
        else:
            return bound.args, bound.kwargs
    raise InputError(
        f"The example inputs do not fit the model: {errors[0]}.", f"Its arguments are: {', '.join(named)}."
    )
