import numpy as np
import onnx_ir as ir
import onnxruntime

from accelc.graph.long_attention import attend_in_bands
from workshops import Workshop


def test_long_attention_is_computed_a_band_of_queries_at_a_time(tmp_path):
    workshop, body = Workshop(tmp_path), "p = MatMul(q, k) s = Mul(p, scale) w = Softmax(s) y = MatMul(w, v)"
    feeds = {"q": workshop.floats(2, 2100, 4), "k": workshop.floats(2, 4, 2048), "v": workshop.floats(2, 2048, 3)}
    model = ir.load(whole := workshop.graph(body, feeds, {"scale": np.float32(0.5)}))
    assert attend_in_bands(model)
    assert [node.op_type for node in model.graph].count("Softmax") == 3
    ir.save(model, "bands.onnx")
    np.testing.assert_allclose(
        *(onnxruntime.InferenceSession(each).run(None, feeds) for each in (whole, "bands.onnx")), atol=1e-5
    )
