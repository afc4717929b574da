import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import accelc
from accelc import AccelcWarning, InputError
from accelc.conformance.cases import DYNAMIC, Case, ints
from accelc.graph.canonical import OPSET
from toolkit import assert_dense, cli, rows, save_dense


def opset_of(source):
    return source.exports[0].graph.load().opset_imports[""]


@pytest.fixture
def external():
    """A model in a folder that is not the working one, with its weights in a second file."""
    Path("models").mkdir()
    proto = onnx.load(save_dense("whole.onnx"))
    onnx.save(proto, "models/dense.onnx", save_as_external_data=True, location="dense.data")
    return Path("models/dense.onnx")


def test_external_data_is_found_beside_the_model(opened, external):
    sample = opened(external).exports[0].samples[0]
    assert_dense(sample.outputs, sample.inputs["x"])


def test_missing_external_data_is_named(opened, external):
    Path("models/dense.data").unlink()
    with pytest.raises(InputError, match=r"dense\.data, which is missing"):
        opened(external)


def test_external_data_that_is_cut_off_is_named(opened, external):
    Path("models/dense.data").write_bytes(bytes(100))
    with pytest.raises(InputError, match=r"dense\.data.* is cut off"):
        opened(external)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_external_data_outside_the_models_folder_is_refused(opened, external, is_absolute):
    outside = Path(shutil.move("models/dense.data", "dense.data"))
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = str(outside.absolute()) if is_absolute else "../dense.data"
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its own folder"):
        opened(external)


def test_no_step_serialises_the_weights_which_would_fail_over_2_gb(opened, monkeypatch):
    """benchmarks/large_model.py does it at full size."""
    case = Case.parse("(float[1, 512] x) => (y) { a = MatMul(x, w) y = Softmax(a) }", 11, w=(512, 512))
    onnx.save(case.proto, "large.onnx", save_as_external_data=True)
    sizes, serialise = [], onnx.ModelProto.SerializeToString
    monkeypatch.setattr(
        onnx.ModelProto,
        "SerializeToString",
        lambda self, **how: sizes.append(self.ByteSize()) or serialise(self, **how),
    )
    assert opened("large.onnx").exports[0].graph.weights
    assert 0 < max(sizes) < 10_000


@pytest.mark.parametrize("share", [0.001, 0.5, 0.999])
def test_a_file_that_is_cut_off_says_so(opened, share):
    content = save_dense("model.onnx").read_bytes()
    Path("model.onnx").write_bytes(content[: int(len(content) * share)])
    with pytest.raises(InputError, match=r"model\.onnx is cut off.*\nDownload"):
        opened("model.onnx")


def test_a_model_is_found_by_content(opened):
    assert opened(save_dense("weights.bin")).info.framework == "ONNX Runtime"


@pytest.mark.parametrize("opset", range(7, 13))
def test_old_opsets_are_raised(opened, opset):
    # Each of these has changed its meaning or its arguments since.
    body = "a = Softmax<axis = 1>(x) b = Unsqueeze<axes = [0]>(a) c = ReduceSum<axes = [2]>(b) y = Clip(c)"
    assert opset_of(opened(Case.parse(f"(float[2, 3, 4] x) => (y) {{ {body} }}", opset).save("old.onnx"))) == OPSET


@pytest.mark.parametrize("rows", ["2", "n"])
def test_a_raised_softmax_over_the_last_axis_stays_one_node(opened, rows):
    case = Case.parse(f"(float[{rows}, 3, 4] x) => (y) {{ y = Softmax<axis = 2>(x) }}", 11)
    assert opened(case.save("old.onnx")).exports[0].graph.operators == {"Softmax": 1}


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_upsampling_keeps_its_sampling_positions(opened, mode):
    text = f'(float[1, 1, 4, 4] x) => (y) {{ y = Upsample<mode = "{mode}">(x, scales) }}'
    case = Case.parse(text, 9, scales=np.float32([1, 1, 2, 3]))
    assert opset_of(opened(case.save("old.onnx"))) == OPSET


def test_a_newer_opset_and_ir_version_are_lowered(opened):
    case = Case.parse("(float[2, 4] x) => (y) { y = RMSNormalization(x, scale) }", 23, scale=(4,))
    case.proto.ir_version = 99
    assert opset_of(opened(case.save("new.onnx"))) == OPSET


def test_an_opset_from_the_future_is_refused_with_both_versions(opened):
    proto = onnx.load(save_dense("new.onnx"))
    proto.opset_import[0].version = 99
    onnx.save(proto, "new.onnx")
    with pytest.raises(InputError, match=f"opset 99.* up to {onnx.defs.onnx_opset_version()}"):
        opened("new.onnx")


def test_an_operator_that_nothing_knows_is_named(opened):
    proto = onnx.load(save_dense("custom.onnx"))
    proto.graph.node[1].domain, proto.graph.node[1].op_type = "acme", "Sparkle"
    proto.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    onnx.save(proto, "custom.onnx")
    with pytest.raises(InputError, match="Sparkle"):
        opened("custom.onnx")


def test_dynamic_axes_stay_so_unless_they_are_fixed(opened):
    (export,) = opened(DYNAMIC.save("model.onnx")).exports
    assert export.signature.inputs[0].shape == export.signature.outputs[0].shape == ("batch", 8)
    assert len({len(sample.inputs["x"]) for sample in export.samples}) >= 3
    assert [item.signature.inputs[0].shape for item in opened("model.onnx", batch=(1, 4)).exports] == [(1, 8), (4, 8)]


def test_an_axis_that_only_claims_to_be_dynamic_is_fixed_with_a_warning(opened):
    case = Case.parse("(float[n, 8] x) => (y) { y = Reshape(x, shape) }", shape=ints(1, 2, 4))
    with pytest.warns(AccelcWarning, match="Only size 1 works for axis 0 of 'x'"):
        assert not opened(case.save("model.onnx")).exports[0].signature.is_dynamic


def test_axes_that_are_all_called_a_question_mark_are_not_one_axis(opened):
    case = Case.parse("(float[a, b, c] x) => (y) { y = Relu(x) }")
    for axis in case.proto.graph.input[0].type.tensor_type.shape.dim:
        axis.dim_param = "?"
    assert opened(case.save("model.onnx"), shapes=("1x2x3",)).exports[0].signature.shapes == {"x": (1, 2, 3)}


def test_a_fixed_batch_cannot_be_changed(opened):
    with pytest.raises(InputError, match="axis 0 of 'x' is fixed at 2"):
        opened(save_dense("dense.onnx"), batch=(8,))


@pytest.mark.parametrize("count", [2, 1000])
def test_generated_indices_cover_their_table_and_stay_in_it(opened, count):
    case = Case.parse("(int64[1, 64] ids) => (y) { y = Gather(table, ids) }", table=(count, 3))
    indices = np.array([sample.inputs["ids"] for sample in opened(case.save("model.onnx")).exports[0].samples])
    assert 0 <= indices.min() < count / 2 <= indices.max() < count


def test_a_reference_that_proves_nothing_gets_a_warning(opened):
    case = Case.parse("(float[1, 8] x) => (y) { y = Sub(x, x) }")
    with pytest.warns(AccelcWarning, match="proves little: output 'y' is the same for every input"):
        opened(case.save("model.onnx"))


def test_a_model_whose_values_cannot_fit_is_refused_before_it_runs(opened):
    case = Case.parse("(float[1000000, 1] x) => (y) { t = Transpose(x) all = Add(x, t) y = ReduceSum(all) }")
    with pytest.raises(InputError, match=r"Running the model on x \[1000000, 1\] needs 8,000\.0 GB"):
        opened(case.save("model.onnx"))


def test_a_damaged_cache_is_made_again(opened):
    (weight,) = opened(save_dense("dense.onnx")).exports[0].graph.weights.values()
    content = weight.path.read_bytes()
    weight.path.write_bytes(content[::-1])
    opened("dense.onnx")
    assert weight.path.read_bytes() == content


def test_sizes_given_get_variants_others_the_dynamic_one_and_the_rest_are_refused():
    model = save_dense("dense.onnx", batch="n")
    artifact = accelc.compile(model, target="cpu", engine="ort", budget=0, batch=4, dynamic="x:0=1..8")
    assert [variant.shapes["x"] for variant in artifact.variants] == [(4, 64), ("batch", 64)]
    with artifact.load() as session:
        for count in (4, 7):
            assert_dense(session.run({"x": rows(count)}), rows(count))
        with pytest.raises(InputError, match=r"1\.\.8"):
            session.run({"x": rows(9)})


def test_folders_with_any_name_work_under_the_c_locale(external):
    folder = external.parent.rename("模型 é")
    np.save(folder / "输入.npy", rows(5))
    locale = {"LC_ALL": "C"}
    options = ["-t", "cpu", "--engine", "ort", "--budget", "0", "-o", folder / "成品"]
    compiled = cli("compile", folder / "dense.onnx", *options, env=locale)
    assert compiled.returncode == 0, compiled.stderr
    ran = cli("run", folder / "成品", "--inputs", folder / "输入.npy", "-o", folder / "结果.npz", "--json", env=locale)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["outputs"][0]["shape"] == [5, 96]
    with np.load(folder / "结果.npz") as outputs:
        assert_dense(outputs, rows(5))
