"""What `compile`, `tune` and `inspect` print, from artifacts whose measurements are stored."""

import pytest

from fixtures.released import FILES, copy_of, invoke
from toolkit import edit_manifest


def paragraphs(artifact):
    """By their first lines, the other lines."""
    blocks = [
        [" ".join(line.split()) for line in block.splitlines()] for block in invoke("inspect", artifact).split("\n\n")
    ]
    return {first: rest for first, *rest in blocks}


def under(words, artifact):
    (found,) = [rest for first, rest in paragraphs(artifact).items() if words in first]
    return found


def without(target, precision=None):
    folder = copy_of("artifact.zip")

    def drop(manifest):
        kept = [item for item in manifest["variants"] if item["target"] != target and item["precision"] != precision]
        manifest["variants"] = kept

    edit_manifest(folder, drop)
    return folder


def test_a_table_headed_fp32_holds_nothing_of_int8():
    shown = "\n".join(under(", fp32, x [2, 64]", without("dml")))
    assert "ort (default) default, winner" in shown
    assert "Skipped for time: ort (threads=2)" in shown
    assert "int8" not in shown


def test_the_table_of_int8_labels_what_it_is_compared_with():
    rows = under(", int8, ", FILES / "artifacts/tvm-int8.zip")[3:7]
    assert [row.partition(" 0.0")[0] for row in rows] == [
        "ONNX Runtime fp32 framework",
        "tvm (tuned kernels) fp32 winner",
        "ort (default) fp32 default",
        "tvm (int8) winner",
    ]


def test_a_precision_that_was_not_kept_has_a_table_of_its_own():
    rows = under("int8 (tried, and not kept)", without("dml", "int8"))
    assert any(row.startswith("ort (int8) 0.0159") for row in rows)


def test_the_verdict_names_each_baseline_and_says_what_is_only_noise():
    assert under("Winner in fp32: tvm (tuned kernels), 0.0268 ms", FILES / "artifacts/tvm-int8.zip") == [
        "1.59x the speed of the default engine (ort).",
        "1.48x the speed of the source framework (ONNX Runtime).",
        "Winner in int8: tvm (int8), 0.0279 ms",
        "1.61x the speed of the default engine (ort).",
        "1.53x the speed of the source framework (ONNX Runtime).",
        "0.99x the speed of the winner in fp32, within noise.",
        "It is not faster beyond noise, so `load` takes fp32.",
    ]


def test_a_default_that_gave_no_time_is_not_passed_over_in_silence():
    def lose_default(manifest):
        measured = manifest["variants"][0]["measurements"]
        measured.update(finalists=[], winner=measured["winner"] | {"over_default": None})

    edit_manifest(folder := copy_of("artifacts/tvm-int8.zip"), lose_default)
    assert under("Winner in fp32", folder)[0] == "The default engine gave no time to compare with."


@pytest.mark.parametrize(
    ("make", "commands"),
    [
        (lambda: copy_of("training.zip"), ["train {} --data DATA.npz -o weights.safetensors"]),
        (lambda: copy_of("artifact.zip"), ["run {} --inputs INPUTS.npz", "tune {} --target dml"]),
        (lambda: without("cpu"), ["tune {} --target dml"]),
    ],
    ids=["training", "tuned and prepared", "prepared"],
)
def test_the_next_command_fits_the_artifact(make, commands):
    name = "a_name_longer_than_a_line" * 7
    make().rename(name)
    shown = [line for line in invoke("inspect", name).splitlines() if line.startswith("  accelc ")]
    assert shown == [f"  accelc {command.format(name)}" for command in commands]


def test_a_busy_machine_is_told_of_beside_its_own_figures_only():
    folder = copy_of("artifacts/tvm-int8.zip")
    edit_manifest(folder, lambda manifest: manifest["variants"][1]["measurements"].update(busy=True))
    told = [any("Other programs" in line for line in under(words, folder)) for words in (", fp32, ", ", int8, ")]
    assert told == [False, True]
    assert [line.startswith("Other programs") for line in under("Winner in fp32", folder)] == [False] * 7 + [True]
