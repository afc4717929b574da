"""`accelc train`, and the data that it reads."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import accelc
from accelc.cli import app
from accelc.data.datasets import open_data
from accelc.runtime.manifest import read_manifest
from accelc.runtime.memory import memory_bytes
from accelc.runtime.tensors import TensorSpec
from accelc.runtime.training.checkpoints import read_notes

pytestmark = [pytest.mark.xdist_group("training"), pytest.mark.usefixtures("digits_artifact")]


def train(data, *options, out="out.safetensors", status=0):
    result = CliRunner().invoke(app, ["train", "digits", "--data", data, "-o", out, *map(str, options)])
    assert result.exit_code == status, (result.output, result.exception)
    return result


def content(path):
    return Path(path).read_bytes()


def test_digits_reach_95_percent_and_score_the_same_in_pytorch(digits_net):
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, labels = digits.images[order, None] / 16, digits.target[order]
    np.savez("train.npz", x=x[:1400], labels=labels[:1400])
    np.savez_compressed("held.npz", x=x[1400:], labels=labels[1400:])
    report = json.loads(train("train.npz", "--validate", "held.npz", "--epochs", 6, "--json").stdout)
    accuracy = report["epochs"][-1]["held_out"]["accuracy"]
    assert (accuracy >= 0.95, report["steps"]) == (True, 6 * 88)
    digits_net.load_state_dict(safetensors.torch.load_file("out.safetensors"))
    scores = digits_net.eval()(torch.tensor(x[1400:], dtype=torch.float32))
    assert (scores.argmax(1).numpy() == labels[1400:]).mean() == accuracy


def test_without_shuffling_it_takes_the_rows_in_order_and_the_last_batch_short(batches):
    np.savez("data.npz", **(rows := batches(0, 37)))
    report = json.loads(train("data.npz", "--no-shuffle", "--lr", 0.01, "--json", out="out.npz").stdout)
    trainer = accelc.load_trainer("digits")
    losses = [trainer.step({name: rows[name][at : at + 16] for name in rows}, 0.01) for at in (0, 16, 32)]
    assert report["epochs"][0]["loss"] == pytest.approx(np.average(losses, weights=[16, 16, 5]))
    assert np.array_equal(np.load("out.npz")["head.weight"], trainer.weights()["head.weight"])


def test_each_epoch_sees_every_row_once_in_a_new_order(batches, monkeypatch):
    rows, seen = batches(0, 40), []
    np.savez("data.npz", **rows)
    monkeypatch.setattr(accelc.Trainer, "step", counting(lambda batch: seen.extend(batch["x"][:, 0, 0, 0])))
    train("data.npz", "--epochs", 2)
    assert sorted(seen[:40]) == sorted(seen[40:]) == sorted(rows["x"][:, 0, 0, 0])
    assert len({tuple(seen[:40]), tuple(seen[40:]), tuple(rows["x"][:, 0, 0, 0])}) == 3


def counting(watch):
    step = accelc.Trainer.step
    return lambda trainer, batch, lr: watch(batch) or step(trainer, batch, lr)


def test_files_in_a_folder_train_as_one_archive_does(batches):
    np.savez("data.npz", **(rows := batches(0, 40)))
    Path("folder/x").mkdir(parents=True)
    for number, part in zip((1, 2, 10), np.split(rows["x"], [7, 30]), strict=True):
        np.save(f"folder/x/part{number}.npy", np.asfortranarray(part, ">f8"))
    np.save("folder/labels.npy", rows["labels"].astype(np.uint8)[:, None])
    train("data.npz", out="a.safetensors")
    train("folder", out="b.safetensors")
    assert content("a.safetensors") == content("b.safetensors")


@pytest.mark.skipif(sys.platform == "win32", reason="its files are not sparse")
def test_a_file_larger_than_memory_is_read_a_batch_at_a_time(digits_artifact):
    Path("huge").mkdir()
    rows, trainer = 1024, accelc.load_trainer("digits")
    spec = TensorSpec("x", (16, memory_bytes() // rows // 2), np.dtype(np.float32))
    np.lib.format.open_memmap("huge/x.npy", "w+", np.float32, (rows, spec.shape[1]))[-1, -1] = 7  # sparse on disk
    np.save("huge/labels.npy", np.zeros(rows, int))
    data = open_data(Path("huge"), [spec, trainer.inputs[1]], trainer.training, read_manifest(digits_artifact).model)
    assert data.read(np.array([rows - 1]))["x"][0, -1] == 7
    Path("huge/x.npy").unlink()


def save_images(folder, names):
    for name in names:
        Path(folder, name).mkdir(parents=True)
        for number in range(6):
            Image.new("L", (12, 12), 40 * number + 9).point(lambda v, name=name: v * (name != "dark")).save(
                f"{folder}/{name}/{number}.png"
            )


def test_image_folders_are_numbered_by_name_and_held_out_ones_alike():
    save_images("images", ["light", "dark"])
    save_images("held", ["light"])
    save_images("other", ["grey"])
    save_images("many", map(str, range(11)))
    report = json.loads(train("images", "--validate", "held", "--epochs", 40, "--json").stdout)
    assert report["classes"] == ["dark", "light"]
    assert report["epochs"][-1]["held_out"]["accuracy"] > 0.8
    assert "has the class 'grey'" in train("images", "--validate", "other", status=2).stderr
    Path("images/light/9.png").write_text("no image")
    assert "9.png" in train("images", out="new.npz", status=2).stderr
    assert not Path("new.npz.checkpoint").exists()
    assert "has 11 classes, and the model has 10" in train("many", status=2).stderr


def test_no_class_and_no_file_is_passed_over_in_silence():
    save_images("images", ["cat", "dog", "owl"])
    for file in Path("images/cat").iterdir():
        Image.open(file).save(file.with_suffix(".jfif")), file.unlink()
    Path("images/dog/Thumbs.db").write_bytes(b"\0"), Path("images/README").write_text("Pets")
    result = train("images", "--json")
    assert json.loads(result.stdout)["classes"] == ["cat", "dog", "owl"]
    assert "Skipped 2 of the 20 files" in result.stderr
    Path("images/bat").mkdir()
    assert "The class 'bat' in images is empty" in train("images", status=2).stderr
    save_images("all/train", ["cat", "dog"]), save_images("all/val", ["cat", "dog"])
    assert "parts of a data set and not classes" in " ".join(train("all", status=2).stderr.split())


def test_a_table_with_named_classes_trains_as_its_arrays_do(batches):
    rows, names = batches(0, 40), "abcdefghij"
    np.savez("data.npz", **rows)
    cells = [[names[label], *map(repr, x.ravel().tolist())] for x, label in zip(*rows.values(), strict=True)]
    header = ["Label", *(f"pixel {number}" for number in range(64))]
    Path("data.csv").write_text("\n".join(map(";".join, [header, *cells])))
    assert json.loads(train("data.csv", "--json", out="table.safetensors").stdout)["classes"] == [*names]
    train("data.npz")
    assert content("table.safetensors") == content("out.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: {"x": rows["x"], "y": rows["labels"]}, "no array named 'labels'.\nIt has x, y"),
        (lambda rows: rows | {"labels": rows["labels"][1:]}, "'x' has 40 rows, 'labels' has 39 rows"),
        (lambda rows: rows | {"labels": np.r_[rows["labels"][1:], 10]}, "has 10 in row 39"),
        (lambda rows: rows | {"labels": np.r_[-1, rows["labels"][1:]]}, "has -1 in row 0"),
        (lambda rows: rows | {"labels": rows["labels"] + 0.5}, "must be int64"),
        (lambda rows: rows | {"labels": np.eye(10)[rows["labels"]]}, "not one-hot"),
        (lambda rows: rows | {"labels": rows["labels"].astype(str)}, "wrong type"),
        (lambda rows: rows | {"labels": rows["labels"].astype(object)}, "cannot be read"),
        (lambda rows: rows | {"x": rows["x"][..., 1:]}, "expected [rows, 1, 8, 8], given [40, 1, 8, 7]"),
        (lambda rows: {name: array[:0] for name, array in rows.items()}, "has no rows"),
    ],
)
def test_bad_data_is_refused_before_the_first_step(batches, change, message):
    np.savez("good.npz", **batches(0, 40))
    np.savez("bad.npz", **change(batches(0, 40)))
    assert message in train("bad.npz", status=2).stderr
    assert message in train("good.npz", "--validate", "bad.npz", status=2).stderr
    assert not list(Path().glob("out.*"))


def test_outputs_that_cannot_be_written_are_refused_first(batches):
    np.savez("data.npz", **batches(0))
    assert "would overwrite the data" in train("data.npz", out="data.npz", status=2).stderr
    assert ".safetensors or .npz" in train("data.npz", out="out.weights.h5", status=2).stderr
    assert "Epoch" not in train("data.npz", out="data.npz/out.npz", status=2).output


def test_a_loss_that_is_not_finite_stops_it_and_spares_the_earlier_weights(batches):
    np.savez("data.npz", **(rows := batches(0, 40)))
    train("data.npz")
    before, rows["x"][20] = content("out.safetensors"), np.nan
    np.savez("data.npz", **rows)
    assert "The loss of step 2 is nan" in train("data.npz", "--no-shuffle", status=1).stderr
    assert "'x' is not finite in row 20" in train("data.npz", status=1).stderr
    assert content("out.safetensors") == before


@pytest.mark.filterwarnings("ignore:overflow")
def test_weights_that_the_last_step_spoils_are_not_written(batches):
    np.savez("data.npz", **batches(0))
    assert "is not finite" in train("data.npz", "--lr", 1e60, status=1).stderr
    assert not Path("out.safetensors").exists()


def test_resuming_after_an_interrupt_or_a_kill_gives_the_same_bytes(batches, monkeypatch):
    np.savez("data.npz", **batches(0, 100))
    options = ["--epochs", "5", "--seed", "5"]
    whole = json.loads(train("data.npz", *options, "--lr", 0.01, "--json", out="whole.safetensors").stdout)
    with monkeypatch.context() as patch:
        steps = iter(range(99))
        patch.setattr(
            accelc.Trainer, "step", counting(lambda _: next(steps) == 9 and signal.raise_signal(signal.SIGINT))
        )
        assert "--resume goes on" in train("data.npz", *options, "--lr", 0.01, status=130).stderr
    checkpoint = Path("out.safetensors.checkpoint")
    assert read_notes(checkpoint)["loss_sum"] > 0  # within an epoch
    dying = (
        "import os, accelc.cli; step = accelc.Trainer.step;"
        "accelc.Trainer.step = lambda *given: os._exit(9) if given[0].steps == 24 else step(*given); accelc.cli.main()"
    )
    command = ["train", "digits", "--data", "data.npz", "-o", "out.safetensors", "--resume", *options]
    assert subprocess.run([sys.executable, "-c", dying, *command, "--checkpoint-every", "0"]).returncode == 9
    assert len(read_notes(checkpoint)["epochs"]) == 3
    resumed = json.loads(train("data.npz", *options, "--resume", "--json").stdout)
    assert content("out.safetensors") == content("whole.safetensors")
    assert [epoch["loss"] for epoch in resumed["epochs"]] == [epoch["loss"] for epoch in whole["epochs"]]


def test_a_checkpoint_is_neither_misused_nor_lost(batches):
    for seed in range(2):
        np.savez(f"{seed}.npz", **batches(seed))
    assert "no checkpoint" in train("0.npz", "--resume", status=2).stderr
    train("0.npz", "--epochs", 2)
    assert "other data" in train("1.npz", "--resume", "--epochs", 3, status=2).stderr
    assert "another --seed" in train("0.npz", "--resume", "--epochs", 3, "--seed", 1, status=2).stderr
    assert "past epoch 1" in train("0.npz", "--resume", status=2).stderr
    train("0.npz", "--resume", "--epochs", 9, "--lr", 1e30, status=1)
    unfinished = content("out.safetensors.checkpoint")
    assert "is kept as" in train("0.npz").stderr
    train("0.npz", "--epochs", 9, "--lr", 1e30, status=1)
    train("0.npz")
    assert content("out.safetensors.checkpoint.1") == unfinished
