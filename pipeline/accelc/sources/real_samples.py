"""The user's own samples, from --inputs, as a model takes them."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from accelc.data.columns import COLUMNS
from accelc.data.cutting import are_rows, whole_samples
from accelc.data.samples import Reader
from accelc.data.tokenizers import keep_tokenizer_file
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.inputs.images import USUAL_SCALE, image_form
from accelc.runtime.inputs.text import TOKENIZER, has_token_input
from accelc.runtime.tensors import Array, Signature, TensorSpec
from accelc.sources.framework import FrameworkModel
from accelc.sources.layouts import BATCH, Layout, ModelInput
from accelc.sources.options import SourceOptions
from accelc.sources.pixels import implied_scale
from accelc.sources.samples import repeated_to


class RealSamples:
    def __init__(self, model: FrameworkModel, first: Layout, options: SourceOptions) -> None:
        self.preprocessing = _preprocessing(model, first, options)
        self._path = options.inputs
        self._data: dict[str, Array] = {}
        self._are_images = False

    def fitted(self, layout: Layout) -> Layout:
        """They stand in for the example, and give open axes their sizes."""
        if self._path is None:
            return layout
        self._read(self._path, layout, {"scale": USUAL_SCALE} | self.preprocessing)
        first = self._cut(self._path, layout, 1)[0]
        start = int(self._has_rows(layout))
        for item in layout.inputs:
            sizes = zip(item.axes[start:], first[item.name].shape[start:], strict=True)
            layout = layout.resized({str(axis.name): size for axis, size in sizes if axis.varies})
        return Layout(tuple(replace(item, example=first[item.name]) for item in layout.inputs))

    def scale_for(self, model: ir.Model, layout: Layout) -> None:
        """Where nothing has said how pixels are scaled, the graph may show that it does so itself."""
        if "shape" not in self.preprocessing or "scale" in self.preprocessing:
            return
        if scale := implied_scale(model, layout.specs[0].name):
            self.preprocessing["scale"] = scale
        if self._path and self._are_images:
            self._read(self._path, layout, self.preprocessing)

    def batches(self, layout: Layout, most: int) -> list[dict[str, Array]]:
        """Rows are taken in order, and repeated if there are too few for one batch. Empty without --inputs."""
        return [
            {item.name: repeated_to(sample[item.name], item.sizes) for item in layout.inputs}
            for sample in (self._cut(self._path, layout, most) if self._path else ())
        ]

    def _read(self, path: Path, layout: Layout, preprocessing: dict[str, Any]) -> None:
        ranges = {name: axis.range for name, axis in layout.varying.items() if axis.range}
        samples = Reader(Signature(tuple(map(_for_any_batch, layout.inputs)), (), ranges), preprocessing).read(path)
        self._data, self._are_images = samples.arrays, bool(samples.images)
        if samples.columns:
            self.preprocessing[COLUMNS] = list(samples.columns)

    def _cut(self, path: Path, layout: Layout, most: int) -> list[dict[str, Array]]:
        data, specs = self._data, layout.specs
        if self._has_rows(layout):
            rows = {item.name: item.sizes[0] for item in layout.inputs if item.axes}
            specs = tuple(replace(item.spec, shape=item.sizes) for item in layout.inputs)
            count = max(1, min(most, *(len(data[name]) // size for name, size in rows.items())))
            data = {name: array[: count * rows.get(name, 1)] for name, array in data.items()}
        return whole_samples(path, data, specs)[:most]

    def _has_rows(self, layout: Layout) -> bool:
        """A first axis that the model leaves open may also be a length, as that of a waveform is."""
        firsts = [item.axes[0] for item in layout.inputs if item.axes]
        is_flat = all(len(item.axes) <= 1 for item in layout.inputs)
        is_length = any(axis.kind == "open" and (is_flat or axis.name != BATCH) for axis in firsts)
        return bool(firsts) and not is_length and are_rows(self._data, layout.specs)


def _for_any_batch(item: ModelInput) -> TensorSpec:
    is_batched = bool(item.axes) and item.axes[0].name == BATCH
    return replace(item.spec, shape=(BATCH, *item.spec.shape[1:])) if is_batched else item.spec


def _preprocessing(model: FrameworkModel, first: Layout, options: SourceOptions) -> dict[str, Any]:
    """What the model says, under what the user says."""
    preprocessing = model.preprocessing()
    if len(first.inputs) == 1:
        sizes = list(first.inputs[0].sizes)
        if len(sizes) == 4 or image_form(first.specs[0], {"shape": sizes}):
            preprocessing["shape"] = sizes
    takes_tokens = has_token_input(first.specs)
    if options.tokenizer and not takes_tokens:
        raise InputError(f"--tokenizer is for a model that takes token ids, and this one takes {first}.")
    if options.tokenizer:
        preprocessing[TOKENIZER] = keep_tokenizer_file(options.tokenizer)
    elif takes_tokens and TOKENIZER not in preprocessing and (near := options.nearby_tokenizer):
        try:
            preprocessing[TOKENIZER] = keep_tokenizer_file(near)
        except InputError as error:
            warnings.warn(f"The artifact will take no text. {error.message}", AccelcWarning, 2)
    return options.scaling.applied_to(preprocessing, first.specs)
