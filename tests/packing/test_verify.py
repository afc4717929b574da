"""Artifacts that did not arrive as they were sent."""

import hashlib
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import onnx
import pytest

import accelc
from accelc.artifact import verify
from accelc.targets.environments import WorkerHost
from accelc.workers.interpreter import Interpreter
from toolkit import ROOT, edit_manifest


def members_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_zip(members, name=lambda name: name):
    with zipfile.ZipFile("net.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in members.items():
            archive.writestr(name(path), content)
    return Path("net.zip")


def weights(folder):
    return next((folder / "weights").iterdir())


def flip_a_bit(path, position=100):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def accept_changes(folder):
    """As a tool would that edits an artifact and keeps its checksums true."""

    def update(manifest):
        for name in manifest["files"]:
            content = (folder / name).read_bytes()
            manifest["files"][name] = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}

    edit_manifest(folder, update)


def point_weights_outside(folder):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    tensor.external_data[0].value = "../elsewhere"
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    accept_changes(folder)


DAMAGE = {
    "has changed": lambda folder: flip_a_bit(weights(folder)),
    "is missing": lambda folder: weights(folder).unlink(),
    "run.py has changed": lambda folder: (folder / "run.py").write_text("print('hello')"),
    "format version 99": lambda folder: edit_manifest(folder, lambda manifest: manifest.update(format_version=99)),
    "leaves the artifact": lambda folder: edit_manifest(
        folder, lambda manifest: manifest["files"].update({"../x": {"sha256": "", "size": 0}})
    ),
    "no file of the artifact": point_weights_outside,
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_refused_by_name(invoke, dense_artifact, words, packed):
    DAMAGE[words](dense_artifact)
    path = write_zip(members_of(dense_artifact)) if packed else dense_artifact
    for command in ("verify", "pack"):
        done = invoke(command, path)
        error = done.stderr[done.stderr.index("Error: ") :]
        assert (done.exit_code, done.stdout) == (2, "")
        assert words in error
        assert error.startswith(f"Error: {path}")
    assert not Path("dist").exists()


@pytest.mark.parametrize("name", ["../escaped", "weights/../../escaped", "..\\escaped", "C:/escaped", "{here}/escaped"])
def test_a_path_that_leaves_the_archive_is_refused(dense_artifact, tmp_path, monkeypatch, name):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = write_zip(members_of(dense_artifact) | {name.format(here=tmp_path): b"x"})
    with pytest.raises(accelc.InputError, match="leaves the archive"):
        accelc.load(path)
    assert sorted(item.name for item in tmp_path.iterdir()) == ["artifact", "net.zip"]


def test_files_that_are_no_whole_zip_of_an_artifact_say_so(invoke, dense_artifact):
    whole = write_zip(members_of(dense_artifact)).read_bytes()
    cases = {
        "cut short": whole[: len(whole) // 2],
        "neither a folder nor a zip": b"<html>Sign in to download</html>",
        "has no manifest.json": write_zip({"readme.txt": b""}).read_bytes(),
    }
    for words, content in cases.items():
        Path("net.zip").write_bytes(content)
        done = invoke("verify", "net.zip")
        assert (done.exit_code, words in done.stderr) == (2, True)


def test_a_zip_that_changes_on_disk_is_read_again(invoke, dense_artifact):
    invoke("pack", dense_artifact, "-o", "net.zip")
    assert invoke("inspect", "net.zip").exit_code == 0
    flip_a_bit(Path("net.zip"))
    assert "Bad CRC-32 for file 'manifest.json'" in invoke("inspect", "net.zip").stderr


@pytest.mark.parametrize("name", [lambda name: f"net/{name}", lambda name: name.replace("/", "\\")])
def test_zips_made_again_by_explorer_or_powershell_still_open(invoke, dense_artifact, name):
    assert invoke("pack", write_zip(members_of(dense_artifact), name), "-o", "again.zip").exit_code == 0


def test_variants_that_cannot_run_here_are_named_and_fail_only_on_request(invoke, two_targets):
    invoke("pack", two_targets, "-t", "dml", "-o", "dml.zip")
    done = invoke("verify", "dml.zip", "--require-device")
    assert done.exit_code == 3
    assert "only the checksums were verified" in done.stdout


def test_wrong_results_fail_though_every_checksum_is_right(invoke, dense_artifact):
    flip_a_bit(weights(dense_artifact), 103)
    accept_changes(dense_artifact)
    done = invoke("verify", dense_artifact, "--json")
    (variant,) = json.loads(done.stdout)["variants"]
    assert (done.exit_code, variant["status"]) == (1, "wrong")


def test_a_driver_that_crashes_is_a_failure_with_its_cause(invoke, dense_artifact, monkeypatch):
    faulty = Interpreter("faulty", (sys.executable, str(ROOT / "tests" / "faulty_engines.py")))
    monkeypatch.setattr(verify, "_workers", lambda *_: [WorkerHost(faulty)])
    edit_manifest(dense_artifact, lambda manifest: manifest["variants"][0].update(settings={"fault": "segfault"}))
    done = invoke("verify", dense_artifact)
    assert (done.exit_code, "The worker died" in done.stdout) == (1, True)


def test_tuned_settings_that_do_not_load_fail_though_load_would_fall_back(invoke, dense_artifact):
    edit_manifest(dense_artifact, lambda manifest: manifest["variants"][0].update(settings={"threads": "all"}))
    done = invoke("verify", dense_artifact)
    assert (done.exit_code, "'threads'" in done.stdout) == (1, True)


def test_tune_does_not_drop_a_user_s_files_from_a_zip(invoke, dense_artifact):
    before = write_zip(members_of(dense_artifact) | {"LICENCE": b"mine"}).read_bytes()
    done = invoke("tune", "net.zip")
    assert (done.exit_code, "LICENCE" in done.stderr, Path("net.zip").read_bytes()) == (2, True, before)
