"""Works out, from a model's inputs and the user's options, the sets of shapes to export it for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.tensors import Array, AxisRange, TensorSpec, format_shape
from accelc.sources.options import GivenAxis, SourceOptions, parse_dynamic, parse_shape

BATCH = "batch"


@dataclass(frozen=True)
class Axis:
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
class Input:
    name: str
    dtype: np.dtype[Any]
    axes: tuple[Axis, ...]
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

    inputs: tuple[Input, ...]

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return tuple(item.spec for item in self.inputs)

    @property
    def varying(self) -> dict[str, Axis]:
        return {str(axis.name): axis for item in self.inputs for axis in item.axes if axis.varies}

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


def inputs_like(examples: Mapping[str, Array], labels: Mapping[str, Sequence[str | None]] = {}) -> tuple[Input, ...]:
    """First axes count as the batch where they are as long as the first input's. `labels` names other axes."""
    batch = next((array.shape[0] for array in examples.values() if array.ndim), None)
    inputs = []
    for name, array in examples.items():
        names = labels.get(name) or [BATCH if array.shape[:1] == (batch,) else None, *[None] * array.ndim]
        axes = tuple(Axis(size, label) for size, label in zip(array.shape, names, strict=False))
        inputs.append(Input(name, array.dtype, axes, array))
    return tuple(inputs)


def given_shapes(names: Sequence[str], texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Shapes without a name go to the inputs that no other names, in order."""
    given = [parse_shape(text) for text in texts]
    unnamed = [name for name in names if name not in {shape.name for shape in given}]
    shapes: dict[str, tuple[int, ...]] = {}
    for shape in given:
        name = _known(shape.name, names, "--shape") if shape.name else unnamed.pop(0) if unnamed else None
        if name is None or name in shapes:
            raise InputError(
                f"--shape is given more than once for an input. The model's inputs are: {', '.join(names)}.",
                "For several sizes, use --batch or --dynamic.",
            )
        shapes[name] = shape.sizes
    return shapes


def plan_layouts(inputs: Sequence[Input], options: SourceOptions) -> list[Layout]:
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


def _known(name: str, names: Sequence[str], option: str) -> str:
    if name not in names:
        raise InputError(f"{option}: the model has no input {name!r}.", did_you_mean(name, names))
    return name


def _with_axis(layout: Layout, name: str, index: int, axis: Axis) -> Layout:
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
    item = layout.inputs[names.index(_known(given.name, names, "--dynamic")) if given.name else 0]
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
    batch = next((axis for item in layout.inputs for axis in item.axes if axis.name == BATCH), None)
    if batch is None:
        first = next((item for item in layout.inputs if item.axes), None)
        if first is None:
            raise InputError("--batch: the model's inputs have no axes.")
        if first.axes[0].size != size:
            raise _fixed(f"--batch {size}: axis 0 of {first.name!r}", first.axes[0])
        return layout
    if batch.range and size not in batch.range:
        raise InputError(f"--batch {size} is outside the range {batch.range} of {layout.locate(BATCH)}.")
    return layout.changed(BATCH, size=size, kind="free", range=None)


def _fixed(which: str, axis: Axis) -> InputError:
    return InputError(
        f"{which} is fixed at {axis.size} in the model.", "Save the model again with that axis left dynamic."
    )
