"""w8 and w4: the weights of dense layers and of embeddings, in blocks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import onnx_ir as ir

from accelc.graph.blocks import BLOCK, BlockWeights, gather_from_blocks, multiply_by_blocks
from accelc.graph.edits import attribute, operand, sizes_of
from accelc.graph.store import Graph
from accelc.graph.tidy import sweep
from accelc.precision.probe import Probe, in_runs
from accelc.precision.rounding import Rounder
from accelc.runtime.devices import usable_cores
from accelc.runtime.tensors import Array, Arrays

_FEWEST_WEIGHTS = 4096
_MOST_LAYERS = 12
_MOST_BYTES_OF_MOMENTS = 1 << 30
_LARGEST = 1e5
"""A scale must fit in fp16."""

_Siblings = Sequence[ir.Node]
"""Layers with one input."""


class Blocks:
    """Embeddings, and output layers as wide as one is long, have 8 bits whatever is asked: they are the most tender.

    Both are rounded plainly, so that a matrix which serves as both is stored once.
    """

    def __init__(self, graph: Graph, bits: int, batches: Sequence[Arrays], probe: Probe) -> None:
        self._graph, self._probe, model = graph, probe, graph.load()
        nodes = [node for node in model.graph if _matrix(node) is not None]
        self.unfit = [str(node.name) for node in nodes if not _fits(node)]
        nodes = [node for node in nodes if node.name not in self.unfit]
        vocabularies = {_sizes(node)[0] for node in nodes if node.op_type == "Gather"}
        readers: dict[ir.Value | None, list[ir.Node]] = defaultdict(list)
        for node in nodes:
            is_tender = node.op_type == "Gather" or (_sizes(node)[0] in vocabularies and _ends_graph(node))
            readers[None if is_tender else operand(node, 0)].append(node)
        self._rounded = {str(node.name): _blank(node, bits) for node in nodes}
        with ThreadPoolExecutor(usable_cores()) as threads:
            list(threads.map(lambda node: self._round([node], 8, Rounder()), readers.pop(None, [])))
            for group in _in_groups(readers.values()):
                moments = _Moments(threads)
                inputs = self._watch(group, batches, moments)
                list(threads.map(lambda own, x, seen=moments: self._round(own, bits, seen.rounder(x)), group, inputs))
        self._nodes_in = in_runs([str(node.name) for node in nodes], _MOST_LAYERS)
        self.layers = list(self._nodes_in)

    def narrowed(self, layers: Collection[str]) -> ir.Model:
        return self._in_blocks(set(self.nodes_in(layers)))

    def nodes_in(self, layers: Iterable[str]) -> list[str]:
        return [name for layer in layers for name in self._nodes_in[layer]]

    def run(self, layers: Collection[str], batches: Iterable[Arrays]) -> list[dict[str, Array]]:
        return list(self._probe.run(self.narrowed(layers), batches))

    def _in_blocks(self, names: Collection[str]) -> ir.Model:
        model = self._graph.load()
        for node in [node for node in model.graph if node.name in names]:
            replace = gather_from_blocks if node.op_type == "Gather" else multiply_by_blocks
            replace(node, self._rounded[str(node.name)])
        sweep(model)
        return model

    def _watch(self, group: Sequence[_Siblings], batches: Sequence[Arrays], moments: "_Moments") -> list[ir.Value]:
        """Gives the inputs that `moments` has seen. All other layers are in blocks, so a large model is not held whole.

        Those before the group are as they will stay. Those after it are still blank, which makes no difference to it.
        """
        model = self._in_blocks(self._rounded.keys() - {node.name for own in group for node in own})
        nodes = {node.name: node for node in model.graph}
        inputs = [operand(nodes[own[0].name], 0) for own in group]
        self._probe.watch(model, inputs if batches else (), batches, moments.see)
        return inputs

    def _round(self, nodes: _Siblings, bits: int, rounder: Rounder) -> None:
        for node in nodes:
            self._rounded[str(node.name)] = rounder.rounded(_weights(node), bits)


class _Moments:
    """Adds up on other threads, while the model goes on running. Few rows do not repay a pass over a large sum."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self._sums: dict[ir.Value, Array] = {}
        self._rows: dict[ir.Value, int] = defaultdict(int)
        self._waiting: dict[ir.Value, list[Array]] = defaultdict(list)
        self._pending: dict[ir.Value, Future[None]] = {}

    def see(self, value: ir.Value, array: Array) -> None:
        (waiting := self._waiting[value]).append(array.reshape(-1, width := array.shape[-1]))
        if 4 * sum(map(len, waiting)) >= width:
            self._wait_for(value)
            self._pending[value] = self._threads.submit(self._add, value, np.concatenate(self._waiting.pop(value)))

    def rounder(self, value: ir.Value) -> Rounder:
        self._wait_for(value)
        if waiting := self._waiting.pop(value, None):
            self._add(value, np.concatenate(waiting))
        return Rounder(self._sums.pop(value, None), self._rows[value])

    def _add(self, value: ir.Value, rows: Array) -> None:
        moments = rows.T @ rows
        moments += self._sums.get(value, 0)
        self._sums[value], self._rows[value] = moments, self._rows[value] + len(rows)

    def _wait_for(self, value: ir.Value) -> None:
        if value in self._pending:
            self._pending.pop(value).result()


def _matrix(node: ir.Node) -> ir.Value | None:
    """The constant that it multiplies by, or picks rows of."""
    if node.domain or node.op_type not in ("Gather", "Gemm", "MatMul"):
        return None
    matrix, other = node.inputs[:2][:: 1 if node.op_type == "Gather" else -1]
    is_plain = all(
        attribute(node, name, idle) == idle for name, idle in (("axis", 0), ("transA", 0), ("alpha", 1), ("beta", 1))
    )
    if not (is_plain and matrix and other and matrix.const_value is not None and other.const_value is None):
        return None
    is_large = matrix.dtype == ir.DataType.FLOAT and matrix.const_value.size >= _FEWEST_WEIGHTS
    return matrix if is_large and len(sizes_of(matrix)) == 2 and other.shape is not None else None


def _weights(node: ir.Node) -> Array:
    """With the axes (column, term)."""
    matrix = _matrix(node)
    assert matrix is not None
    assert matrix.const_value is not None
    array = matrix.const_value.numpy()
    return array if node.op_type == "Gather" or attribute(node, "transB", 0) else array.T


def _sizes(node: ir.Node) -> tuple[int, ...]:
    return _weights(node).shape


def _blank(node: ir.Node, bits: int) -> BlockWeights:
    columns, terms = _sizes(node)
    steps = np.zeros((columns, terms // BLOCK, BLOCK * bits // 8), np.uint8)
    return BlockWeights(steps, np.zeros(steps.shape[:2], np.float16), bits)


def _fits(node: ir.Node) -> bool:
    weights = _weights(node)
    return bool(weights.shape[1] % BLOCK == 0 and max(weights.max(), -weights.min()) < _LARGEST)


def _ends_graph(node: ir.Node) -> bool:
    """Whether no other product follows it."""
    waiting = [node]
    while waiting:
        if any(user.op_type in ("Conv", "Gemm", "MatMul") for user in waiting[-1].successors()):
            return False
        waiting += waiting.pop().successors()
    return True


def _in_groups(readers: Iterable[_Siblings]) -> Iterator[list[_Siblings]]:
    """Each takes another run of the model."""
    group, size = list[_Siblings](), 0
    for own in readers:
        needed = np.dtype(np.float32).itemsize * _sizes(own[0])[1] ** 2
        if group and size + needed > _MOST_BYTES_OF_MOMENTS:
            yield group
            group, size = [], 0
        group.append(own)
        size += needed
    yield group
