"""Small graphs of the kinds that users bring, at the canonical opset."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime


@dataclass(frozen=True)
class Case:
    proto: onnx.ModelProto

    @classmethod
    def parse(cls, text, opset=20, **weights):
        """Weights are given by their shapes, and seeded, or as arrays."""
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> case {text}')
        random = np.random.default_rng(0)
        for name, value in weights.items():
            array = value if isinstance(value, np.ndarray) else random.normal(0, 0.3, value).astype(np.float32)
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return cls(onnx.shape_inference.infer_shapes(proto, strict_mode=True))

    def model(self):
        return ir.from_proto(self.proto)

    def save(self, path):
        onnx.save(self.proto, path)
        return path

    def feeds(self, seed=1, size=3):
        """Integers lie in 0..7, and dynamic axes take `size`."""
        random, feeds = np.random.default_rng(seed), {}
        for value in self.model().graph.inputs:
            shape, dtype = [axis if isinstance(axis, int) else size for axis in value.shape], value.dtype.numpy()
            drawn = (
                random.normal(0, 2, shape)
                if dtype.kind == "f"
                else random.integers(0, 2 if dtype.kind == "b" else 8, shape)
            )
            feeds[value.name] = np.asarray(drawn, dtype)
        return feeds

    def assert_right(self, outputs, feeds, bound=1e-4):
        expected = on_cpu(self.proto, feeds)
        assert list(outputs) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(outputs[name], array, rtol=bound, atol=bound, err_msg=name, strict=True)


def on_cpu(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def ints(*values):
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
