"""Facts about a whole graph: the indices that it accepts, the memory that it needs, and what decides its sizes."""

import math

import onnx_ir as ir

from accelc.graph.edits import attribute, constant, nodes_of, operand, optional_operand, static_shape

_KEEP_VALUES = {
    "Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile",
    "Transpose", "Unsqueeze", "Where",
}  # fmt: skip
SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def index_limits(model: ir.Model) -> dict[str, int]:
    """For each input whose values pick rows of tables, the number of rows in the smallest."""
    found = {str(value.name): _table_sizes(value) for value in model.graph.inputs}
    return {name: min(sizes) for name, sizes in found.items() if sizes}


def has_sizes_from_data(model: ir.Model) -> bool:
    return next(nodes_of(model, *SIZED_BY_DATA), None) is not None


def peak_bytes(model: ir.Model) -> int:
    """The most that computed values take at once, counting those whose size is known."""
    last_use = {value: node for node in model.graph for value in node.inputs if value is not None}
    live = peak = sum(map(_bytes, model.graph.inputs))
    for node in model.graph:
        live += sum(map(_bytes, node.outputs))
        peak = max(peak, live)
        live -= sum(_bytes(value) for value in set(node.inputs) if value and last_use[value] is node)
    return peak


def _bytes(value: ir.Value) -> int:
    shape = static_shape(value)
    if shape is None or value.dtype in (None, ir.DataType.STRING) or value.is_initializer():
        return 0
    return math.ceil(math.prod(shape) * value.dtype.itemsize) if value.dtype else 0


def _table_sizes(start: ir.Value) -> list[int]:
    sizes, pending, seen = [], [start], {start}
    while pending:
        for node, index in pending.pop().uses():
            if node.op_type in ("Gather", "GatherElements") and index == 1:
                shape = operand(node, 0).shape
                size = None if shape is None else shape[attribute(node, "axis", 0)]
                sizes += [size] if isinstance(size, int) else []
            elif node.op_type == "OneHot" and index == 0:
                depth = constant(optional_operand(node, 1))
                sizes += [] if depth is None else [int(depth.item())]
            elif node.op_type in _KEEP_VALUES and (index == 0 or node.op_type in ("Concat", "Where")):
                pending += [value for value in node.outputs if value not in seen]
                seen.update(node.outputs)
    return sizes


def shape_arithmetic(model: ir.Model) -> set[ir.Node]:
    """The nodes that compute with the sizes of dynamic axes. ONNX Runtime keeps them on the CPU on purpose."""
    sizes: set[ir.Value] = set()
    found = set()
    for node in nodes_of(model):
        varying = [value for value in node.inputs if value is not None and constant(value) is None]
        if node.op_type in ("Shape", "Size"):
            sizes.update(node.outputs)
        elif varying and sizes.issuperset(varying) and node.op_type not in ("ConstantOfShape", "Expand", "Range"):
            sizes.update(node.outputs)
            found.add(node)
    return found
