import codecs
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import accelc
from accelc.runtime.session import run_all
from toolkit import assert_dense, edit_manifest, rows, save_dense


@pytest.fixture
def session(dense_artifact):
    with accelc.load(dense_artifact) as loaded:
        yield loaded


def test_a_session_describes_itself(session):
    assert [(spec.name, spec.shape, spec.dtype) for spec in session.inputs] == [("x", (2, 64), np.float32)]
    assert [spec.name for spec in session.outputs] == ["z", "a"]
    assert (session.target, session.engine, session.tuned) == ("cpu", "ort", True)


def test_threads_share_a_session_and_keep_their_results(session):
    inputs = [rows(2, seed) for seed in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: session.run({"x": x}), inputs))
    for outputs, x in zip(results, inputs, strict=True):
        assert_dense(outputs, x)


def test_an_array_need_not_be_contiguous(session):
    x = np.asfortranarray(rows(4))[::2]
    assert_dense(session.run({"x": x}), x)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"x": rows(3)}, r"expected \[2, 64\], given \[3, 64\]"),
        ({"x": rows(2)[0]}, r"expected \[2, 64\], given \[64\]"),
        ({"x": rows(2).astype(np.float64)}, "expected float32, given float64"),
        ({"y": rows(2)}, "'x' is missing, 'y' is not an input"),
        ({"x": rows(2), "y": 1}, "'y' is not an input"),
        (rows(2), "dict"),
    ],
)
def test_wrong_inputs_are_refused(session, inputs, words):
    with pytest.raises(accelc.InputError, match=words):
        session.run(inputs)


def test_a_closed_session_says_so(session):
    session.close()
    with pytest.raises(accelc.InputError, match="closed"):
        session.run({"x": rows(2)})


@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_number_of_samples_is_cut_into_batches(session, count):
    assert_dense(run_all(session, {"x": rows(count)}), rows(count))


def test_each_call_gets_the_variant_for_its_shape(tmp_path):
    model = save_dense(tmp_path / "dense.onnx", batch="n")
    artifact = accelc.compile(model, target="cpu", engine="ort", budget=0, batch=[4], dynamic="x:0=1..6")
    assert sorted(isinstance(variant.shapes["x"][0], str) for variant in artifact.variants) == [False, True]
    with artifact.load() as session:
        for count in (1, 4, 6):
            assert_dense(session.run({"x": rows(count)}), rows(count))
        with pytest.raises(accelc.InputError, match=r"1\.\.6"):
            session.run({"x": rows(7)})
        assert_dense(run_all(session, {"x": rows(15)}), rows(15))


@pytest.mark.parametrize(
    "change", [{"name": "Another CPU"}, {"features": ["sve9"]}, {"driver": "1"}, {"versions": {"onnxruntime": "0.1"}}]
)
def test_a_variant_keeps_its_settings_on_another_device_driver_or_release(dense_artifact, change):
    edit_manifest(dense_artifact, lambda manifest: manifest["variants"][0]["tuned_on"].update(change))
    with warnings.catch_warnings(action="error"):
        session = accelc.load(dense_artifact, target="CPU", strict=True)
    assert session.tuned
    assert_dense(session.run({"x": rows(2)}), rows(2))


def test_an_untuned_variant_is_checked_before_it_is_trusted(dense_artifact):
    def change(manifest):
        manifest["variants"][0]["tuned_on"]["driver"] = "older"
        manifest["variants"][0]["tolerance"] = -1.0

    edit_manifest(dense_artifact, change)
    with pytest.raises(accelc.CheckError, match="should be"):
        accelc.load(dense_artifact)


def test_an_engine_that_is_gone_costs_only_the_tuning(dense_artifact):
    edit_manifest(dense_artifact, lambda manifest: manifest["variants"][0].update(engine="future"))
    with pytest.warns(accelc.AccelcWarning, match="no engine 'future'"):
        assert accelc.load(dense_artifact).engine == "ort"


@pytest.mark.parametrize("asked", [{"target": "dml"}, {"precision": "fp16"}])
def test_what_is_asked_for_is_never_substituted(dense_artifact, asked):
    with pytest.raises(accelc.AccelcError, match="it has cpu fp32"):
        accelc.load(dense_artifact, **asked)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest.update(format_version=99), "format version 99"),
        (lambda manifest: manifest.pop("variants"), "variants is missing"),
        (lambda manifest: manifest["inputs"][0].update(dtype=3), r"inputs\[0\].dtype cannot be 3"),
        (lambda manifest: manifest["files"].update({"../x": {"sha256": "", "size": 0}}), "leaves the artifact"),
        (lambda manifest: manifest["variants"][0].update(graph="/etc/x"), "not listed"),
    ],
)
def test_a_bad_manifest_is_refused(dense_artifact, change, words):
    edit_manifest(dense_artifact, change)
    with pytest.raises(accelc.InputError, match=words):
        accelc.load(dense_artifact)


def test_a_manifest_saved_by_notepad_loads(dense_artifact):
    path = dense_artifact / "manifest.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert accelc.load(dense_artifact).tuned


def test_changed_or_missing_weights_are_refused(dense_artifact):
    (weights,) = (dense_artifact / "weights").iterdir()
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(accelc.InputError, match="has changed"):
        accelc.load(dense_artifact)
    weights.unlink()
    with pytest.raises(accelc.InputError, match="is missing"):
        accelc.load(dense_artifact)


def modules_after(program):
    program += "; import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    return set(subprocess.check_output([sys.executable, "-B", "-c", program], text=True).split())


RUN = "run({'x': __import__('numpy').zeros((2, 64), 'float32')})"


def test_loading_imports_no_framework(dense_artifact):
    modules = modules_after(f"import accelc; accelc.load('artifact', target='cpu').{RUN}")
    assert "onnxruntime" in modules
    assert not modules & {"torch", "tensorflow", "keras", "tvm", "onnx", "onnx_ir", "onnxscript", "transformers"}


def test_a_moved_artifact_runs_on_its_own_runtime_without_accelc(dense_artifact):
    shutil.move(dense_artifact, "模型 é")
    modules = modules_after(
        f"import sys; sys.path.insert(0, '模型 é'); from accelc_runtime.loading import load; load('模型 é').{RUN}"
    )
    assert "accelc" not in modules


@pytest.mark.parametrize("key", ["shapes", "settings", "needs", "tuned_on"])
def test_a_misspelt_key_is_named_with_its_file(dense_artifact, key):
    edit_manifest(dense_artifact, lambda data: data["variants"][0].update({f"{key}x": data["variants"][0].pop(key)}))
    with pytest.raises(accelc.InputError, match=f"manifest.json.*{key}x"):
        accelc.load(dense_artifact)


@pytest.mark.parametrize("shape", ["1, 5", "5"])
def test_samples_run_one_by_one_where_outputs_have_no_batch_axis(tmp_path, shape):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        find (float[{shape}] x) => (float[?] found, float[5] twice) <int64[1] flat = {{-1}}, float zero = {{0}}> {{
            row = Reshape(x, flat)  wanted = Greater(row, zero)  found = Compress(row, wanted)  twice = Add(row, row)
        }}""")
    onnx.save(model, "find.onnx")
    x = rows(6)[:, :5].copy()
    with pytest.warns(accelc.AccelcWarning, match="depends on the data"):
        artifact = accelc.compile("find.onnx", target="cpu", engine="ort", budget=0)
    with artifact.load() as session:
        outputs = run_all(session, {"x": x})
    np.testing.assert_array_equal(outputs.pop("twice"), 2 * x)
    assert {name: list(found) for name, found in outputs.items()} == {
        f"found/{number}": list(row[row > 0]) for number, row in enumerate(x)
    }
