"""A Gemm takes only a matrix, so Reshapes surround it, and nothing fuses across those. Kernels take any rows."""

from math import prod

import onnx_ir as ir

from accelc.graph.edits import attribute, bypass, constant, nodes_of, operand, sizes_of

from .quantised import CONVERSIONS, grid_of


def restore_row_axes(model: ir.Model) -> None:
    """Gives flattened values back their axes. The graph is no longer valid ONNX then."""
    for flattening in nodes_of(model, "Reshape"):
        flat = sizes_of(flattening.outputs[0])
        if len(flat) != 2 or not (region := _flat_region(flattening.outputs[0])):
            continue
        values, ends = region
        shapes = map(sizes_of, (*(end.outputs[0] for end in ends), operand(flattening, 0)))
        rows = next((shape[:-1] for shape in shapes if len(shape) > 2 and prod(shape[:-1]) == flat[0]), flat[:1])
        for value in values:
            value.shape = ir.Shape((*rows, sizes_of(value)[-1]))
        for reshape in (flattening, *ends):
            if reshape.outputs[0].shape == operand(reshape, 0).shape:
                bypass(reshape, operand(reshape, 0))


def _flat_region(matrix: ir.Value) -> tuple[list[ir.Value], list[ir.Node]] | None:
    """The values that are made from a matrix row by row, and the Reshapes in which all of that ends, if it does."""
    values, ends = [matrix], []
    for value in values:  # which grows as more are found
        if value.is_graph_output() or sizes_of(value)[:-1] != sizes_of(matrix)[:1]:
            return None
        for user, position in value.uses():
            if user.op_type == "Reshape":
                ends.append(user)
            elif position == 0 and _works_row_by_row(user):
                values.append(user.outputs[0])
            else:
                return None
    return values, ends


def _works_row_by_row(node: ir.Node) -> bool:
    if node.domain:
        return False
    if node.op_type in CONVERSIONS:
        return grid_of(node) is not None
    ranks = [getattr(constant(value), "ndim", None) for value in node.inputs[1:]]
    if node.op_type in ("Gemm", "MatMul"):  # one in integers has no other inputs left
        return not attribute(node, "transA") and ranks in ([], [2], [2, 0], [2, 1])
    return node.op_type in ("Add", "Mul") and ranks in ([0], [1])
