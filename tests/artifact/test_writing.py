import errno
import json
import os
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pytest

import accelc
from accelc.artifact import commit
from accelc.runtime.manifest import read_manifest
from accelc.support.files import File
from toolkit import assert_dense, edit_manifest, rows, save_dense, snapshot


def compile_dense(out, seed=0, batch=2, **options):
    model = save_dense("dense.onnx", seed, batch)
    return accelc.compile(model, **{"target": "cpu", "engine": "ort", "budget": 0, "out": out} | options)


def test_the_manifest_lists_every_file_with_its_checksum(dense_artifact):
    files = {path.relative_to(dense_artifact).as_posix(): File.at(path).sha256 for path in snapshot(dense_artifact)}
    del files["manifest.json"]
    assert files == {name: file.sha256 for name, file in read_manifest(dense_artifact).files.items()}


def test_an_artifact_holds_no_absolute_path(dense_artifact, tmp_path_factory):
    places = [os.fsencode(path) for path in (tmp_path_factory.getbasetemp(), Path(accelc.__file__).parent)]
    assert not [path for path, content in snapshot(dense_artifact).items() if any(map(content.__contains__, places))]


def test_the_portable_graph_needs_nothing_of_accelc(dense_artifact):
    onnx.checker.check_model(dense_artifact / "model.onnx", full_check=True)
    results = onnxruntime.InferenceSession(dense_artifact / "model.onnx").run(None, {"x": rows(2)})
    assert_dense(dict(zip("za", results, strict=True)), rows(2))


def test_requirements_pin_the_engine(dense_artifact):
    (requirements,) = dense_artifact.glob("variants/*/requirements.txt")
    assert f"onnxruntime=={onnxruntime.__version__}" in requirements.read_text().split()


def test_compiling_again_replaces_one_variant_and_shares_weights_with_the_rest(tmp_path):
    model = save_dense("dense.onnx", batch="n")
    for batch in (2, 3, 2):
        artifact = accelc.compile(model, target="cpu", engine="ort", budget=0, batch=batch)
    assert artifact.path == Path("artifacts/dense")
    assert [variant.shapes["x"] for variant in artifact.variants] == [(3, 64), (2, 64)]
    assert len(list((artifact.path / "weights").iterdir())) == 1
    with artifact.load() as session:
        assert session.inputs[0].shape == ("batch", 64)
        assert_dense(session.run({"x": rows(3)}), rows(3))


def test_changed_weights_replace_every_variant_and_spare_the_users_files(dense_artifact):
    edit_manifest(dense_artifact, lambda manifest: manifest["variants"][0].update(device="Another CPU"))
    (dense_artifact / "notes.txt").write_text("mine")
    with pytest.warns(accelc.AccelcWarning, match="model has changed"):
        artifact = compile_dense(dense_artifact, seed=7)
    assert len(artifact.variants) == len(list((dense_artifact / "weights").iterdir())) == 1
    assert (dense_artifact / "notes.txt").read_text() == "mine"
    assert_dense(artifact.load().run({"x": rows(2)}), rows(2), seed=7)


def test_tuning_elsewhere_needs_no_source_and_keeps_the_other_machines_variant(dense_artifact):
    def move_to_another_machine(manifest):
        variant = manifest["variants"][0]
        variant["device"] = variant["tuned_on"]["name"] = "Another CPU"
        variant["measurements"]["machine"] = "other"
        variant["measurements"]["winner"]["median_ms"] = 1e-9

    edit_manifest(dense_artifact, move_to_another_machine)
    artifact = accelc.tune(dense_artifact, engine="ort", budget=0)
    assert len(artifact.variants) == 2
    assert artifact.load().tuned


def test_compiling_again_mends_a_damaged_artifact(dense_artifact):
    next((dense_artifact / "weights").iterdir()).write_bytes(b"rot")
    assert_dense(compile_dense(dense_artifact).load().run({"x": rows(2)}), rows(2))


@pytest.mark.parametrize("content", [{"thesis.txt": "mine"}, {"manifest.json": json.dumps({"name": "a web app"})}])
def test_a_folder_that_is_not_an_artifact_is_left_untouched(tmp_path, content):
    (tmp_path / "out").mkdir()
    for name, text in content.items():
        (tmp_path / "out" / name).write_text(text)
    before = snapshot("out")
    with pytest.raises(accelc.InputError, match="left untouched"):
        compile_dense("out")
    assert snapshot("out") == before


def test_an_empty_folder_is_filled(tmp_path):
    (tmp_path / "out").mkdir()
    assert compile_dense("out").load().tuned
    assert not list(tmp_path.glob(".*partial"))


@pytest.mark.filterwarnings("ignore:The model has changed")
@pytest.mark.parametrize("earlier", [True, False])
def test_a_full_disk_leaves_things_as_they_were(dense_artifact, monkeypatch, earlier):
    out = dense_artifact if earlier else dense_artifact / "deeper" / "new"
    before = snapshot(dense_artifact)
    copy = shutil.copyfile

    def fill_up(source, destination):
        copy(source, destination)
        if destination.parent.name == "weights" and dense_artifact in destination.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(commit.shutil, "copyfile", fill_up)
    with pytest.raises(accelc.InputError, match="Free some space"):
        compile_dense(out, seed=7)
    assert snapshot(dense_artifact) == before
