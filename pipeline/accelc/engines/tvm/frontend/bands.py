"""Takes a large image through a depthwise convolution, and those before and after it, a band of rows at a time.

What lies between them is several times the size of what goes in and comes out, and so stays in the cache.
"""

from collections.abc import Sequence
from itertools import takewhile
from math import prod

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, operand, set_attribute, sizes_of

from ..shapes import ceil_div
from .fusion import ELEMENTWISE

_DOWN = 2
_WINDOW = {"strides": 1, "dilations": 1, "pads": 0}
_FEWEST_ROWS = 7
"""Of results in a band. The rows that neighbouring bands share are computed twice."""


def convolve_in_bands(graph: ir.Graph, room: float) -> None:
    """`room` is the floats that stay in the cache from one layer to the next."""
    nodes, done = list(graph), 0
    for position, node in enumerate(nodes):
        if position < done or not _is_depthwise(node) or (floats := prod(sizes_of(operand(node, 0)))) <= 2 * room:
            continue
        before = [*takewhile(_is_elementwise, reversed(nodes[done:position]))]
        start, height = position - len(before) - 1, sizes_of(node.outputs[0])[_DOWN]
        runs = (nodes[start:end] for end in _ends(nodes, position)) if start >= done else ()
        count = min(int(ceil_div(floats, int(room))), height // _FEWEST_ROWS)
        if count > 1 and (run := next(filter(_is_chain, runs), None)):
            done = start + len(run)
            _repeat(graph, run, ceil_div(height, count))


def _ends(nodes: Sequence[ir.Node], depthwise: int) -> list[int]:
    """Where a run may end, the furthest first. It takes in at most one more convolution, which is pointwise."""
    end = depthwise + 1 + len([*takewhile(_is_elementwise, nodes[depthwise + 1 :])])
    if end < len(nodes) and _is_convolution(nodes[end]) and prod(sizes_of(operand(nodes[end], 1))[2:]) == 1:
        end += 1 + len([*takewhile(_is_elementwise, nodes[end + 1 :])])
    return list(range(end, depthwise, -1))


def _is_convolution(node: ir.Node) -> bool:
    is_plain = node.op_type == "Conv" and not node.domain and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    are_fixed = is_plain and len(sizes_of(operand(node, 0))) == len(sizes_of(node.outputs[0])) == 4
    if not (are_fixed and all(not value or constant(value) is not None for value in node.inputs[1:])):
        return False
    return int(max(attribute(node, "pads", (0,)))) < len(_reach(node, range(1)))  # or a band may see only padding


def _is_depthwise(node: ir.Node) -> bool:
    return _is_convolution(node) and attribute(node, "group", 1) == sizes_of(operand(node, 0))[1] > 1


def _is_elementwise(node: ir.Node) -> bool:
    shape = sizes_of(node.outputs[0])

    def fits(value: ir.Value) -> bool:
        array = constant(value)
        return sizes_of(value) == shape if array is None else prod(array.shape[-2:]) == 1

    operands = node.inputs[:1] if node.op_type == "BatchNormalization" else node.inputs
    is_plain = node.op_type in ELEMENTWISE and not node.domain and len(node.outputs) == 1 and len(shape) == 4
    return is_plain and all(map(fits, filter(None, operands)))


def _is_chain(run: Sequence[ir.Node]) -> bool:
    """Whether each convolution alone reads what comes before it, and only the last result leaves."""
    if not _is_convolution(run[0]):
        return False
    stage: list[ir.Value] = []
    for node in run:
        made = [value for value in node.inputs if value and value.producer() in run]
        if node is not run[0] and not (made and all(value in stage for value in made)):
            return False
        stage = [*stage * (node.op_type != "Conv"), node.outputs[0]]
    values = (node.outputs[0] for node in run[:-1])
    return all(value.uses() and {*value.consumers()} <= {*run} and not value.is_graph_output() for value in values)


def _repeat(graph: ir.Graph, run: Sequence[ir.Node], tallest: int) -> None:
    """The copies' results keep their names, by which a profile finds their layers."""
    result, nodes, bands = run[-1].outputs[0], list[ir.Node](), []
    height = sizes_of(result)[_DOWN]
    for top in range(0, height, tallest):
        nodes += _band(run, range(top, min(top + tallest, height)))
        bands.append(nodes[-1].outputs[0])
    nodes.append(ir.node("Concat", bands, {"axis": _DOWN}, outputs=[_rows_of(result, height)]))
    result.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
    graph.insert_before(run[0], nodes)
    graph.remove(run, safe=True)


def _band(run: Sequence[ir.Node], wanted: range) -> list[ir.Node]:
    spans = {}
    for node in reversed(run):
        reach = _reach(node, wanted)
        rows = range(max(reach.start, 0), min(reach.stop, sizes_of(_image_of(node))[_DOWN]))
        spans[node], wanted = (wanted, reach, rows), rows
    slices, nodes, parts = [], [], dict[ir.Value, ir.Value]()
    for node in run:
        made, reach, rows = spans[node]
        inputs = [parts.get(value, value) if value else None for value in node.inputs]
        for place, value in enumerate(node.inputs):
            if value and value not in parts and len(sizes_of(value)) == 4 and constant(value) is None:
                bounds = [
                    ir.val("", const_value=ir.tensor(np.array([each]))) for each in (rows.start, rows.stop, _DOWN)
                ]
                slices.append(ir.node("Slice", [value, *bounds], outputs=[_rows_of(value, len(rows))]))
                inputs[place] = slices[-1].outputs[0]
        parts[node.outputs[0]] = part = _rows_of(node.outputs[0], len(made))
        attributes, marks = node.attributes.values(), node.metadata_props
        nodes.append(ir.Node("", node.op_type, inputs, attributes, outputs=[part], metadata_props=marks))
        if node.op_type == "Conv":
            _, left, _, right = attribute(node, "pads", (0, 0, 0, 0))
            set_attribute(nodes[-1], "pads", [rows.start - reach.start, left, reach.stop - rows.stop, right])
    return slices + nodes


def _image_of(node: ir.Node) -> ir.Value:
    return operand(node, 0) if node.op_type == "Conv" else node.outputs[0]


def _reach(node: ir.Node, results: range) -> range:
    """The rows that it reads for these. Those beyond the image are padding."""
    if node.op_type != "Conv":
        return results
    step, dilation, before = (attribute(node, name, (usual,))[0] for name, usual in _WINDOW.items())
    span = (sizes_of(operand(node, 1))[_DOWN] - 1) * dilation + 1
    return range(results.start * step - before, results[-1] * step - before + span)


def _rows_of(value: ir.Value, count: int) -> ir.Value:
    images, channels, _, width = sizes_of(value)
    return ir.Value(name=value.name, type=value.type, shape=ir.Shape((images, channels, count, width)))
