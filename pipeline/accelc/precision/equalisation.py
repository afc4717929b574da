"""Evens out the channels of activations, which int8 gives one scale, at the cost of the weights that read them.

The model computes what it did before. The method is SmoothQuant's (Xiao et al., 2023), applied to convolutions too.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import constant, operand, optional_operand, set_constant
from accelc.graph.writer import Writer
from accelc.precision.probe import Probe
from accelc.precision.products import WeightProduct, as_product, products_of
from accelc.runtime.tensors import Array, Arrays

_KEEP_SCALES = {"Add", "AveragePool", "GlobalAveragePool", "MaxPool", "Relu", "LeakyRelu"}
_STRENGTH = 0.5
_WIDEST_SPREAD = 30.0


@dataclass
class _Stream:
    """Values whose channels can be scaled together, in the convolutions that make and read them."""

    values: list[ir.Value]
    makers: list[WeightProduct]
    readers: list[WeightProduct]


def equalise(model: ir.Model, batches: Sequence[Arrays], probe: Probe) -> None:
    products = products_of(model)
    peaks: dict[ir.Value, Array] = {}
    axes = {product.source: product.channel_axis for product in products}

    def see(value: ir.Value, array: Array) -> None:
        channels = np.moveaxis(np.abs(array), axes[value], 0)
        peaks[value] = np.maximum(peaks.get(value, 0), channels.max(axis=tuple(range(1, array.ndim)), initial=0))

    probe.watch(model, axes, batches, see)
    readers_of = defaultdict(list)
    for product in products:
        readers_of[product.source].append(product)
    done: set[ir.Value] = set()
    for source, readers in readers_of.items():
        if not any(reader.is_convolution for reader in readers):
            _divide_in_graph(readers, _factors(peaks[source], readers))
        elif source not in done and (stream := _stream_of(source)):
            done.update(stream.values)
            peak = np.max([peaks[reader.source] for reader in stream.readers], axis=0)
            _divide_in_weights(stream, _factors(peak, stream.readers))


def _factors(peaks: Array, readers: Sequence[WeightProduct]) -> Array:
    gains = np.max([reader.gain_of_each_input() for reader in readers], axis=0)
    alive = np.isfinite(peaks) & (peaks > 0) & (gains > 0)
    if not alive.any():
        return np.ones_like(peaks)
    peaks = np.maximum(peaks, np.median(peaks[alive]))  # a channel that was quiet here may be loud on other samples
    factors = np.where(alive, peaks, 1) ** _STRENGTH / np.where(alive, gains, 1) ** (1 - _STRENGTH)
    factors = np.where(alive, factors / np.median(factors[alive]), 1)
    return factors.clip(1 / _WIDEST_SPREAD, _WIDEST_SPREAD).astype(np.float32)


def _divide_in_graph(readers: Sequence[WeightProduct], factors: Array) -> None:
    scaled = Writer(readers[0].node)("Mul", readers[0].source, 1 / factors)
    scaled.type, scaled.shape = readers[0].source.type, readers[0].source.shape
    for reader in readers:
        reader.node.replace_input_with(0, scaled)
        set_constant(reader.node, 1, reader.with_inputs_scaled(factors))


def _divide_in_weights(stream: _Stream, factors: Array) -> None:
    for maker in stream.makers:
        set_constant(maker.node, 1, maker.weights / factors.reshape(-1, *[1] * (maker.weights.ndim - 1)))
        if (bias := constant(optional_operand(maker.node, 2))) is not None:
            set_constant(maker.node, 2, bias / factors)
    for reader in stream.readers:
        set_constant(reader.node, 1, reader.with_inputs_scaled(factors))


def _stream_of(start: ir.Value) -> _Stream | None:
    """None if anything else makes or reads one of its values."""
    stream = _Stream([start], [], [])
    for value in stream.values:
        maker = value.producer()
        if maker is None or value.is_graph_output():
            return None
        for node, found in ((maker, stream.makers), *((user, stream.readers) for user in value.consumers())):
            if node.graph is not start.graph:
                return None
            if (product := as_product(node)) and product.is_convolution:
                found.append(product)
            elif node.domain == "" and node.op_type in _KEEP_SCALES and len(node.outputs) == 1:
                linked = [operand(node, index) for index in range(len(node.inputs))] + [node.outputs[0]]
                stream.values += [other for other in dict.fromkeys(linked) if other not in stream.values]
            else:
                return None
    return stream if len({len(maker.weights) for maker in stream.makers}) == 1 else None
