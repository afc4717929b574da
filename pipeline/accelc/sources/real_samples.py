"""The user's own samples, from --inputs, as a model takes them."""

from dataclasses import replace

from accelc.data.samples import read_inputs
from accelc.runtime.tensors import Array
from accelc.sources.framework import FrameworkModel
from accelc.sources.layouts import BATCH, Layout
from accelc.sources.options import SourceOptions
from accelc.sources.samples import repeated_to


class RealSamples:
    def __init__(self, model: FrameworkModel, first: Layout, options: SourceOptions) -> None:
        self.preprocessing = model.preprocessing()
        if [len(item.axes) for item in first.inputs] == [4]:
            self.preprocessing["shape"] = list(first.inputs[0].sizes)
        self._path = options.inputs
        self._data: dict[str, Array] = {}

    def fitted(self, layout: Layout) -> Layout:
        """They stand in for the example, and give open axes their sizes."""
        if self._path is None:
            return layout
        specs = [replace(spec, shape=(BATCH, *spec.shape[1:])) if spec.shape else spec for spec in layout.specs]
        self._data = data = read_inputs(self._path, specs, self.preprocessing)
        for item in layout.inputs:
            sizes = zip(item.axes[1:], data[item.name].shape[1:], strict=True)
            layout = layout.resized({str(axis.name): size for axis, size in sizes if axis.varies})
        examples = {spec.name: data[spec.name][:1] if spec.shape else data[spec.name][0, ...] for spec in specs}
        return Layout(tuple(replace(item, example=examples[item.name]) for item in layout.inputs))

    def batches(self, layout: Layout, most: int) -> list[dict[str, Array]]:
        """Rows are taken in order, and repeated if there are too few for one batch. Empty without --inputs."""
        if not (data := self._data):
            return []
        rows = {item.name: item.sizes[0] if item.axes else 1 for item in layout.inputs}
        count = max(1, min(most, *(len(data[name]) // max(size, 1) for name, size in rows.items())))
        return [
            {
                item.name: repeated_to(data[item.name][index * rows[item.name] :], item.sizes or (1,)).reshape(
                    item.sizes
                )
                for item in layout.inputs
            }
            for index in range(count)
        ]
