"""What is refused before any framework is loaded."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from accelc import AccelcWarning, InputError, UnavailableError
from accelc.runtime import memory
from accelc.runtime.errors import EngineError, engine_errors
from accelc.sources import origins
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source
from toolkit import save_dense


def refusal(model, **options):
    with pytest.raises(InputError) as caught:
        open_source(model, None, SourceOptions(**options))
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
            ["Git LFS pointer", "git lfs pull"],
        ),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", ["HTML page", "Download it again"]),
        (b"", ["is empty", "again"]),
        (b"404: Not Found", ["it is text", "404: Not Found"]),
        (b"PK\x03\x04 and no more", ["cut off", "again"]),
        (safetensors.numpy.save({"w": np.ones(2)}), ["weights only", "--weights model.onnx"]),
    ],
)
def test_a_file_that_is_no_model_is_told_by_its_content(content, words):
    Path("model.onnx").write_bytes(content)
    message = refusal("model.onnx")
    assert all(word in message for word in ["model.onnx", *words]), message


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("resnt18", "resnet18"),
        ("dense.onx", "Did you mean dense.onnx?"),
        ("facebook/detr-resnet-50", "write hf:facebook/detr-resnet-50"),
        ("tim:resnet18", "no hub 'tim'"),
        ("hf:", "lacks the model's name"),
        ("absent.py:net", "absent.py does not exist"),
        (".", "Did you mean dense.onnx?"),
        ("bundle.zip", "Unpack it first"),
    ],
)
def test_a_near_miss_gets_a_suggestion(model, words):
    save_dense("dense.onnx")
    with zipfile.ZipFile("bundle.zip", "w") as archive:
        archive.write("dense.onnx")
    assert words in refusal(model)


def test_a_built_in_that_hides_a_file_says_so():
    save_dense("mlp")
    with pytest.warns(AccelcWarning, match=r"write \./mlp"):
        assert origins.locate("mlp", SourceOptions()).spec == "mlp"
    assert origins.locate("./mlp", SourceOptions()).load.args[0] == Path("mlp")


def test_a_scripts_weights_are_never_made_random():
    Path("model.py").touch()
    assert "model.py has weights of its own" in refusal("model.py:net", random_weights=True)


def test_a_drivers_message_in_cp932_keeps_its_error_code():
    with pytest.raises(EngineError, match=r"failed: Exception 887A0005 .*\ufffd"), engine_errors("It failed"):
        "Exception 887A0005 デバイスが削除されました".encode("cp932").decode()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("accelc.support.packages.find_spec", lambda module: None)
    with pytest.raises(UnavailableError, match=r"keras-mlp needs tensorflow.*\n.*(\[tensorflow\]|--with tensorflow)"):
        open_source("keras-mlp", None, SourceOptions())


@pytest.mark.parametrize("options", [{"shapes": ("1x3x1000000x1000000",)}, {"batch": (10**13,)}])
def test_a_shape_that_cannot_fit_is_refused_by_its_size(options):
    assert "GB of memory, and this machine has" in refusal("resnet", **options)


def test_a_file_that_cannot_fit_is_refused_by_its_size(monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 1000)
    assert "Loading dense.onnx needs" in refusal(save_dense("dense.onnx"))
