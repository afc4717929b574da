"""Takes a batch through the layers with large images a few images at a time, so that those stay in the cache."""

from collections.abc import Iterator, Sequence
from math import prod

import onnx_ir as ir

from accelc.graph.edits import attribute, constant, operand, sizes_of

from ..shapes import divisors
from .fusion import ELEMENTWISE
from .quantised import CONVERSIONS, grid_of

_WINDOWS = ("AveragePool", "Conv", "MaxPool")
_MOST_SLICES = 64


def slice_batches(graph: ir.Graph, room: float) -> None:
    for run in list(_runs(graph, room)):
        batch = sizes_of(run[0].outputs[0])[0]
        largest = max(map(_floats, run))
        counts = [count for count in divisors(batch) if count <= _MOST_SLICES]
        count = next((count for count in counts if largest <= room * count), counts[-1])
        if count > 1 and sum(node.op_type in _WINDOWS for node in run) > 1:  # a lone layer hands nothing on
            _repeat(graph, run, count)


def _runs(graph: ir.Graph, room: float) -> Iterator[list[ir.Node]]:
    run: list[ir.Node] = []
    for node in graph:
        follows = any(value and value.producer() in run for value in node.inputs)
        if _is_image_by_image(node) and (_gains(node, room) if node.op_type in _WINDOWS else follows):
            if run and sizes_of(run[0].outputs[0])[0] != sizes_of(node.outputs[0])[0]:
                yield run
                run = []
            run.append(node)
        elif run:
            yield run
            run = []
    if run:
        yield run


def _is_image_by_image(node: ir.Node) -> bool:
    shape = sizes_of(node.outputs[0])
    if node.domain or len(node.outputs) > 1 or len(shape) < 3 or shape[0] == 1:
        return False
    if node.op_type in CONVERSIONS and grid_of(node) is None:
        return False
    if node.op_type in (*_WINDOWS, "BatchNormalization"):
        return constant(node.inputs[0]) is None and all(not v or constant(v) is not None for v in node.inputs[1:])
    if node.op_type not in ELEMENTWISE and not (node.op_type == "Concat" and attribute(node, "axis") % len(shape)):
        return False

    def fits(value: ir.Value) -> bool:
        if (array := constant(value)) is not None:
            return array.ndim < len(shape) or len(array) == 1
        return len(sizes_of(value)) == len(shape) and sizes_of(value)[0] == shape[0]

    return all(map(fits, filter(None, node.inputs)))


def _gains(window: ir.Node, room: float) -> bool:
    """Each slice reads all of the weights again."""
    weights = sum(array.size for array in map(constant, window.inputs[1:]) if array is not None)
    return _floats(window) > max(room, weights * sizes_of(window.outputs[0])[0])


def _repeat(graph: ir.Graph, run: Sequence[ir.Node], count: int) -> None:
    """The copies' results keep their names, by which a profile finds their layers."""
    made = [node.outputs[0] for node in run]
    read = dict.fromkeys(value for node in run for value in node.inputs if value and constant(value) is None)
    parts = {value: [_part(value, count) for _ in range(count)] for value in (*read, *made)}
    nodes = [ir.node("Split", [value], {"axis": 0}, outputs=parts[value]) for value in read if value not in made]
    for number in range(count):
        for node in run:
            inputs = [parts[value][number] if value in parts else value for value in node.inputs]
            result = parts[node.outputs[0]][number]
            attributes, marks = node.attributes.values(), node.metadata_props
            nodes.append(ir.Node("", node.op_type, inputs, attributes, outputs=[result], metadata_props=marks))
    for value in made:
        if value.is_graph_output() or set(value.consumers()).difference(run):
            nodes.append(ir.node("Concat", parts[value], {"axis": 0}, outputs=[_part(value, 1)]))
            value.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
    graph.insert_before(run[0], nodes)
    graph.remove(run, safe=True)


def _part(value: ir.Value, count: int) -> ir.Value:
    batch, *image = sizes_of(value)
    return ir.Value(name=value.name, type=value.type, shape=ir.Shape((batch // count, *image)))


def _floats(node: ir.Node) -> int:
    return max(prod(sizes_of(value)) for value in (operand(node, 0), node.outputs[0]))
