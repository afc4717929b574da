"""Passes for a decoder's step, whose batch is 1."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, become, constant, made_by, nodes_of, operand
from accelc.graph.writer import Writer
from accelc.runtime.tensors import Array


def share_repeated_heads(model: ir.Model) -> bool:
    """Where several heads of queries use one of keys and values, the products broadcast that and do not copy it."""
    changed = False
    for product in nodes_of(model, "MatMul"):
        turn = made_by(product.inputs[1], "Transpose")
        if (found := _before_repeating(operand(turn, 0) if turn else operand(product, 1))) is None:
            continue
        (heads, groups, repeats), write = found, Writer(product)
        right = write("Transpose", heads, perm=[1, 0, 2, 3])
        right = write("Transpose", right, perm=attribute(turn, "perm")) if turn else right
        result = write("MatMul", write("Reshape", product.inputs[0], _sizes(groups, repeats, 0, 0)), right)
        if turn:
            become(product, "Reshape", [result, _sizes(1, groups * repeats, 0, 0)])
        else:  # with the tokens first, as the next layer wants them
            by_token = write("Transpose", result, perm=[2, 0, 1, 3])
            assert heads.shape is not None
            width = heads.shape[3]
            assert isinstance(width, int)
            joined = write("Reshape", by_token, _sizes(1, -1, groups * repeats, width))
            become(product, "Transpose", [joined], perm=[0, 2, 1, 3])
        changed = True
    return changed


def _before_repeating(value: ir.Value) -> tuple[ir.Value, int, int] | None:
    """A tensor with the axes (1, head, row, column), its number of heads, and how often `value` has each."""
    joining = made_by(value, "Reshape")
    repeating = made_by(joining.inputs[0], "Expand") if joining else None
    adding = made_by(repeating.inputs[0], "Unsqueeze") if repeating else None
    if not (repeating and adding and (axes := constant(adding.inputs[1])) is not None and axes.tolist() == [2]):
        return None
    source, repeated, joined = (list(each.shape or ()) for each in (operand(adding, 0), repeating.outputs[0], value))
    if (len(source), len(repeated), len(joined)) != (4, 5, 4) or source[0] != 1 or source[3] != joined[3]:
        return None
    groups, repeats = repeated[1:3]
    if isinstance(groups, int) and isinstance(repeats, int) and joined[:2] == [1, groups * repeats]:
        return operand(adding, 0), groups, repeats
    return None


def tabulate_angles(model: ir.Model, positions: str, count: int) -> bool:
    """Looks up the sines and cosines that follow from a token's position. A GPU's own are rough for large angles."""
    (given,), changed = (value for value in model.graph.inputs if value.name == positions), False
    for node in nodes_of(model, "Cos", "Sin"):
        steps, shape = _steps_from(given, node.outputs[0], _TOKEN_BY_TOKEN), list(node.outputs[0].shape or ())
        open_axes = [place for place, size in enumerate(shape) if not isinstance(size, int)]
        if steps and len(open_axes) == 1:
            become(node, "Gather", [_evaluated(model, steps, given, np.arange(count)), given], axis=open_axes[0])
            changed = True
    return changed


def tabulate_distances(model: ir.Model, count: int) -> bool:
    """Looks up what attention adds for the distance between two tokens, which a rounded logarithm would misplace."""
    differences = (node for node in nodes_of(model, "Sub") if all(map(_counts_tokens, node.inputs)))
    changed = False
    for distance in [node.outputs[0] for node in differences]:
        for lookup in (node for node in nodes_of(model, "Gather") if not attribute(node, "axis", 0)):
            if steps := _steps_from(distance, lookup.outputs[0], _NUMBER_BY_NUMBER):
                table = _evaluated(model, steps, distance, np.arange(-count, count + 1))
                become(lookup, "Gather", [table, Writer(lookup)("Add", distance, np.array(count, np.int64))])
                changed = True
    return changed


_ARITHMETIC = {"Add", "Cast", "Div", "Mul"}
_TOKEN_BY_TOKEN = _ARITHMETIC | {"Concat", "Cos", "Sin", "Transpose", "Unsqueeze"}
_NUMBER_BY_NUMBER = _ARITHMETIC | {"Abs", "Gather", "Greater", "Less", "Log", "Min", "Neg", "Where"}


def _counts_tokens(value: ir.Value | None) -> bool:
    """Whether it is a run of places, which may begin after those that are cached."""
    if node := made_by(value, "Unsqueeze", "Add"):
        return _counts_tokens(node.inputs[0])
    return made_by(value, "Range") is not None


def _known(value: ir.Value | None) -> Array | None:
    """A tensor that is filled with one number counts as that number."""
    filled = made_by(value, "Expand")
    number = constant(filled.inputs[0]) if filled else None
    return number if number is not None and not number.ndim else constant(value)


def _steps_from(start: ir.Value, end: ir.Value, kinds: set[str]) -> list[ir.Node] | None:
    """In order, if they are of these kinds and read nothing else but constants."""
    if end is start or _known(end) is not None:
        return []
    if (last := made_by(end, *kinds)) is None:
        return None
    steps: list[ir.Node] = []
    for value in filter(None, last.inputs):
        if (earlier := _steps_from(start, value, kinds)) is None:
            return None
        steps += earlier
    return list(dict.fromkeys([*steps, last]))


def _evaluated(model: ir.Model, steps: list[ir.Node], start: ir.Value, given: Array) -> Array:
    from onnx.reference import ReferenceEvaluator  # slow to import

    values: dict[ir.Value, Array] = {start: given}
    for step in steps:
        feeds = {str(value.name): values.get(value, _known(value)) for value in step.inputs if value}
        evaluator = ReferenceEvaluator(ir.serde.serialize_node(step), opsets=dict(model.opset_imports))
        with np.errstate(divide="ignore", invalid="ignore"):  # in a branch that is not taken
            values |= zip(step.outputs, map(np.asarray, evaluator.run(None, feeds)), strict=True)
    return values[steps[-1].outputs[0]]


def _sizes(*sizes: int) -> Array:
    return np.array(sizes, np.int64)
