import numpy as np
import onnx
import pytest

from accelc.graph.store import save_graph
from accelc.precision.probe import Probe
from accelc.runtime.functions import MAIN
from accelc.runtime.tensors import Sample, Signature, TensorSpec
from accelc.sources.export import Export, Function


@pytest.fixture
def probe(tmp_path):
    return Probe(tmp_path / "probe")


@pytest.fixture
def export_of(tmp_path, probe):
    """From a graph in ONNX's text form, its weights, and batches for its input `x`."""
    import onnx_ir as ir

    from accelc.graph.tidy import tidy

    def make(text, weights, batches):
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
        proto.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(array, np.float32), name) for name, array in weights.items()
        )
        onnx.save(proto, tmp_path / "model.onnx")
        tidy(model := ir.from_proto(proto))
        feeds = [{"x": np.asarray(batch, np.float32)} for batch in batches]
        samples = tuple(map(Sample, feeds, probe.run(model, feeds)))
        inputs, outputs = (
            tuple(TensorSpec(name, array.shape, array.dtype) for name, array in side.items())
            for side in (samples[0].inputs, samples[0].outputs)
        )
        return Export({MAIN: Function(save_graph(model, tmp_path / "graphs"), samples)}, Signature(inputs, outputs))

    return make
