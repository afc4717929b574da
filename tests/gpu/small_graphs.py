"""A tiny graph for each way in which a GPU template can work, for devices that are slow."""

from dataclasses import dataclass, field, replace

import numpy as np

from accelc.engines.tvm.gpu.blocking import Blocking
from accelc.engines.tvm.gpu.matrix_units import matrix_unit_of
from accelc.engines.tvm.gpu.tiling import Tiling


@dataclass(frozen=True)
class SmallGraph:
    body: str
    inputs: dict
    """Their shapes, or arrays."""
    constants: dict = field(default_factory=dict)
    schedule: dict | None = None
    """For its one tuned operator, in place of the default."""

    def check(self, workshop, gpu=None, dtype="float32"):
        def arrays(shapes):
            return {k: workshop.floats(*v).astype(dtype) if isinstance(v, tuple) else v for k, v in shapes.items()}

        def start(template):
            return template.default() | self.schedule if self.schedule and template.op.effort else None

        feeds = arrays(self.inputs)
        workshop.tolerance = max(workshop.tolerance, 4 * np.finfo(dtype).eps)
        graph = workshop.graph(self.body, feeds, arrays(self.constants))
        return workshop.wander(graph, feeds, gpu or workshop.gpu, 0, start)[0]


def tiling(*sizes, **more):
    return Tiling(*sizes, **more).schedule


DENSE = "p = MatMul(x, w) s = Add(p, b) y = Relu(s)"
ATTENTION = "t = Transpose(k) p = MatMul(q, t) s = Add(p, mask) w = Softmax(s) y = MatMul(w, v)"
SMALL_GRAPHS = {
    "two buffers": SmallGraph(DENSE, {"x": (19, 40)}, {"w": (40, 36), "b": (36,)}, tiling(2, 4, 8, 8, 8, buffers=2)),
    "one buffer": SmallGraph(DENSE, {"x": (30, 21)}, {"w": (21, 35), "b": (35,)}, tiling(7, 8, 4, 8, 8)),
    "slices": SmallGraph(DENSE, {"x": (5, 70)}, {"w": (70, 12), "b": (12,)}, tiling(2, 4, 2, 2, 32, 8, 2)),
    "splits": SmallGraph(DENSE, {"x": (3, 92)}, {"w": (92, 9), "b": (9,)}, tiling(1, 4, 4, 4, 8, 2, splits=3)),
    "turned factors": SmallGraph(
        "y = Gemm<transA=1, transB=1>(x, w)", {"x": (12, 20), "w": (36, 12)}, {}, tiling(4, 4, 4, 8, 8, buffers=2)
    ),
    "convolution": SmallGraph(
        "t = Transpose<perm=[0, 3, 1, 2]>(x) y = Conv<pads=[1, 1, 1, 1], strides=[2, 1]>(t, w)",
        {"x": (1, 5, 4, 8)},
        {"w": (12, 8, 3, 3)},
    ),
    "first convolution": SmallGraph("y = Conv<pads=[1, 0, 1, 2]>(x, w)", {"x": (2, 3, 4, 3)}, {"w": (5, 3, 3, 2)}),
    "winograd": SmallGraph(
        "y = Conv<pads=[1, 1, 1, 1]>(x, w)", {"x": (1, 16, 3, 5)}, {"w": (5, 16, 3, 3)}, {"winograd": 2}
    ),
    "winograd in training": SmallGraph("y = Conv(x, w)", {"x": (1, 16, 5, 4), "w": (3, 16, 3, 3)}, {}, {"winograd": 2}),
    "depthwise": SmallGraph(
        "y = Conv<group=4, pads=[1, 1, 1, 1]>(x, w)", {"x": (1, 4, 3, 7)}, {"w": (4, 1, 3, 3)}, {"pixels": 4}
    ),
    "pooling": SmallGraph("y = AveragePool<kernel_shape=[2, 3], pads=[1, 1, 0, 1]>(x)", {"x": (1, 3, 4, 5)}),
    "attention": SmallGraph(
        ATTENTION,
        {"q": (9, 12), "k": (37, 12), "v": (37, 20), "mask": (9, 37)},
        {},
        Blocking(4, 4, 8, 4, 8, 8).schedule,
    ),
    "split attention": SmallGraph(
        ATTENTION, {"q": (1, 3), "k": (48, 3), "v": (48, 5), "mask": (48,)}, {}, Blocking(1, 4, 8, 4, 4, 16, 2).schedule
    ),
    "softmax": SmallGraph("y = Softmax(x)", {"x": (3, 37)}),
    "layer norm": SmallGraph("y = LayerNormalization(x, gain)", {"x": (5, 24)}, {"gain": (24,)}),
    "sum of rows": SmallGraph("y = ReduceSum(x, axes)", {"x": (3, 150)}, {"axes": [1]}),
    "maximum of columns": SmallGraph("y = ReduceMax(x, axes)", {"x": (70, 12)}, {"axes": [0]}),
    "look-up": SmallGraph("y = Gather(table, i)", {"i": np.arange(-20, 20) % 9 - 2}, {"table": (7, 8)}),
    "largest of a long row": SmallGraph("y = ArgMax<axis=1>(x)", {"x": (2, 150)}),
    "padded windows in space": SmallGraph(
        "y = MaxPool<kernel_shape=[2, 2, 2], strides=[1, 2, 1], pads=[1, 1, 1, 1, 1, 1]>(x)", {"x": (1, 1, 2, 3, 2)}
    ),
    "running sum": SmallGraph("y = CumSum<reverse=1>(x, axis)", {"x": (2, 70)}, {"axis": 1}),
    "scatter": SmallGraph(
        'y = ScatterND<reduction="add">(x, i, u)', {"x": (3, 4), "i": np.arange(270)[:, None] % 2, "u": (270, 4)}
    ),
    "transposition": SmallGraph("t = Transpose(x) y = Gelu(t)", {"x": (12, 11)}),
}


def check_on_matrix_unit(name, workshop):
    graph, unit = UNIT_GRAPHS[name], matrix_unit_of(workshop.gpu)
    assert unit
    replace(graph, schedule=graph.schedule | {"unit": unit}).check(workshop, dtype="float16")


UNIT_GRAPHS = {
    "whole vectors": SmallGraph(
        DENSE, {"x": (70, 104)}, {"w": (104, 72), "b": (72,)}, tiling(2, 4, 2, 1, 64, buffers=2)
    ),
    "single numbers": SmallGraph(DENSE, {"x": (35, 45)}, {"w": (45, 37), "b": (37,)}, tiling(2, 1, 1, 2, 16)),
    "slices and splits": SmallGraph(
        DENSE, {"x": (17, 172)}, {"w": (172, 20), "b": (20,)}, tiling(1, 2, 2, 1, 32, 2, 2, 2)
    ),
    "turned factors in pairs": SmallGraph(
        "y = Gemm<transA=1, transB=1>(x, w)", {"x": (38, 50), "w": (33, 38)}, {}, tiling(4, 1, 1, 1, 32)
    ),
    "batch": SmallGraph("y = MatMul(x, w)", {"x": (2, 19, 32), "w": (2, 32, 21)}, {}, tiling(1, 1, 2, 2, 32)),
    "convolution": SmallGraph(
        "t = Transpose<perm=[0, 3, 1, 2]>(x) y = Conv<pads=[1, 1, 1, 1], strides=[2, 1], group=2>(t, w)",
        {"x": (2, 5, 4, 16)},
        {"w": (40, 8, 3, 3)},
        tiling(1, 2, 2, 1, 32, buffers=2),
    ),
    "first convolution": SmallGraph(
        "y = Conv<pads=[1, 0, 1, 2]>(x, w)", {"x": (2, 3, 5, 4)}, {"w": (18, 3, 3, 3)}, tiling(1, 1, 2, 2, 16)
    ),
}
"""For matrix units, in fp16."""
