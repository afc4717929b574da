"""The samples that an export is checked on: their sizes, their inputs, and what the framework makes of them."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from accelc.runtime.errors import AccelcWarning, InputError, message_of
from accelc.runtime.tensors import Array, Arrays, AxisRange, Sample, format_shape
from accelc.sources.framework import Run, model_errors
from accelc.sources.layouts import InputAxis, Layout, ModelInput
from accelc.sources.unusual import has_no_data_pixels, is_named_mask

Sizes = dict[str, int]
"""Sizes for some dynamic axes. The others stay at the size that is timed."""

_SAMPLES = 4
_BATCHES_LOOKED_AT = 256
"""For pixels with no data, of which the samples then have some."""
_FEWEST_SAMPLES = 2
_LARGE_SAMPLE_ELEMENTS = 8_000_000
_OTHER_SIZES_AN_AXIS = 2
_MOST_GROWTH = 8
_CHEAP_ELEMENTS = 4096


def run_sample(run: Run, layout: Layout, feeds: Arrays) -> Sample:
    hint = "Check the shapes and types: --shape and --inputs set them."
    examples = {item.name: item.example.shape for item in layout.inputs if item.example is not None}
    if any(feeds[name].shape != shape for name, shape in examples.items()):
        hint = f"Its example has {', '.join(f'{name} {format_shape(shape)}' for name, shape in examples.items())}."
    with model_errors(f"The model itself fails on {layout}", hint):
        # Copies, since a model may write to its inputs, and may return its inputs or its own buffers.
        return Sample(dict(feeds), copy_of(run(copy_of(feeds))))


def copy_of(arrays: Arrays) -> dict[str, Array]:
    return {name: array.copy(order="C") for name, array in arrays.items()}


def probe_sizes(run: Run, layout: Layout) -> tuple[Layout, list[Sizes]]:
    """Finds other sizes that the model takes along its dynamic axes. An open axis that takes none becomes fixed."""
    together: dict[tuple[int, int], list[str]] = {}
    for name, axis in layout.varying.items():
        index = next(i for item in layout.inputs for i, other in enumerate(item.axes) if other.name == name)
        together.setdefault((index, axis.size), []).append(name)
    found: list[Sizes] = []
    for names in together.values():
        axis = layout.varying[names[0]]
        sizes, failure = _working_sizes(run, layout, names)
        found += [dict.fromkeys(names, size) for size in sizes]
        if sizes or failure is None:
            continue
        if axis.kind == "dynamic":
            raise not_dynamic(layout, names[0], f"the model itself fails at other sizes than {axis.size}: {failure}")
        for name in names:
            warnings.warn(f"Only size {axis.size} works for {layout.locate(name)}, so it is fixed.", AccelcWarning, 2)
            layout = layout.changed(name, kind="fixed")
    return layout, found


def settle_doubts(run: Run, layout: Layout, doubtful: Mapping[str, Sequence[int]]) -> tuple[Layout, list[Sizes]]:
    """The exporter assumed limits. Where the model itself has them they become the range; the rest need checking."""
    found = []
    for name, sizes in doubtful.items():
        for size in sizes:
            axis = layout.varying[name]
            limits = axis.range or AxisRange()
            if size not in limits or size == axis.size:
                continue
            if _is_affordable(layout, name, size) and _failure(run, layout.resized({name: size})) is None:
                found.append({name: size})
            elif size > axis.size and limits.max is not None:
                raise not_dynamic(layout, name, f"the export holds only up to size {size - 1}")
            elif size < 1 << 15:  # larger bounds come from the width of an index, not from the model
                limits = replace(limits, max=size - 1) if size > axis.size else replace(limits, min=size + 1)
                layout = layout.changed(name, range=limits)
    return layout, found


def make_samples(
    run: Run, layout: Layout, other_sizes: Sequence[Sizes], index_limits: Mapping[str, int],
    real: Callable[[Layout, int], Sequence[Arrays]],
) -> list[Sample]:  # fmt: skip
    """`real` gives up to so many batches of the user's own."""
    is_large = sum(math.prod(item.sizes) for item in layout.inputs) > _LARGE_SAMPLE_ELEMENTS
    count = _FEWEST_SAMPLES if is_large else max(_FEWEST_SAMPLES, _SAMPLES - len(other_sizes))
    batches = real(layout, _BATCHES_LOOKED_AT if any(len(item.axes) > 2 for item in layout.inputs) else count)
    with_gaps = islice(filter(has_no_data_pixels, batches[count:]), 1)
    samples = [run_sample(run, layout, feeds) for feeds in (*batches[:count], *with_gaps)]
    if not samples and all(item.example is not None for item in layout.inputs):
        samples.append(run_sample(run, layout, plain_inputs(layout)))
    for seed, sizes in enumerate([*[{}] * (count - len(samples)), *other_sizes], start=1):
        samples.append(generated_sample(run, layout.resized(sizes), seed, index_limits))
    return samples


def not_dynamic(layout: Layout, name: str, reason: str) -> InputError:
    return InputError(
        f"--dynamic: {layout.locate(name)} is not really dynamic: {reason}",
        "Look for int(x.shape[...]), len(x), a size written as a number, or an `if` on a size. If other inputs must "
        "change with it, give --dynamic for them too. Or compile for set sizes with --batch or --shape.",
    )


def _working_sizes(run: Run, layout: Layout, names: list[str]) -> tuple[list[int], str | None]:
    axis = layout.varying[names[0]]
    allowed = [layout.varying[name].range or AxisRange() for name in names]
    ends = [] if axis.range is None or axis.kind == "open" else [axis.range.min, axis.range.max]
    working: list[int] = []
    failure = None
    for size in dict.fromkeys([*ends, *_nearby_sizes(axis)]):
        if size is None or size == axis.size or any(size not in limits for limits in allowed):
            continue
        if not _is_affordable(layout, names[0], size) or (len(working) >= _OTHER_SIZES_AN_AXIS and size not in ends):
            continue
        if (problem := _failure(run, layout.resized(dict.fromkeys(names, size)))) is None:
            working.append(size)
        elif size in ends:
            raise not_dynamic(layout, names[0], f"the model itself fails at size {size} of {axis.range}: {problem}")
        failure = failure or problem
    return working, failure


def _nearby_sizes(axis: InputAxis) -> list[int]:
    """Odd sizes first, which expose more. Networks with strides may need the round ones."""
    size = axis.size
    return [2, 3] if size == 1 else [1, size + 3, size // 2 + 1, size + 32, size * 2, size // 2, size + 1, size - 1]


def _is_affordable(layout: Layout, name: str, size: int) -> bool:
    elements = max(math.prod(item.sizes) for item in layout.resized({name: size}).inputs)
    return size <= _MOST_GROWTH * layout.varying[name].size or elements <= _CHEAP_ELEMENTS


def _failure(run: Run, layout: Layout) -> str | None:
    try:
        run_sample(run, layout, plain_inputs(layout))
    except InputError as error:
        return message_of(error.__cause__ or error)
    return None


def generated_sample(run: Run, layout: Layout, seed: int, index_limits: Mapping[str, int]) -> Sample:
    """A model may have rules for its inputs that nothing reveals, so this falls back to values that it has taken."""
    varied, plain = varied_inputs(layout, seed, index_limits), plain_inputs(layout)
    floats_varied = {name: varied[name] if array.dtype.kind == "f" else array for name, array in plain.items()}
    for feeds in (varied, floats_varied):
        try:
            return run_sample(run, layout, feeds)
        except InputError:
            continue
    return run_sample(run, layout, plain)


def plain_inputs(layout: Layout) -> dict[str, Array]:
    """The inputs least likely to be refused: the example's values, repeated to fill the shapes."""
    return {item.name: _plain(item, np.random.default_rng([0, index])) for index, item in enumerate(layout.inputs)}


def varied_inputs(layout: Layout, seed: int, index_limits: Mapping[str, int]) -> dict[str, Array]:
    """`index_limits` gives, for an input that picks rows of a table, how many rows that has."""
    return {
        item.name: _varied(item, np.random.default_rng([seed, index]), index_limits.get(item.name))
        for index, item in enumerate(layout.inputs)
    }


def repeated_to(array: Array, sizes: tuple[int, ...]) -> Array:
    for axis, size in enumerate(sizes):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array.copy(order="C")


def _plain(item: ModelInput, random: np.random.Generator) -> Array:
    example = item.example
    if example is not None and example.size:
        if example.shape == item.sizes or not _is_continuous(example):
            return repeated_to(example, item.sizes)
        return _varied(item, random, None)
    if item.dtype.kind == "f" and not is_named_mask(item.name):
        return np.asarray(random.random(item.sizes, np.float32), item.dtype)
    return np.full(item.sizes, int(is_named_mask(item.name) or item.dtype.kind == "b"), item.dtype)


def _varied(item: ModelInput, random: np.random.Generator, limit: int | None) -> Array:
    example = item.example if item.example is not None and item.example.size else None
    is_constant = example is None or bool((example == example.flat[0]).all())
    values: Array
    if is_named_mask(item.name):
        if not is_constant or (example is not None and example.flat[0] != 1) or not item.axes:
            return _plain(item, random) if example is None else repeated_to(example, item.sizes)
        # Padding at the end, as tokenizers make it.
        length = item.sizes[-1]
        values = np.arange(length) < random.integers(length // 2 + 1, max(length, 1) + 1, (*item.sizes[:-1], 1))
    elif limit and is_constant:
        values = random.integers(0, limit, item.sizes)
    elif example is not None and not is_constant:
        if _is_continuous(example):
            noise = random.standard_normal(item.sizes, np.float32)
            values = np.clip(noise * example.std(dtype=float) + example.mean(dtype=float), example.min(), example.max())
        else:
            values = random.choice(example.ravel(), item.sizes)
    elif item.dtype.kind == "f":
        values = random.standard_normal(item.sizes, np.float32)
    elif item.dtype == np.uint8:
        values = random.integers(0, 256, item.sizes)
    elif example is not None and item.dtype.kind != "b" and example.flat[0] > 1:
        values = repeated_to(example, item.sizes)  # a length or a count, most likely
    else:
        values = random.integers(0, 2, item.sizes)
    return np.asarray(values, item.dtype)


def _is_continuous(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isfinite(array).all() and (array != np.round(array)).any())
