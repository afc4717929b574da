import numpy as np
import onnx_ir as ir

from accelc.conformance.cases import CONVOLUTIONAL, Case, on_cpu
from accelc.graph.canonical import make_canonical
from accelc.graph.store import open_graph, save_graph
from accelc.support.files import copy_files


def test_a_graph_laid_out_elsewhere_is_the_same(tmp_path):
    graph = save_graph(CONVOLUTIONAL.model(), tmp_path / "first")
    copy_files(graph.files, tmp_path / "second")
    copy = open_graph(tmp_path / "second" / graph.name)
    assert (copy.file.sha256, copy.structure, list(copy.weights)) == (
        graph.file.sha256,
        graph.structure,
        [*graph.weights],
    )
    feeds = CONVOLUTIONAL.feeds()
    CONVOLUTIONAL.assert_right(on_cpu(ir.to_proto(ir.external_data.load_to_model(copy.load())), feeds), feeds)


def test_fine_tuning_keeps_the_structure_and_shares_the_weights_that_it_left(tmp_path):
    parent, model = save_graph(CONVOLUTIONAL.model(), tmp_path), CONVOLUTIONAL.model()
    model.graph.initializers["bias"].const_value = ir.tensor(np.ones(8, np.float32), name="bias")
    tuned = save_graph(model, tmp_path)
    assert tuned.name != parent.name
    assert (tuned.structure, tuned.weights) == (parent.structure, parent.weights)
    assert len(parent.weights) == 1


def test_another_attribute_is_another_structure(tmp_path):
    cases = [Case.parse(f"(float[2, 2] x) => (y) {{ y = Softmax<axis = {axis}>(x) }}") for axis in (0, 1)]
    assert len({save_graph(case.model(), tmp_path).structure for case in cases}) == 2


def test_the_canonical_bytes_owe_nothing_to_an_exporters_names_or_notes(tmp_path):
    names = set()
    for inner in ("val_7", "val_1234"):
        model = Case.parse(f"(float[n, 2] x) => (y) {{ [{inner}] {inner} = Relu(x) y = Exp({inner}) }}").model()
        model.graph[0].metadata_props["stack_trace"] = f"/home/{inner}/model.py"
        make_canonical(model, ())
        names.add(save_graph(model, tmp_path).name)
    assert len(names) == 1


def test_a_graph_has_one_structure_whether_it_was_just_saved_or_is_opened(tmp_path):
    value = ir.val("x", ir.DataType.FLOAT, [2])
    node = ir.node("LeakyRelu", [value], {"alpha": 0.1})  # which a file holds as a float32
    model = ir.Model(ir.Graph([value], node.outputs, nodes=[node], opset_imports={"": 20}), ir_version=10)
    saved = save_graph(model, tmp_path)
    assert open_graph(saved.file.path).structure == saved.structure != saved.former_structure
