import numpy as np
import onnx
import onnx_ir as ir
import pytest

from accelc.graph.store import save_graph
from accelc.measure import peak
from accelc.measure.flops import Work, graph_work
from accelc.targets.registry import parse_target
from accelc.targets.survey import survey
from target_options import installed


def work_of(signature, body, folder, shapes=None):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {signature} {{ {body} }}')
    return graph_work(save_graph(ir.from_proto(model), folder), shapes or {})


@pytest.mark.parametrize(
    ("inputs", "body", "flops"),
    [
        ("float[2,3] a, float[3,5] b", "y = MatMul(a, b)", 2 * 2 * 3 * 5),
        ("float[7,2,3] a, float[3,5] b", "y = MatMul(a, b)", 7 * 2 * 2 * 3 * 5),
        ("float[3,2] a, float[5,3] b", "y = Gemm<transA=1, transB=1>(a, b)", 2 * 2 * 3 * 5),
        ("float[1,4,9,9] a, float[6,2,3,3] b", "y = Conv<group=2, strides=[2,2]>(a, b)", 2 * 6 * 4 * 4 * 2 * 9),
        ("float[1,4,5,5] a, float[4,6,3,3] b", "y = ConvTranspose<strides=[2,2]>(a, b)", 2 * 4 * 25 * 6 * 9),
        ("float[7,2,3] a, float[7,3,5] b", 'y = Einsum<equation="...ij,...jk->...ik">(a, b)', 7 * 2 * 2 * 3 * 5),
        ("float[1,2,4,4] a", "y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)", 32),
        ("float[2,3] a", "t = Transpose(a) y = Relu(t)", 6),
        ("float[5,2,3] a, float[1,16,3] w, float[1,16,4] r", "y = LSTM<hidden_size=4>(a, w, r)", 2 * 10 * 16 * 7),
    ],
)
def test_operations_are_counted_as_in_a_textbook(inputs, body, flops, tmp_path):
    assert work_of(f"({inputs}) => (float[] y)", body, tmp_path).flops == flops


def test_a_table_counts_only_the_rows_that_are_read(tmp_path):
    work = work_of("(float[1000,8] table, int64[3] ids) => (float[] y)", "y = Gather(table, ids)", tmp_path)
    assert work == Work(0, 3 * 8 * 4 + 3 * 8 + 3 * 8 * 4)


def test_a_dynamic_axis_takes_the_size_that_is_timed(tmp_path):
    shapes = {"a": (6, 3), "b": (3, 5)}
    assert work_of("(float[N,3] a, float[3,5] b) => (float[N,5] y)", "y = MatMul(a, b)", tmp_path, shapes).flops == 180


def test_a_product_whose_size_depends_on_the_data_has_no_count(tmp_path):
    body = "kept = Compress<axis=0>(a, keep) y = MatMul(kept, b)"
    assert work_of("(float[4,3] a, bool[4] keep, float[3,5] b) => (float[] y)", body, tmp_path) is None


def test_a_vendor_s_operator_has_no_count(tmp_path):
    assert work_of("(float[4,3] a) => (float[4,3] y)", "y = com.microsoft.FusedMatMul(a, a)", tmp_path) is None


@pytest.mark.parametrize("target", ["cpu", "webgpu"])
def test_the_peak_is_measured_on_the_device(target, monkeypatch):
    if target == "webgpu":
        installed("lavapipe")
    for name, value in {"_SQUARES": (64,), "_STREAMED": 512, "_SECONDS_FOR_EACH": 0}.items():
        monkeypatch.setattr(peak, name, value)
    found = peak.measure_peak(survey(*parse_target(target)).working[0], 60)
    assert np.isfinite([found.gflops, found.gigabytes_per_second]).all()
    assert found.gflops > 0
