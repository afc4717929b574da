"""Takes attention over thousands of positions a band of queries at a time, so that its scores are never held whole."""

from math import prod

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, become, constant, made_by, nodes_of, operand, remove_if_unused, sizes_of
from accelc.graph.writer import Writer

_LONG = 2048 * 2048
"""In the scores of one head."""
_BAND = 1 << 22
"""In the scores of all heads."""
_SOFTMAX_ALONG_ONE_AXIS = 13
_ROW_BY_ROW = ("Div", "IsNaN", "Mul", "Softmax", "Where")


def attend_in_bands(model: ir.Model, narrowest: int = 0) -> bool:
    """Only heads of more than `narrowest` columns. Says whether there was any such attention."""
    changed = False
    if model.opset_imports.get("", 0) < _SOFTMAX_ALONG_ONE_AXIS:
        return False
    for weighing in nodes_of(model, "MatMul"):
        scores, columns = sizes_of(operand(weighing, 0)), sizes_of(weighing.outputs[0])[-1:]
        if prod(scores[-2:]) < _LONG or not columns > (narrowest,) or not (steps := _steps_to(operand(weighing, 0))):
            continue
        if all(step.op_type != "Softmax" for step in steps) or sum(step.op_type == "MatMul" for step in steps) != 1:
            continue
        write, queries, height = Writer(weighing), operand(steps[0], 0), max(1, _BAND * scores[-2] // prod(scores))
        bands = []
        for start in range(0, scores[-2], height):
            ends = (np.array([end]) for end in (start, start + height, -2))
            made: dict[ir.Value | None, ir.Value] = {queries: write("Slice", queries, *ends)}
            for step in (*steps, weighing):
                first, *others = step.inputs
                others = others if step.op_type == "MatMul" else [made.get(each, each) for each in others]
                made[step.outputs[0]] = write(step.op_type, made.get(first, first), *others)
            bands.append(made[weighing.outputs[0]])
        become(weighing, "Concat", bands, axis=len(sizes_of(weighing.outputs[0])) - 2)
        for step in reversed(steps):
            remove_if_unused(step)
        changed = True
    return changed


def _steps_to(value: ir.Value) -> list[ir.Node] | None:
    """In order, from a product on, if each row of their results depends on that row of the product alone."""
    if product := made_by(value, "MatMul"):
        return [product]
    node = made_by(value, *_ROW_BY_ROW)
    if node is None or attribute(node, "axis", -1) not in (-1, len(sizes_of(value)) - 1):
        return None
    steps: list[ir.Node] = []
    for given in filter(None, node.inputs):
        if (number := constant(given)) is not None and number.size == 1:
            continue
        if (earlier := _steps_to(given)) is None:
            return None
        steps += earlier
    return list(dict.fromkeys([*steps, node]))
