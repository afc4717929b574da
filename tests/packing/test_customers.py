"""A pack is small, keeps its maker's data to itself if asked, and serves someone who has no accelc."""

import json
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import accelc
from shipped_models import assert_as_model, images
from toolkit import assert_dense, rows

pytestmark = pytest.mark.xdist_group("shipped models")


@pytest.fixture
def unpacked(invoke):
    def unpack(artifact, *options):
        assert invoke("pack", artifact, "-o", "net.zip", *options).exit_code == 0
        shutil.unpack_archive("net.zip", "pack")
        return Path("pack")

    return unpack


def script(python, *arguments):
    return subprocess.run([python, "-E", "-s", *arguments], capture_output=True, text=True, timeout=120)


def bytes_of_weights(folder):
    return sum(path.stat().st_size for pattern in ("weights/*", "**/constants.bin") for path in folder.glob(pattern))


def test_weights_are_stored_once_for_all_architectures_and_engines(convolutions, unpacked):
    artifact = shutil.copytree(convolutions.artifact, "artifact")
    with pytest.warns(accelc.AccelcWarning, match="prepared"):
        accelc.tune(artifact, target="dml", budget=0)
    assert bytes_of_weights(unpacked(artifact, "--precision", "fp32")) < 1.03 * convolutions.model.stat().st_size


def test_an_int8_pack_has_no_fp32_weights_and_says_why_it_cannot_be_tuned(convolutions, unpacked, invoke):
    folder = unpacked(convolutions.artifact, "--precision", "INT8")
    assert bytes_of_weights(folder) < 0.28 * convolutions.model.stat().st_size  # though its dense layer runs in floats
    assert accelc.load("net.zip", strict=True).precision == "int8"
    assert invoke("verify", "net.zip").exit_code == 0
    assert "net.zip was packed without the fp32 model" in invoke("tune", "net.zip").stderr


def test_no_samples_keeps_the_data_out_and_the_pack_still_checks_itself(convolutions, unpacked, bare_python):
    def held(folder):
        archives = map(np.load, folder.glob("samples/*"))
        return {array.tobytes() for archive in archives for name, array in archive.items() if "/inputs/" in name}

    own = {image.tobytes() for image in images(100)}
    assert held(convolutions.artifact) & own
    folder = unpacked(convolutions.artifact, "--no-samples")
    assert not held(folder) & own
    python = bare_python("numpy")
    for precision in ("fp32", "int8"):
        assert f"in {precision}, is right" in script(python, "pack/run.py", "--check", "--precision", precision).stdout
    next(folder.glob("weights/*")).write_bytes(b"")
    damaged = script(python, "pack/run.py", "--check")
    assert (damaged.returncode, "has changed" in damaged.stderr, "compile" in damaged.stderr) == (2, True, False)


def test_a_pack_takes_an_image_as_accelc_does(convolutions, unpacked, bare_python, invoke):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 30, 3), dtype=np.uint8)).save("photo.PNG")
    folder = unpacked(convolutions.artifact, "--precision", "fp32")
    assert next(folder.glob("variants/*/requirements.txt")).read_text().split() == ["numpy>=2", "pillow"]
    assert "run.py --inputs photo.jpg" in (folder / "README.md").read_text()
    assert (
        script(bare_python("numpy", "pillow"), "pack/run.py", "--inputs", "photo.PNG", "-o", "own.npz").returncode == 0
    )
    invoke("run", "net.zip", "--inputs", "photo.PNG", "-o", "ours.npz")
    np.testing.assert_array_equal(np.load("own.npz")["y"], np.load("ours.npz")["y"])


def test_a_wheel_takes_a_text_as_its_readme_says(text_model, invoke, bare_python):
    wheel = json.loads(invoke("pack", text_model.artifact, "--format", "wheel", "--json").stdout)["path"]
    python = bare_python("numpy", "tokenizers", wheel=wheel)
    readme = zipfile.ZipFile(wheel).read("net/README.md").decode()
    assert "tokens: 1..40" in readme
    example = re.search(r"(?s)```python\n(.*?)```", readme)[1].replace("A sentence to try.", "a good film")
    assert script(python, "-c", f"{example}\nimport numpy; numpy.savez('out.npz', **outputs)").returncode == 0
    assert_as_model(text_model.model, {"input_ids": np.array([[2, 3, 5]])}, np.load("out.npz")["y"])
    assert "is right" in script(python, "-m", "net", "--check").stdout
    assert "y: float32 [2, 2, 80]" in script(python, "-m", "net", "--text", "bad film", "--text", "a").stdout
    Path("lines.txt").write_text("a film")
    assert "pip install chardet" in script(python, "-m", "net", "--inputs", "lines.txt").stderr


def test_a_pack_for_a_gpu_falls_back_on_the_cpu_and_names_no_command_of_ours(two_targets, unpacked, bare_python):
    unpacked(two_targets, "-t", "dml")
    np.savez("in.npz", x=rows(2))
    command = [bare_python("numpy", "onnxruntime"), "pack/run.py", "--inputs", "in.npz", "-o", "out.npz"]
    done = script(*command)
    assert (done.stdout.startswith("ort on cpu"), "Falling back to cpu" in done.stderr) == (True, True)
    assert_dense(dict(np.load("out.npz")), rows(2))
    refusals = [script(*command, *options) for options in (["--strict"], ["-t", "dml"], ["-t", "rocm"])]
    assert [each.returncode for each in refusals] == [3, 3, 2]
    assert not any(re.search(r"accelc \w", each.stderr) for each in (done, *refusals))


def test_included_files_travel_and_outlast_tuning(dense_artifact, invoke):
    Path("LICENSE").write_text("Ours")
    Path("run.py").write_text("")
    invoke("pack", dense_artifact, "-o", "net.zip", "--include", "LICENSE")
    assert invoke("tune", "net.zip", "-t", "dml", "--budget", "0").exit_code == 0
    assert zipfile.ZipFile("net.zip").read("LICENSE") == b"Ours"
    assert "cannot add a file named 'run.py'" in invoke("pack", dense_artifact, "--include", "run.py").stderr
    assert "does not exist" in invoke("pack", dense_artifact, "--include", "absent").stderr
