import onnx_ir as ir
import pytest

from accelc.conformance.cases import CONVOLUTIONAL, on_cpu
from accelc.graph.divergence import first_divergence
from accelc.graph.edits import MODULE, become, nodes_of
from accelc.graph.store import save_graph


def run(graph, feeds, change=lambda model: None):
    model = ir.external_data.load_to_model(graph.load())
    change(model)
    return on_cpu(ir.to_proto(model), feeds)


@pytest.fixture
def graph(tmp_path):
    model = CONVOLUTIONAL.model()
    for number, node in enumerate(model.graph):
        node.name, node.metadata_props[MODULE] = f"node{number}", f"features.{number}"
    return save_graph(model, tmp_path)


def test_the_faulty_node_is_named_with_its_module(graph):
    def break_relu(model):
        for node in nodes_of(model, "Relu"):
            become(node, "Abs", node.inputs)

    found = first_divergence(graph, CONVOLUTIONAL.feeds(), run, lambda *given: run(*given, break_relu), 1e-4)
    assert found == "node1 (Relu), from 'features.1'"


def test_two_that_agree_have_no_such_node(graph):
    assert first_divergence(graph, CONVOLUTIONAL.feeds(), run, run, 1e-4) is None
