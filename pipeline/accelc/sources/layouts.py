"""A model's inputs, from its examples or as its file declares them, and the sets of shapes to export it for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, AxisRange, Signature, TensorSpec, format_shape
from accelc.sources.examples import named_tensors, to_numpy
from accelc.sources.options import GivenAxis, SourceOptions, given_shapes, known_input, parse_dynamic

BATCH = "batch"

Declared = tuple[str, np.dtype[Any], Sequence[int | str | None]]
"""An input's name, type and axes, each a size, a symbol, or None for an axis with neither."""

_INVENTED = re.compile(r"(unk__|[su]|dim_?|None|p2o.DynamicDimension.)\d*|.*_dynamic_axes_\d+", re.IGNORECASE)
_UNKNOWN = ("?", "-1", "None")  # written by some exporters for every open axis, whether alike or not
_IMAGE_SIDE, _IMAGE_CHANNELS, _TOKENS, _AUDIO_SAMPLES, _OTHER = 224, 3, 128, 16000, 64


@dataclass(frozen=True)
class InputAxis:
    size: int
    """Where the axis is dynamic, the size that is timed."""
    name: str | None = None
    """Axes of one name change together."""
    kind: Literal["fixed", "free", "open", "dynamic"] = "free"
    """`fixed` by the model; `free` for the user to change; left `open` by the model; or made `dynamic` by the user."""
    range: AxisRange | None = None

    @property
    def varies(self) -> bool:
        return self.kind in ("open", "dynamic")


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: np.dtype[Any]
    axes: tuple[InputAxis, ...]
    example: Array | None = field(default=None, compare=False, repr=False)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def spec(self) -> TensorSpec:
        shape = tuple(str(axis.name) if axis.varies else axis.size for axis in self.axes)
        return TensorSpec(self.name, shape, self.dtype)


@dataclass(frozen=True)
class Layout:
    """One set of shapes."""

    inputs: tuple[ModelInput, ...]

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return tuple(item.spec for item in self.inputs)

    @property
    def varying(self) -> dict[str, InputAxis]:
        return {str(axis.name): axis for item in self.inputs for axis in item.axes if axis.varies}

    @property
    def batch(self) -> InputAxis | None:
        return next((axis for item in self.inputs for axis in item.axes if axis.name == BATCH), None)

    def changed(self, name: str | None, **changes: Any) -> "Layout":
        """With every axis of that name changed."""
        return Layout(tuple(
            replace(item, axes=tuple(replace(axis, **changes) if axis.name == name else axis for axis in item.axes))
            for item in self.inputs
        ))  # fmt: skip

    def resized(self, sizes: Mapping[str, int]) -> "Layout":
        layout = self
        for name, size in sizes.items():
            layout = layout.changed(name, size=size)
        return layout

    def locate(self, name: str) -> str:
        """Says where an axis is, for a message."""
        return next(
            f"axis {index} of {item.name!r}"
            for item in self.inputs for index, axis in enumerate(item.axes) if axis.name == name
        )  # fmt: skip

    def __str__(self) -> str:
        return ", ".join(f"{item.name} {format_shape(item.sizes)}" for item in self.inputs)


def inputs_like(
    examples: Mapping[str, Array], labels: Mapping[str, Sequence[str | None]] = {}
) -> tuple[ModelInput, ...]:
    """First axes count as the batch where they are as long as the first input's. `labels` names other axes."""
    batch = next((array.shape[0] for array in examples.values() if array.ndim), None)
    inputs = []
    for name, array in examples.items():
        names = labels.get(name) or [BATCH if array.shape[:1] == (batch,) else None, *[None] * array.ndim]
        axes = tuple(InputAxis(size, label) for size, label in zip(array.shape, names, strict=False))
        inputs.append(ModelInput(name, array.dtype, axes, array))
    return tuple(inputs)


def declared_inputs(declared: Sequence[Declared]) -> tuple[ModelInput, ...]:
    names: dict[object, str] = {}
    sizes: dict[str, int] = {}
    inputs = []
    for position, (name, dtype, shape) in enumerate(declared):
        axes = []
        for index, symbol in enumerate(shape):
            if isinstance(symbol, int):
                axes.append(InputAxis(symbol, kind="fixed"))
                continue
            key = symbol if symbol and symbol not in _UNKNOWN else (position, index)
            if key not in names:
                names[key] = _axis_name(symbol, index, position, list(names.values()))
            size = sizes.setdefault(names[key], _likely_size(names[key], name, dtype, shape, index))
            axes.append(InputAxis(size, names[key], "open"))
        inputs.append(ModelInput(name, dtype, tuple(axes)))
    return tuple(inputs)


def with_examples(inputs: Sequence[ModelInput], example_inputs: object) -> tuple[ModelInput, ...]:
    """Examples, by name or in order, give open axes their sizes."""
    given = {name: to_numpy(tensor) for name, tensor in named_tensors(example_inputs)}
    names = [item.name for item in inputs]
    if set(given) != set(names) and (isinstance(example_inputs, Mapping) or len(given) != len(names)):
        raise InputError(f"The example inputs do not fit the model, whose inputs are: {', '.join(names)}.")
    arrays = given if set(given) == set(names) else dict(zip(names, given.values(), strict=True))
    signature = Signature(tuple(item.spec for item in inputs), ())
    if misfit := signature.misfit({name: array.shape for name, array in arrays.items()}):
        raise InputError(misfit)
    return tuple(
        replace(
            item,
            axes=tuple(replace(axis, size=size) for axis, size in zip(item.axes, arrays[item.name].shape, strict=True)),
            example=arrays[item.name].astype(item.dtype),
        )
        for item in inputs
    )


def _axis_name(symbol: str | None, index: int, position: int, taken: list[str]) -> str:
    word = "" if symbol is None or _INVENTED.fullmatch(symbol) else re.sub(r"\W+", "_", symbol, flags=re.ASCII)
    word = word.strip("_")
    if "batch" in word.lower() or (index == 0 and (not word or (BATCH not in taken and not _is_length(word)))):
        return BATCH
    word = word if word[:1].isalpha() else f"axis{index}"
    return f"{word}_of_input{position}" if word in taken else word


def _is_length(word: str) -> bool:
    return any(part in word.lower() for part in ("seq", "len", "time"))


def _likely_size(axis: str, name: str, dtype: np.dtype[Any], shape: Sequence[int | str | None], index: int) -> int:
    if axis == BATCH:
        return 1
    if len(shape) == 4:
        channels = 3 if shape[3] in (1, 3, 4) else 1
        return _IMAGE_CHANNELS if index == channels else _IMAGE_SIDE
    if dtype.kind != "f" or "mask" in name:
        return _TOKENS
    is_audio = len(shape) == 2 and re.search("audio|wav|input_values|speech", name, re.IGNORECASE)
    return _AUDIO_SAMPLES if is_audio else _OTHER


def plan_layouts(inputs: Sequence[ModelInput], options: SourceOptions) -> list[Layout]:
    """One for each batch size that was asked for, and one more if the batch is dynamic or none was."""
    layout = Layout(tuple(inputs))
    shapes = given_shapes([item.name for item in inputs], options.shapes)
    for name, sizes in shapes.items():
        layout = _with_shape(layout, name, sizes)
    for name, sizes in shapes.items():
        if (now := next(item.sizes for item in layout.inputs if item.name == name)) != sizes:
            raise InputError(f"--shape gives {name!r} {format_shape(sizes)}, but others make it {format_shape(now)}.")
    for text in options.dynamic:
        layout = _with_dynamic_axis(layout, parse_dynamic(text))
    layouts = [_with_batch(layout, size) for size in dict.fromkeys(options.batch)]
    batch = layout.varying.get(BATCH)
    if not layouts or (batch and batch.kind == "dynamic"):
        layouts.append(layout)
    return layouts


def _with_axis(layout: Layout, name: str, index: int, axis: InputAxis) -> Layout:
    return Layout(tuple(
        replace(item, axes=(*item.axes[:index], axis, *item.axes[index + 1 :])) if item.name == name else item
        for item in layout.inputs
    ))  # fmt: skip


def _with_shape(layout: Layout, name: str, sizes: tuple[int, ...]) -> Layout:
    item = next(item for item in layout.inputs if item.name == name)
    pairs = list(zip(item.axes, sizes, strict=False))
    if len(sizes) != len(item.axes) or any(axis.kind == "fixed" and axis.size != size for axis, size in pairs):
        expected = [axis.size if axis.kind == "fixed" or not axis.name else axis.name for axis in item.axes]
        raise InputError(
            f"--shape does not fit input {name!r}: expected {format_shape(expected)}, given {format_shape(sizes)}."
        )
    for index, (axis, size) in enumerate(pairs):
        if axis.name:
            layout = layout.changed(axis.name, size=size, kind="free")
        else:
            layout = _with_axis(layout, name, index, replace(axis, size=size))
    return layout


def _with_dynamic_axis(layout: Layout, given: GivenAxis) -> Layout:
    names = [item.name for item in layout.inputs]
    item = layout.inputs[names.index(known_input(given.name, names, "--dynamic")) if given.name else 0]
    if not -len(item.axes) <= given.axis < len(item.axes):
        raise InputError(f"--dynamic: {item.name!r} is {format_shape(item.sizes)}, so it has no axis {given.axis}.")
    index = given.axis % len(item.axes)
    axis = item.axes[index]
    if axis.kind == "fixed":
        raise _fixed(f"--dynamic: axis {index} of {item.name!r}", axis)
    if axis.name is None:
        # Two inputs that are alike along an axis, such as tokens and their mask, almost always have to stay so.
        name = f"axis{index}"
        if name in layout.varying and layout.varying[name].size != axis.size:
            name += f"_of_input{names.index(item.name)}"
        axis = replace(axis, name=name)
        layout = _with_axis(layout, item.name, index, axis)
    sizes = given.range or layout.varying.get(str(axis.name), axis).range
    size = min(max(axis.size, sizes.min), sizes.max or axis.size + sizes.min) if sizes else axis.size
    return layout.changed(axis.name, kind="dynamic", range=sizes, size=size)


def _with_batch(layout: Layout, size: int) -> Layout:
    if (batch := layout.batch) is None:
        first = next((item for item in layout.inputs if item.axes), None)
        if first is None:
            raise InputError("--batch: the model's inputs have no axes.")
        if first.axes[0].size != size:
            raise _fixed(f"--batch {size}: axis 0 of {first.name!r}", first.axes[0])
        return layout
    if batch.range and size not in batch.range:
        raise InputError(f"--batch {size} is outside the range {batch.range} of {layout.locate(BATCH)}.")
    return layout.changed(BATCH, size=size, kind="free", range=None)


def _fixed(which: str, axis: InputAxis) -> InputError:
    return InputError(
        f"{which} is fixed at {axis.size} in the model.", "Save the model again with that axis left dynamic."
    )
