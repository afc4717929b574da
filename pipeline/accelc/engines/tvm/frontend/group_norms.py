"""Group norm, which exporters write as an instance norm between two reshapes. Those would put the channels first."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, is_used_once, made_by, nodes_of, operand, remove_if_unused, static_shape
from accelc.graph.writer import Writer


def normalize_groups_by_channel(model: ir.Model) -> None:
    for norm in nodes_of(model, "InstanceNormalization"):
        merging, result = made_by(norm.inputs[0], "Reshape"), norm.outputs[0]
        if not (merging and is_used_once(result) and result.dtype == ir.DataType.FLOAT):
            continue
        (parting,), x = result.consumers(), operand(merging, 0)
        shape, grouped = static_shape(x) or (), static_shape(result) or ()
        is_undone = parting.op_type == "Reshape" and static_shape(parting.outputs[0]) == shape
        if is_undone and len(shape) == 4 and grouped[:1] == shape[:1] and all(shape) and not shape[1] % grouped[1]:
            write = Writer(parting)
            write.finish(_normalized(write, x, shape, grouped[1], norm))
            remove_if_unused(norm)


def _normalized(write: Writer, x: ir.Value, shape: tuple[int, ...], groups: int, norm: ir.Node) -> ir.Value:
    """A group's variance is the mean of its channels' own, and that of their means."""
    batch, channels, *_ = shape
    by_group, pixels, members = np.array([batch, groups, channels // groups]), np.array([2, 3]), np.array([2])

    def grouped(each_channel: ir.Value) -> ir.Value:
        return write("Reshape", each_channel, by_group)

    def spread(each_group: ir.Value) -> ir.Value:
        return write("Reshape", write("Expand", each_group, by_group), np.array([batch, channels, 1, 1]))

    def squared_distance(value: ir.Value, centre: ir.Value) -> ir.Value:
        return write("Pow", write("Sub", value, centre), np.array(2, np.float32))

    means = write("ReduceMean", x, pixels)
    within = grouped(write("ReduceMean", squared_distance(x, means), pixels))
    mean = write("ReduceMean", means := grouped(means), members)
    variance = write("ReduceMean", write("Add", within, squared_distance(means, mean)), members)
    deviation = write("Sqrt", write("Add", variance, np.array(attribute(norm, "epsilon", 1e-5), np.float32)))
    gain, shift = (write("Unsqueeze", value, np.array([1])) for value in norm.inputs[1:])
    centre, factor, offset = map(spread, (mean, write("Div", gain, deviation), shift))
    return write("Add", write("Mul", write("Sub", x, centre), factor), offset)
