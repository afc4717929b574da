"""Makes a graph take its random numbers from an input, as `runtime/noise.py` describes."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, operand, optional_operand
from accelc.graph.writer import Writer
from accelc.runtime.noise import CYCLES, NOISE, pool_shape
from accelc.runtime.tensors import Array

_DRAWING = ("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def take_noise_as_input(model: ir.Model) -> int:
    """Gives the number of draws. Those in a loop or a branch are left, since their number is not known."""
    # Seeds have no other use here, so an exporter that reorders the draws numbers them with those.
    nodes = sorted(filter(_draws, model.graph), key=lambda node: attribute(node, "seed", 0))
    if nodes:
        pool = ir.val(NOISE, ir.DataType.FLOAT, ir.Shape(pool_shape(len(nodes))))
        model.graph.inputs.append(pool)
        for number, node in enumerate(nodes):
            _Draw(node, pool, number).replace()
    return len(nodes)


def _draws(node: ir.Node) -> bool:
    if node.domain == "" and node.op_type == "Dropout":
        is_training = ir.convenience.get_const_tensor(mode) if (mode := optional_operand(node, 2)) else None
        return is_training is not None and bool(is_training.numpy())
    return node.domain == "" and node.op_type in _DRAWING


class _Draw:
    def __init__(self, node: ir.Node, pool: ir.Value, number: int) -> None:
        self._node, self._write = node, Writer(node)
        self._rows = self._write("Gather", pool, np.array(number))
        self._shape = self._write("Shape", node.inputs[0]) if node.inputs else np.array(attribute(node, "shape"), "i8")
        self._count = self._write("ReduceProd", self._shape)

    def replace(self) -> None:
        node, write = self._node, self._write
        if node.op_type == "Dropout":
            self._drop()
            return
        if node.op_type == "Bernoulli":
            drawn = write("Less", self._uniform(), write("Cast", operand(node, 0), to=ir.DataType.FLOAT))
        elif "Normal" in node.op_type:
            radius = write("Sqrt", write("Mul", write("Log", write("Sub", _float(1), self._uniform())), _float(-2)))
            normal = write("Mul", radius, write("Cos", write("Mul", self._uniform(1), _float(math.tau))))
            drawn = self._stretched(normal, attribute(node, "scale", 1), attribute(node, "mean", 0))
        else:
            low = attribute(node, "low", 0)
            drawn = self._stretched(self._uniform(), attribute(node, "high", 1) - low, low)
        if node.inputs and "dtype" not in node.attributes:
            write.finish(write("CastLike", drawn, operand(node, 0)))
        else:
            write.finish(write("Cast", drawn, to=attribute(node, "dtype", ir.DataType.FLOAT)))

    def _drop(self) -> None:
        node, write = self._node, self._write
        ratio = optional_operand(node, 1) or _float(0.5)
        share = write("Sub", _float(1), write("Cast", ratio, to=ir.DataType.FLOAT))
        is_kept = write("Less", self._uniform(), share)
        for mask in node.outputs[1:]:
            mask.replace_all_uses_with(is_kept)
        gain = write("Where", is_kept, write("Reciprocal", share), _float(0))
        write.finish(write("Mul", operand(node, 0), write("CastLike", gain, operand(node, 0))))

    def _uniform(self, row: int = 0) -> ir.Value:
        write, parts = self._write, []
        numbers = write("Gather", self._rows, np.array(row))
        for cycle in CYCLES:
            turns = write("Add", write("Div", self._count, np.array([cycle.stop - cycle.start])), np.array([1]))
            repeated = write("Tile", write("Slice", numbers, np.array([cycle.start]), np.array([cycle.stop])), turns)
            parts.append(write("Slice", repeated, np.array([0]), self._count))
        total = write("Sum", *parts)
        return write("Reshape", write("Sub", total, write("Floor", total)), self._shape)

    def _stretched(self, value: ir.Value, scale: float, offset: float) -> ir.Value:
        return self._write("Add", self._write("Mul", value, _float(scale)), _float(offset))


def _float(number: Any) -> Array:
    return np.array(number, np.float32)
