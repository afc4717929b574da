"""`--inputs`, and what `accelc run` makes of them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import accelc
from accelc import AccelcWarning, InputError
from accelc.conformance.cases import Case, ints
from accelc.data.samples import Reader
from accelc.runtime.arrays import as_inputs, read_named
from accelc.runtime.session import run_all
from accelc.runtime.tensors import Signature, TensorSpec
from toolkit import assert_dense, cli, edit_manifest, in_process, rows, save_dense

FLOAT = np.dtype(np.float32)
X = TensorSpec("x", (2, 64), FLOAT)
IDS = TensorSpec("ids:0", (2, 3), np.dtype(np.int64))
CHANNELS_FIRST, CHANNELS_LAST = TensorSpec("x", (1, 3, 4, 6), FLOAT), TensorSpec("x", (1, 4, 6, 3), FLOAT)
PLAIN = {"scale": 1.0}


def read(path, *specs, preprocessing=PLAIN):
    return Reader(Signature(specs, ()), preprocessing).read(Path(path)).arrays


@pytest.mark.parametrize(
    "save",
    [
        lambda file, x: np.save(file, x),
        lambda file, x: np.save(file, np.asfortranarray(x, ">f8")),
        lambda file, x: np.savez(file, x),
        lambda file, x: np.savez(file, data=x),
        lambda file, x: np.savez_compressed(file, labels=np.zeros(5), x=x),
    ],
)
def test_arrays_are_read_however_numpy_saved_them(save):
    with Path("samples").open("wb") as file:
        save(file, rows(5))
    np.testing.assert_array_equal(read("samples", X)["x"], rows(5), strict=True)


def test_one_sample_may_lack_its_batch_axis():
    np.save("one.npy", rows(1)[0])
    assert read("one.npy", X)["x"].shape == (1, 64)


def test_onnx_test_data_is_joined_in_order():
    for number in range(11):
        folder = Path(f"data/test_data_set_{number}")
        folder.mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(np.full((1, 3), number), "ids:0"), folder / "input_1.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(rows(1, number)), folder / "input_0.pb")
    arrays = read("data", X, IDS)
    assert arrays["ids:0"][:, 0].tolist() == list(range(11))
    np.testing.assert_array_equal(arrays["x"][10:], rows(1, 10))


@pytest.mark.parametrize(
    ("arrays", "spec", "words"),
    [
        ({"x": np.ones((2, 3, 4, 6))}, CHANNELS_LAST, r"expected \[1, 4, 6, 3\], given \[2, 3, 4, 6\].*\n.*channels"),
        ({"a": rows(2), "b": rows(2)}, X, "no array for input 'x'.*\nIt has: a, b"),
        ({"ids:0": np.full((2, 3), 0.5)}, IDS, "expected int64, given float64"),
        ({"x": rows(0)}, X, "no samples"),
        ({"x": np.array([{}], object)}, X, "cannot be read"),
    ],
)
def test_arrays_that_do_not_fit_are_explained(arrays, spec, words):
    np.savez("samples.npz", **arrays)
    with pytest.raises(InputError, match=words):
        read("samples.npz", spec)


def test_a_packs_reader_keeps_scalars_text_and_empty_axes_as_the_session_takes_them():
    specs = [TensorSpec("gain", (), FLOAT), TensorSpec("words", (2,), np.dtype(object)), X]
    np.savez(path := Path("in.npz"), gain=3, words=["a", "bc"], x=rows(0))
    gain, words, x = as_inputs(path, read_named(path, [spec.name for spec in specs]), specs).values()
    np.testing.assert_array_equal(gain, np.float32(3), strict=True)
    assert (words.dtype, words.tolist(), x.shape) == (object, ["a", "bc"], (0, 64))


@pytest.mark.parametrize("name", ["cut.npz", "cut.npy", "cut.png"])
def test_a_file_that_is_cut_off_is_named(name):
    pixels = np.random.default_rng(0).integers(0, 256, (1, 4, 6, 3), np.uint8)
    np.savez("cut.npz", x=pixels), np.save("cut.npy", pixels), Image.fromarray(pixels[0]).save("cut.png")
    Path(name).write_bytes(Path(name).read_bytes()[:-60])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read(name, CHANNELS_LAST)


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "PNG"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "tiff")])
def test_images_of_any_mode_fit_either_layout(mode, suffix):
    Image.new("RGB", (30, 20), (255, 0, 51)).convert(mode).save(f"red.{suffix}")
    assert read(f"red.{suffix}", CHANNELS_FIRST)["x"][0, :, 2, 3].tolist() == [255, 0, 51]
    assert read(f"red.{suffix}", CHANNELS_LAST)["x"][0, 2, 3].tolist() == [255, 0, 51]


@pytest.mark.parametrize(
    ("name", "pixels", "options"),
    [
        ("deep.png", np.uint16(51 * 257), {}),
        ("deep.tif", np.uint16(51 * 257), {}),
        ("grey.jfif", np.uint8(51), {}),
        ("no suffix", np.uint8(51), {"format": "bmp"}),
    ],
)
def test_whatever_pillow_reads_is_read_and_the_rest_of_a_folder_is_counted(name, pixels, options):
    Path("photos").mkdir()
    Image.fromarray(np.full((4, 6), pixels)).save(f"photos/{name}", **options)
    Path("photos/notes.docx").write_bytes(b"PK"), Path("photos/._deep.png").write_bytes(b"\0\5")
    with pytest.warns(AccelcWarning, match=r"Skipped 2 of the 3 files in photos.*\._deep.png, notes.docx"):
        np.testing.assert_allclose(read("photos", CHANNELS_LAST)["x"], np.full((1, 4, 6, 3), 51), atol=1e-3)


def test_images_fit_an_input_without_a_batch_axis_or_without_channels():
    Image.new("RGB", (30, 20), (51, 51, 51)).save("grey.png")
    for shape, given in (((3, 4, 6), (1, 3, 4, 6)), ((4, 6, 3), (1, 4, 6, 3)), ((2, 5, 5), (1, 5, 5))):
        np.testing.assert_array_equal(read("grey.png", TensorSpec("x", shape, FLOAT))["x"], np.full(given, 51))
    with pytest.raises(InputError, match="the model's input is not one"):
        read("grey.png", TensorSpec("x", (1, 10, 64), FLOAT))


def test_a_photograph_is_turned_upright():
    pixels, exif = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save("turned.png", exif=exif)
    np.testing.assert_array_equal(read("turned.png", CHANNELS_LAST)["x"][0], np.rot90(pixels, -1))


def test_unknown_preprocessing_gets_a_warning():
    Image.new("RGB", (6, 4), "white").save("white.png")
    with pytest.warns(AccelcWarning, match="does not say how it wants images"):
        assert read("white.png", CHANNELS_FIRST, preprocessing={})["x"].max() == 1


def test_real_samples_are_what_an_export_is_checked_on(opened):
    np.save("samples.npy", rows(4))
    source = opened(save_dense("dense.onnx"), inputs=Path("samples.npy"))
    np.testing.assert_array_equal(np.concatenate([s.inputs["x"] for s in source.exports[0].samples[:2]]), rows(4))
    assert not source.info.generated_inputs


@pytest.mark.parametrize("count", [1, 2, 7])
def test_any_number_of_samples_goes_through_a_fixed_batch(dense_artifact, count):
    with accelc.load(dense_artifact) as session:
        assert_dense(run_all(session, {"x": rows(count)}), rows(count))


def test_run_takes_an_input_without_axes():
    model = Case.parse("(float[1, 2] x, float gain) => (y) { y = Mul(x, gain) }").save("gain.onnx")
    np.savez("in.npz", x=[[1, 2]], gain=3)
    cli("run", accelc.compile(model, target="cpu", engine="ort", budget=0).path, "--inputs", "in.npz", "-o", "out.npz")
    with np.load("out.npz") as outputs:
        assert outputs["y"].tolist() == [[3, 6]]


def test_run_prints_the_top_classes_of_each_image():
    text = "(float[1, 3, 4, 4] x) => (y) { y = ReduceMean<keepdims = 0>(x, axes) }"
    model = Case.parse(text, axes=ints(2, 3)).save("colours.onnx")
    folder = accelc.compile(model, target="cpu", engine="ort", budget=0).path
    known = {"classes": ["red", "green", "[blue]"], "preprocessing": {"scale": 0.1}}
    edit_manifest(folder, lambda manifest: manifest["model"].update(known))
    Path("photos").mkdir()
    for name, colour in (("2.jpg", "blue"), ("10.jpg", "red")):
        Image.new("RGB", (9, 7), colour).save(f"photos/{name}")
    printed = " ".join(cli("run", folder, "--inputs", "photos").stdout.split())
    assert 0 < printed.index("2.jpg: 100.0% [blue]") < printed.index("10.jpg: 100.0% red")
    edit_manifest(folder, lambda manifest: manifest["model"].update(multi_label=True))
    assert "2.jpg: 100.0% [blue] 50.0% red 50.0% green" in " ".join(
        cli("run", folder, "--inputs", "photos").stdout.split()
    )


def test_an_array_in_its_inputs_own_shape_is_one_sample():
    model = Case.parse("(float[6] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }").save("reshape.onnx")
    np.savez("one.npz", x=np.arange(6), s=[2, 3]), np.savez("two.npz", x=np.arange(12).reshape(2, 6), s=[3, 2])
    folder = accelc.compile(model, target="cpu", engine="ort", budget=0, inputs="one.npz").path
    for name, expected in (("one", np.arange(6).reshape(2, 3)), ("two", np.arange(12).reshape(2, 3, 2))):
        in_process("run", folder, "--inputs", f"{name}.npz", "-o", "out.npz")
        with np.load("out.npz") as outputs:
            np.testing.assert_array_equal(np.squeeze(list(outputs.values())), expected)


@pytest.mark.parametrize(("batch", "axes"), [("1, ", ints(0, 2, 3)), ("", ints(1, 2))])
def test_run_gives_a_result_for_each_image_of_a_detector_without_a_batch_axis(batch, axes):
    text = """(float[BATCH3, 4, 4] x) => (boxes, scores) {
        levels = ReduceMean<keepdims = 0>(x, axes) bright = Greater(levels, half)
        scores = Compress(levels, bright) boxes = Compress<axis = 0>(corners, bright) }"""
    corners = np.arange(12, dtype=np.float32).reshape(3, 4)
    model = Case.parse(text.replace("BATCH", batch), axes=axes, half=np.array(0.5, FLOAT), corners=corners).save(
        "detector.onnx"
    )
    Path("photos").mkdir()
    for number, colour in enumerate(("white", "red", "black", "yellow", "blue", "red")):
        Image.new("RGB", (4, 4), colour).save(f"photos/{number}.png")
    folder = accelc.compile(model, target="cpu", engine="ort", budget=0, inputs="photos", scale="1/255").path
    found = json.loads(in_process("run", folder, "--inputs", "photos", "--json").stdout)["detections"]
    assert [[each["box"][0] for each in image] for image in found] == [[0, 4, 8], [0], [], [0, 4], [8], [0]]
