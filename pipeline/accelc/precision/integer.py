"""int8, written as QuantizeLinear and DequantizeLinear around float operators, which engines turn into integer kernels.

Activations are unsigned, with one range a tensor. Weights are signed and symmetric, with one scale an output channel.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from accelc.graph.derived import from_steps
from accelc.graph.edits import (
    OPTIONAL_ROUNDING,
    constant,
    is_used_once,
    made_by,
    operand,
    optional_operand,
    set_constant,
)
from accelc.graph.store import Graph, save_graph
from accelc.graph.tidy import sweep
from accelc.graph.writer import Writer
from accelc.precision.equalisation import equalise
from accelc.precision.probe import Probe
from accelc.precision.products import WeightProduct, as_product, join_biases, products_of
from accelc.runtime.tensors import Array, Arrays

_LEVELS = 255
_VALUES_KEPT = 200_000
_CLIPS = np.geomspace(1, 0.1, 16)
_POWER = 3  # above two, since the largest values matter more than their share of the squared error
_HEADROOM = 1.5
"""New data exceeds the ranges of any calibration set, and being cut off costs it more than a coarser step does."""
_FEWEST_TO_COMPACT = 1 << 17
_MOVERS = {"MaxPool"}
_JOINERS = {"Add"}


@dataclass(frozen=True)
class Grid:
    """The 256 values that a tensor can take."""

    scale: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Grid":
        scale = (high - low) / _LEVELS or 1.0
        return cls(scale, round(-low / scale))

    def snap(self, values: Array) -> Array:
        return np.asarray(np.rint(values / self.scale).clip(-self.zero, _LEVELS - self.zero) * self.scale)


class Integer:
    def __init__(self, graph: Graph, batches: Sequence[Arrays], probe: Probe, folder: Path) -> None:
        model = graph.load()
        join_biases(model)
        equalise(model, batches, probe)
        sweep(model)
        self._graph, self._probe = save_graph(model, folder), probe
        products = products_of(model)
        self._grids, self._means = _calibrate(model, products, batches, probe)
        self.unfit = [str(item.node.name) for item in products if not self._can_narrow(item)]
        self.layers = [str(item.node.name) for item in products if item.node.name not in self.unfit]
        self.largest_weight = 127
        self.compact = False
        """Whether the layers that stay in float keep their weights in 8 bits too."""

    def narrowed(self, layers: Collection[str]) -> ir.Model:
        model = self._graph.load()
        products = [product for product in products_of(model) if product.node.name in layers]
        grids = {
            value: self._grids[str(value.name)] for value in _on_grids(model, products) if value.name in self._grids
        }
        for product in products:
            means = self._means[str(product.node.name)]
            _quantise_weights(product, grids[product.source].scale, means, self.largest_weight)
        narrow = {product.node for product in products}
        for value, grid in grids.items():
            _snap(value, grid, narrow)
        for product in filter(None, map(as_product, model.graph if self.compact else ())):
            if product.weights.size >= _FEWEST_TO_COMPACT:
                _compact_weights(product, self._means.get(str(product.node.name)))
        sweep(model)
        return model

    def _can_narrow(self, product: WeightProduct) -> bool:
        """An integer convolution also gives integers, and the model's own outputs are not rounded."""
        gives_output = product.is_convolution and _activated(product.node.outputs[0]).is_graph_output()
        return product.source.name in self._grids and not gives_output

    def run(self, layers: Collection[str], batches: Iterable[Arrays]) -> list[dict[str, Array]]:
        return list(self._probe.run(self.narrowed(layers), batches))


def _on_grids(model: ir.Model, products: Sequence[WeightProduct]) -> list[ir.Value]:
    """What products read; and what convolutions make, with all that can be done to that without leaving integers."""
    values = dict.fromkeys(product.source for product in products)
    convolutions = {product.node for product in products if product.is_convolution}
    for node in model.graph:
        follows = (
            node.domain == "" and node.op_type in _MOVERS | _JOINERS and all(map(values.__contains__, node.inputs))
        )
        if node in convolutions or (follows and len(node.outputs) == 1):
            values[_activated(node.outputs[0])] = None
    return list(values)


def _activated(value: ir.Value) -> ir.Value:
    """A grid clamps, so it makes a following Relu or Clip free."""
    if is_used_once(value) and (user := value.consumers()[0]).op_type in ("Relu", "Clip") and user.inputs[0] is value:
        return user.outputs[0]
    return value


def _calibrate(
    model: ir.Model, products: Sequence[WeightProduct], batches: Sequence[Arrays], probe: Probe
) -> tuple[dict[str, Grid], dict[str, Array]]:
    """A grid for each value that is always finite, and the mean of each input channel of each product."""
    values = _on_grids(model, products)
    means: dict[str, Array] = {}
    kept: dict[ir.Value, list[Array]] = defaultdict(list)
    ends: dict[ir.Value, list[float]] = defaultdict(lambda: [0.0])
    random = np.random.default_rng(0)

    def see(value: ir.Value, array: Array) -> None:
        count = _VALUES_KEPT // len(batches)
        kept[value].append(
            array.flatten() if array.size <= count else array.take(random.integers(array.size, size=count))
        )
        ends[value] += [float(array.min(initial=0)), float(array.max(initial=0))]
        for product in (product for product in products if product.source is value):
            mean = np.moveaxis(array, product.channel_axis, 0).mean(axis=tuple(range(1, array.ndim)))
            means[str(product.node.name)] = means.get(str(product.node.name), 0) + mean / len(batches)

    probe.watch(model, values, batches, see)
    grids = {
        str(value.name): _grid_for(value, *_best_range(np.concatenate(kept[value]), min(ends[value]), max(ends[value])))
        for value in values
        if np.isfinite(ends[value]).all()
    }
    for node in model.graph:  # an engine pools integers only between equal grids
        if node.op_type in _MOVERS and (made := node.outputs[0].name) in grids and node.inputs[0]:
            grids[str(made)] = grids.get(str(node.inputs[0].name), grids[str(made)])
    return grids, means


def _best_range(values: Array, low: float, high: float) -> tuple[float, float]:
    """Clipping the rare extremes buys a finer step for the rest."""
    peak = max(high, -low) or 1.0
    ranges = [(max(low, -clip * peak), min(high, clip * peak)) for clip in _CLIPS.tolist()]
    values = values[values != 0]

    def loss(ends: tuple[float, float]) -> float:
        return float((np.abs((Grid.spanning(*ends).snap(values) - values) / peak) ** _POWER).sum())

    return min(ranges, key=loss)


def _grid_for(value: ir.Value, low: float, high: float) -> Grid:
    if not _fills_its_range(value):
        low, high = low * _HEADROOM, high * _HEADROOM
    if clip := made_by(value, "Clip"):  # which is free only if the grid lies within its bounds
        least, most = (constant(optional_operand(clip, position)) for position in (1, 2))
        low = low if least is None else min(0.0, max(low, least.item()))
        high = high if most is None else max(0.0, min(high, most.item()))
    return Grid.spanning(low, high)


def _fills_its_range(value: ir.Value) -> bool:
    """As inputs such as pixels tend to, and the results of bounded functions."""
    while mover := made_by(value, "Cast", "Reshape", "Transpose"):
        value = operand(mover, 0)
    return value.is_graph_input() or made_by(value, "Sigmoid", "Softmax", "Tanh") is not None


def _quantise_weights(product: WeightProduct, input_scale: float, means: Array, largest: int) -> None:
    node, weights, axis = product.node, product.weights.copy(), product.output_axis
    view = product.grouped(weights)
    scales = np.abs(view).max(axis=(2, 3)).ravel() / largest
    bias = constant(optional_operand(node, 2))
    if bias is None and node.op_type != "MatMul":
        bias = np.zeros_like(scales)
    if bias is not None and bias.shape != scales.shape:
        bias = None
    if bias is not None:
        scales = np.maximum(scales, np.abs(bias) / (input_scale * 2**30))  # so that the bias fits in 32 bits
    scales = np.where(scales > 1e-20, scales, 1).astype(np.float32)
    exact = view / scales.reshape(len(view), -1, 1, 1)
    view[...] = _rounded_by_window(exact).clip(-largest, largest)
    _dequantise_into(node, 1, weights.astype(np.int8), scales, axis)
    if bias is not None:
        # Rounding shifts each output by a constant, which the bias takes back.
        shift = np.einsum("goi,gi->go", (view - exact).sum(axis=3), means.reshape(len(view), -1)).ravel() * scales
        scales = scales * np.float32(input_scale)
        _dequantise_into(node, 2, np.rint((bias - shift) / scales).astype(np.int32), scales, 0)


def _compact_weights(product: WeightProduct, means: Array | None) -> None:
    """Kernels see floats, so each input channel can have a scale too, beside each output's."""
    view = product.grouped(weights := product.weights.copy())
    inputs = np.maximum(product.gain_of_each_input(), 1e-6) if len(view) == 1 else np.ones(view.shape[2], np.float32)
    outputs = np.maximum(np.abs(view / inputs[:, None]).max(axis=(2, 3), keepdims=True) / 127, np.float32(1e-20))
    exact = view.copy()
    view[...] = _rounded_by_window(view / (scales := outputs * inputs[:, None])).clip(-127, 127)
    bias = constant(optional_operand(product.node, 2))
    if means is not None and bias is not None and bias.shape == (outputs.size,):
        shift = np.einsum("goi,gi->go", (view * scales - exact).sum(axis=3), means.reshape(len(view), -1))
        set_constant(product.node, 2, bias - shift.ravel().astype(bias.dtype))
    factors = (
        each.reshape([-1 if other == axis else 1 for other in range(weights.ndim)])
        for each, axis in ((outputs, product.output_axis), (inputs, 1 - product.output_axis))
    )
    set_constant(product.node, 1, from_steps(weights.astype(np.int8), *factors))


def _rounded_by_window(exact: Array) -> Array:
    """Neighbouring pixels are alike, so the errors within a window should cancel (SQuant; Guo et al., 2022)."""
    steps = np.rint(exact)
    if exact.shape[-1] > 1:
        excess = np.rint((steps - exact).sum(axis=-1, keepdims=True))
        place = np.argsort(np.argsort((exact - steps) * np.sign(excess)))
        steps -= np.sign(excess) * (place < np.abs(excess))
    return np.asarray(steps)


def _dequantise_into(node: ir.Node, index: int, steps: Array, scales: Array, axis: int) -> None:
    value = Writer(node)("DequantizeLinear", steps, scales, np.zeros(scales.shape, steps.dtype), axis=axis)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def _snap(value: ir.Value, grid: Grid, narrow: Collection[ir.Node]) -> None:
    """Products that stay in float read the value as it was, unless an integer kernel made it."""
    maker = value.producer()
    is_integer = maker is not None and (maker.op_type in _MOVERS | _JOINERS | {"Conv", "Relu", "Clip"})
    uses = [
        (user, index) for user, index in value.uses() if user.graph is value.graph and (is_integer or user in narrow)
    ]
    if not uses:
        return
    order = {node: position for position, node in enumerate(value.graph or ())}
    first = min((user for user, _ in uses), key=order.__getitem__)
    write, scale, zero = Writer(first), np.array(grid.scale, np.float32), np.array(grid.zero, np.uint8)
    steps = write("QuantizeLinear", value, scale, zero)
    (steps.producer() or first).metadata_props[OPTIONAL_ROUNDING] = "1"
    snapped = write("DequantizeLinear", steps, scale, zero)
    for user, index in uses:
        user.replace_input_with(index, snapped)
