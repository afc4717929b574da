"""Keys name the records in users' logs, so they stay as the first release wrote them."""

import numpy as np
import pytest

from accelc.engines.tvm.frontend import DeviceTraits
from accelc.engines.tvm.frontend.pipeline import lower
from accelc.engines.tvm.gpu import TRAITS

BYTES = "q = QuantizeLinear(x, s, z) r = DequantizeLinear(q, s, z) w = DequantizeLinear(steps, s)"
GRID = {"s": np.float32(0.5), "z": np.uint8(3)}
CASES = {
    "convolution": ("y = Conv<pads=[1, 1, 1, 1]>(x, w)", {"w": np.ones((5, 4, 3, 3), np.float32)}),
    "trained": ("y = Conv(x, x)", {}),
    "convolution of bytes": (f"{BYTES} y = Conv(r, w)", GRID | {"steps": np.ones((5, 4, 1, 1), np.int8)}),
    "product of bytes": (f"{BYTES} y = MatMul(r, w)", GRID | {"steps": np.ones((8, 5), np.int8)}),
    "attention": ("p = MatMul(x, x) y = Softmax(p)", {}),
    "pooling": ("p = AveragePool<kernel_shape=[2, 2], count_include_pad=1>(x) y = GlobalMaxPool(p)", {}),
    "normalisation": ("y = LayerNormalization(x, g)", {"g": np.ones(8, np.float32)}),
    "gathering": ("i = Cast<to=7>(x) y = Gather(table, i)", {"table": np.ones((9, 2), np.float32)}),
}
RELEASED = {
    "convolution": [
        "Convolution(window=1x8x8x4;0x8x1x64;3x3;1x1;1x1;1x1;1x1;8x8 groups=1 filters=5 weights=None)",
        "Map(source=Access(strides=(1,5),dtype='float32'))",
    ],
    "trained": [
        "Convolution(window=1x8x8x4;0x8x1x64;8x8;1x1;1x1;0x0;0x0;1x1 groups=1 filters=1 weights=(256,8,1,64,256))"
    ],
    "convolution of bytes": [
        "Map(source=Access(strides=(1,),dtype='float32'))",
        "Map(source=Access(strides=(1,64),dtype='uint8'))",
        "Convolution(window=1x8x8x1;0x8x1x1;1x1;1x1;1x1;0x0;0x0;8x8 groups=1 filters=5 weights=None arithmetic=vnni)",
        "Map(source=Access(strides=(1,5),dtype='float32'))",
    ],
    "product of bytes": [
        "Map(source=Access(strides=(1,),dtype='float32'))",
        "Product(batch=1:1 rows=32:2 depth=2:1 columns=5 right=None arithmetic=vnni)",
    ],
    "attention": ["Product(batch=4:64 rows=8:8 depth=8:1 columns=8 right=4:64;8:8;1)", "Softmax(strides=(256,64,8,1))"],
    "pooling": [
        "Map(source=Access(strides=(1,64),dtype='float32'))",
        "Channelwise(kind=meanwithpadding window=1x8x8x4;0x32x4x1;2x2;1x1;1x1;0x0;0x0;7x7)",
        "Reduce(kind=max strides=(4,1) reduced=49:4)",
    ],
    "normalisation": ["Normalize(strides=(256,64,8,1) epsilon=1e-05)"],
    "gathering": [
        "Imported(Cast eb0460b19ed32dfb28c4531e)",
        "Guard(count=256 stride=1 size=9 dtype=int64)",
        "Take(source=Access(strides=(0,0,0,0,1),dtype='float32') stride=2 "
        "indices=Access(strides=(256,64,8,1,0),dtype='int64') taps=1)",
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_keys_are_those_of_the_first_release(workshop, case):
    body, constants = CASES[case]
    network = lower(workshop.graph(body, {"x": workshop.floats(1, 4, 8, 8)}, constants), DeviceTraits(dot="vnni"))
    assert [launch.op.key for launch in network.launches] == RELEASED[case]


def test_the_key_of_fused_attention_stays(workshop):
    graph = workshop.graph("p = MatMul(x, x) w = Softmax(p) y = MatMul(w, x)", {"x": workshop.floats(1, 4, 8, 8)})
    assert [launch.op.key for launch in lower(graph, TRAITS).launches] == [
        "Attention(batch=4:64 rows=8:8 depth=8:1 keys=8;4:64;8:8;1 values=8;4:64;8:8;1)"
    ]
