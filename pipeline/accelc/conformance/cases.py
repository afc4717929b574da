"""Graphs of the kinds that users bring, at the canonical opset. None needs a framework or a download."""

import math
import os
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from accelc.runtime.tensors import Array, Arrays

Place = TypeVar("Place", bound=str | os.PathLike[str])


@dataclass(frozen=True)
class Case:
    proto: onnx.ModelProto

    @classmethod
    def parse(cls, text: str, opset: int = 20, **weights: Array | tuple[int, ...]) -> Self:
        """Weights are given by their shapes, and seeded, or as arrays."""
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> case {text}')
        random = np.random.default_rng(0)
        for name, value in weights.items():
            array = value if isinstance(value, np.ndarray) else random.normal(0, 0.3, value).astype(np.float32)
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return cls(onnx.shape_inference.infer_shapes(proto, strict_mode=True))

    def model(self) -> ir.Model:
        return ir.serde.deserialize_model(self.proto)

    def save(self, path: Place) -> Place:
        onnx.save(self.proto, path)
        return path

    def feeds(self, seed: int = 1, size: int = 3) -> dict[str, Array]:
        """Integers lie in 0..7, and dynamic axes take `size`."""
        random, feeds = np.random.default_rng(seed), {}
        for value in self.proto.graph.input:
            tensor = value.type.tensor_type
            shape = [axis.dim_value if axis.HasField("dim_value") else size for axis in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            drawn = (
                random.normal(0, 2, shape)
                if dtype.kind == "f"
                else random.integers(0, 2 if dtype.kind == "b" else 8, shape)
            )
            feeds[value.name] = np.asarray(drawn, dtype)
        return feeds

    def assert_right(self, outputs: Arrays, feeds: Arrays, bound: float = 1e-4) -> None:
        expected = on_cpu(self.proto, feeds)
        np.testing.assert_equal(list(outputs), list(expected), "the outputs' names")
        for name, array in expected.items():
            np.testing.assert_allclose(outputs[name], array, rtol=bound, atol=bound, err_msg=name, strict=True)


def on_cpu(proto: onnx.ModelProto, feeds: Arrays) -> dict[str, Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def ints(*values: int | list[int]) -> Array:
    return np.array(values, np.int64)


# The last weight is large enough to be stored in a file of its own, and one output is also used further on.
CONVOLUTIONAL = Case.parse(
    """(float[1, 3, 8, 8] x) => (float[1, 40] scores, float[1, 8, 8, 8] features) {
        features = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)
        active = Relu(features)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
        flat = Flatten(pooled)
        scores = Gemm(flat, weight)
    }""",
    kernel=(8, 3, 3, 3), bias=(8,), weight=(128, 40),
)  # fmt: skip

# As PyTorch exports a transformer: a mask picked by GatherND, and a guard against rows that are wholly masked.
ATTENTION = Case.parse(
    """(int64[1, 4] tokens, int64[1, 4] mask) => (float[1, 4, 8] z, int64[1, 4] a)
    <float zero = {0}, float low = {-1e30}> {
        embedded = Gather(table, tokens)
        x = LayerNormalization(embedded, scale, shift)
        keys = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(x, keys)
        flags = Cast<to = 9>(mask)
        visible = GatherND(flags, positions)
        masked = Where(visible, scores, low)
        weights = Softmax(masked)
        broken = IsNaN(weights)
        mended = Where(broken, zero, weights)
        mixed = MatMul(mended, x)
        z = Gelu(mixed)
        a = Add(tokens, mask)
    }""",
    table=(8, 8), scale=(8,), shift=(8,), positions=np.array([[[[0, 0], [0, 1], [0, 2], [0, 3]]]], np.int64),
)  # fmt: skip

HALF = Case.parse(
    """(float[1, 3, 8, 8] x) => (float[1, 8, 6, 6] y) {
        narrow = Cast<to = 10>(x)
        features = Conv(narrow, kernel)
        active = Gelu(features)
        broken = IsNaN(active)
        mended = Where(broken, features, active)
        scores = LogSoftmax(mended)
        y = Cast<to = 1>(scores)
    }""",
    kernel=np.random.default_rng(0).normal(0, 0.1, (8, 3, 3, 3)).astype(np.float16),
)
RECURRENT = Case.parse("(float[2, 8] x, float[8, 8] weight) => (float[2, 8] y) { z = MatMul(x, weight) y = Sin(z) }")
DYNAMIC = Case.parse("(float[batch, 8] x) => (float[batch, 8] y) { y = MatMul(x, weight) }", weight=(8, 8))

# Every operator that takes an index, and others that engines disagree on for NaN, infinity and large integers.
INDEXED = Case.parse(
    """(float[1, 2, 4, 4] x, int64[2] ids, int64[50, 1] picks, int64[1, 2] pairs, int64[50, 1] places, int64[1, 1] rows,
        int64[2] steps, float[2] amounts, int64[2] counts)
    => (scores, signs, embedded, picked, paired, placed, rowed, stepped, binned, squares, remainders) {
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        active = Relu(pooled)
        scores = Softmax(active)
        signs = Sign(x)
        column = Unsqueeze(ids, one)
        embedded = Gather(table, column)
        picked = GatherElements<axis = 1>(table, picks)
        paired = GatherND(table, pairs)
        placed = ScatterElements<axis = 1>(table, places, news)
        rowed = ScatterND(table, rows, row)
        later = Add(steps, one)
        stepped = Gather(table, later)
        size = Abs(amounts)
        bins = Cast<to = 7>(size)
        binned = Gather(table, bins)
        squares = Mul(counts, counts)
        remainders = Mod(squares, seven)
    }""",
    table=(50, 8), news=(50, 1), row=(1, 8), one=ints(1), seven=ints(7),
)  # fmt: skip


class _Layers:
    """Writes a network at full size, with seeded weights that keep its signal at one scale."""

    def __init__(self) -> None:
        self._steps: list[str] = []
        self._weights: dict[str, Array] = {}
        self._random = np.random.default_rng(0)

    def step(self, operator: str, *inputs: str) -> str:
        self._steps.append(f"v{len(self._steps)} = {operator}({', '.join(inputs)})")
        return f"v{len(self._steps) - 1}"

    def constant(self, array: Array) -> str:
        self._weights[name := f"w{len(self._weights)}"] = array
        return name

    def weight(self, *shape: int, inputs: int) -> str:
        return self.constant(self._random.standard_normal(shape, np.float32) / np.float32(math.sqrt(inputs)))

    def convolution(self, x: str, before: int, after: int, side: int, stride: int = 1) -> str:
        kernel, bias = self.weight(after, before, side, side, inputs=before * side**2), self.weight(after, inputs=100)
        return self.step(f"Conv<pads = {[side // 2] * 4}, strides = {[stride] * 2}>", x, kernel, bias)

    def dense(self, x: str, before: int, after: int) -> str:
        product = self.step("MatMul", x, self.weight(before, after, inputs=before))
        return self.step("Add", product, self.weight(after, inputs=100))

    def case(self, x: str, y: str) -> Case:
        return Case.parse(f"({x}) => ({y}) {{ {' '.join(self._steps)} }}", 20, **self._weights)


def residual_network() -> Case:
    """ResNet-18's layers, for one image of 224×224."""
    net, before = _Layers(), 64
    x = net.step("Relu", net.convolution("x", 3, before, 7, 2))
    x = net.step("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        y = net.step("Relu", net.convolution(x, before, width, 3, width // before))
        shortcut = x if width == before else net.convolution(x, before, width, 1, 2)
        x, before = net.step("Relu", net.step("Add", net.convolution(y, width, width, 3), shortcut)), width
    pooled = net.step("Flatten", net.step("GlobalAveragePool", x))
    return net.case("float[1, 3, 224, 224] x", net.step("Gemm", pooled, net.weight(before, 1000, inputs=before)))


def encoder() -> Case:
    """Two of BERT's layers, for 128 tokens."""
    net, x = _Layers(), "x"

    def heads(x: str, order: list[int]) -> str:
        split = net.step("Reshape", net.dense(x, 768, 768), net.constant(ints(1, 128, 12, 64)))
        return net.step(f"Transpose<perm = {order}>", split)

    def normalised(x: str, change: str) -> str:
        scale, shift = net.constant(np.ones(768, np.float32)), net.weight(768, inputs=100)
        return net.step("LayerNormalization", net.step("Add", x, change), scale, shift)

    for _ in range(2):
        scores = net.step("MatMul", heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]))
        weights = net.step("Softmax", net.step("Mul", scores, net.constant(np.array(1 / 8, np.float32))))
        mixed = net.step("Transpose<perm = [0, 2, 1, 3]>", net.step("MatMul", weights, heads(x, [0, 2, 1, 3])))
        x = normalised(x, net.dense(net.step("Reshape", mixed, net.constant(ints(1, 128, 768))), 768, 768))
        x = normalised(x, net.dense(net.step("Gelu", net.dense(x, 768, 3072)), 3072, 768))
    return net.case("float[1, 128, 768] x", x)
