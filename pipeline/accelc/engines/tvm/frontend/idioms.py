"""Finds runs of small operators that language models share, and leaves one node for each, which one kernel computes."""

import onnx_ir as ir

from accelc.graph.edits import attribute, become, constant, made_by, operand, optional_operand, remove_if_unused

from .open_shapes import slices_of
from .values import content_of, known_shape, shape_of

ROOT_MEAN_SQUARE, ROTATE = "RootMeanSquare", "Rotate"


def gather_idioms(graph: ir.Graph) -> None:
    for node in graph:
        if node.outputs[0].dtype == ir.DataType.FLOAT and known_shape(node.outputs[0]):
            _root_mean_square(node)
            _rotate(node)
    for node in reversed(list(graph)):
        remove_if_unused(node)


def _root_mean_square(node: ir.Node) -> None:
    """x · 1 / √(mean(x²) + epsilon), along the last axis."""
    steps = _chain(
        node.outputs[0], ("Mul", 1), ("Reciprocal", 0), ("Sqrt", 0), ("Add", 0), ("ReduceMean", 0), ("Pow", 0)
    )
    if not steps:
        return
    x, (*_, adding, mean, square) = operand(node, 0), steps
    numbers = [constant(optional_operand(step, 1)) for step in (square, mean, adding)]
    power, axis, epsilon = (None if each is None or each.size != 1 else each.item() for each in numbers)
    fits = power == 2 and axis in (-1, len(shape_of(x)) - 1) and attribute(mean, "keepdims", 1)
    if fits and epsilon is not None and square.inputs[0] is x and shape_of(x) == shape_of(node.outputs[0]):
        become(node, ROOT_MEAN_SQUARE, [x], epsilon=float(epsilon))


def _rotate(node: ir.Node) -> None:
    """x · cosines + concat(-second half, first half) · sines"""
    straight = _chain(node.outputs[0], ("Add", 0), ("Mul", 0))
    crossed = _chain(node.outputs[0], ("Add", 1), ("Mul", 0), ("Concat", 0), ("Neg", 0), ("Slice", 0))
    if not (straight and crossed) or len(crossed[2].inputs) != 2:
        return
    (x, cosines), (_, scaling, joining, _, second) = straight[1].inputs, crossed
    shape, first = shape_of(node.outputs[0]), made_by(joining.inputs[1], "Slice")
    factors = (x, cosines, scaling.inputs[1])
    if not (
        x and first and isinstance(width := shape[-1], int) and shape_of(x) == shape == shape_of(joining.outputs[0])
    ):
        return
    halves = _is_half(first, x, 0) and _is_half(second, x, width // 2)
    if halves and all(value and shape_of(value)[-1:] == (width,) for value in factors):
        become(node, ROTATE, factors)


def _is_half(node: ir.Node, x: ir.Value, start: int) -> bool:
    if node.inputs[0] is not x or any(content_of(value) is None for value in node.inputs[1:] if value):
        return False
    *outer, width = shape_of(x)
    runs = {axis: (run.start, 2 * run.count, run.step) for axis, run in slices_of(node).items()}
    return runs == {len(outer): (start, width, 1)}


def _chain(value: ir.Value | None, *steps: tuple[str, int]) -> list[ir.Node]:
    """The nodes that lead to a value, backwards: each of a type, and with the input by which the chain goes on."""
    nodes = []
    for op_type, position in steps:
        if (node := made_by(value, op_type)) is None:
            return []
        nodes.append(node)
        value = node.inputs[position]
    return nodes
