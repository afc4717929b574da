import numpy as np
import onnx
import onnx_ir as ir
import pytest

from accelc.conformance.cases import Case, on_cpu
from accelc.graph.edits import MODULE
from accelc.graph.writer import Writer, write_after

CHAIN = Case.parse("(double[3] x) => (double[3] y, double[3] z) { a = Abs(x) y = Neg(a) z = Sqrt(a) }")


def assert_unchanged(model):
    proto, feeds = ir.to_proto(model), CHAIN.feeds()
    onnx.checker.check_model(proto, full_check=True)
    CHAIN.assert_right(on_cpu(proto, feeds), feeds)


def test_numbers_take_the_type_of_the_nodes_input_even_before_that_is_known():
    model = CHAIN.model()
    write, a = Writer(model.graph[1]), model.graph[0].outputs[0]
    write.node.metadata_props[MODULE] = "head"
    a.type = a.shape = None
    write.finish(write("Mul", write("Mul", a, [2, 2, 2]), np.array(-0.5)))
    assert_unchanged(model)
    assert [node.metadata_props[MODULE] for node in model.graph if node.op_type == "Mul"] == ["head", "head"]


@pytest.mark.parametrize("position", [0, 1])
def test_a_node_written_after_a_value_takes_over_its_name_and_users(position):
    model = CHAIN.model()
    value = model.graph[position].outputs[0]
    name = value.name
    result = write_after(value, "inner", "Identity")
    assert (result.name, list(value.consumers()), value.is_graph_output()) == (name, [result.producer()], False)
    assert_unchanged(model)
