"""The layers that int8 speeds up: convolutions and matrix products with constant weights."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, become, constant, is_used_once, operand
from accelc.graph.tidy import infer_shapes
from accelc.graph.writer import Writer
from accelc.runtime.tensors import Array

_LEAST_SHARE = 0.002


@dataclass(frozen=True)
class WeightProduct:
    node: ir.Node

    @property
    def source(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def weights(self) -> Array:
        return np.asarray(constant(self.node.inputs[1]))

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def work(self) -> float:
        sizes = [size for size in self.node.outputs[0].shape or () if isinstance(size, int)]
        return max(1, math.prod(sizes) / self.weights.shape[self.output_axis]) * self.weights.size

    @property
    def output_axis(self) -> int:
        """Of the weights."""
        return 0 if self.is_convolution or attribute(self.node, "transB") else 1

    @property
    def channel_axis(self) -> int:
        """Of the source."""
        return 1 if self.is_convolution else -1

    def grouped(self, weights: Array) -> Array:
        """A view with these axes: groups, outputs of a group, inputs of a group, positions in the window."""
        if self.is_convolution:
            groups = attribute(self.node, "group", 1)
            return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        return np.moveaxis(weights, self.output_axis, 0)[None, :, :, None]

    def gain_of_each_input(self) -> Array:
        """The largest weight on each input channel, each output's weights being on the scale that int8 gives them."""
        magnitudes = np.abs(self.grouped(self.weights))
        relative = magnitudes / np.maximum(magnitudes.max(axis=(2, 3), keepdims=True), 1e-30)
        return np.asarray(relative.max(axis=(1, 3)).ravel())

    def with_inputs_scaled(self, factors: Array) -> Array:
        weights = self.weights.copy()
        view = self.grouped(weights)
        view *= factors.reshape(len(view), 1, -1, 1)
        return weights


def as_product(node: ir.Node) -> WeightProduct | None:
    if node.domain != "" or node.op_type not in ("Conv", "Gemm", "MatMul") or operand(node, 0).is_initializer():
        return None
    weights = constant(node.inputs[1])
    if weights is None or weights.dtype != np.float32 or not weights.size or not np.isfinite(weights).all():
        return None
    is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1
    has_constant_bias = all(value is None or value.is_initializer() for value in node.inputs[2:])
    fits = is_plain and has_constant_bias and (node.op_type == "Conv" or weights.ndim == 2)
    return WeightProduct(node) if fits else None


def products_of(model: ir.Model) -> list[WeightProduct]:
    """Without the dense layers, such as a classifier's last, that are too small a share of the work to risk."""
    products = [product for node in model.graph if (product := as_product(node))]
    least = _LEAST_SHARE * sum(product.work for product in products)
    return [product for product in products if product.is_convolution or product.work >= least]


def join_biases(model: ir.Model) -> None:
    """Makes a Gemm of each MatMul and its bias. ONNX Runtime would do so itself, and lose the integer kernel."""
    rows: dict[ir.Value, ir.Value] = {}
    for product in products_of(model):
        node, result = product.node, product.node.outputs[0]
        if node.op_type != "MatMul" or not is_used_once(result) or (add := result.consumers()[0]).op_type != "Add":
            continue
        bias = add.inputs[add.inputs[0] is result]
        shape = [size if isinstance(size, int) else -1 for size in result.shape or ()]
        inputs, outputs = product.weights.shape
        if not shape or shape.count(-1) > 1 or getattr(constant(bias), "shape", None) != (outputs,):
            continue
        if product.source not in rows:
            rows[product.source] = Writer(node)("Reshape", product.source, np.array([-1, inputs]))
        become(node, "Gemm", [rows[product.source], node.inputs[1], bias])
        result.shape = None
        become(add, "Reshape", [result, np.array(shape)])
    infer_shapes(model)
