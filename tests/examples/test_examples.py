"""Each example runs as a script, and what it made is checked against a reference of the test's own."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import accelc
from accelc_models import wgan
from toolkit import ROOT
from workshops import software_gpu

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(request, monkeypatch):
    """Runs the example whose number is in the test's name, and gives its variables."""
    (path,) = EXAMPLES.glob(f"{request.node.name.split('_')[1]}_*.py")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(path), *arguments])
        return runpy.run_path(str(path), run_name="__main__")

    return run


def in_pytorch(model, array):
    with torch.no_grad():
        return model(torch.from_numpy(array)).numpy()


def test_every_example_is_tested_and_listed():
    programs = sorted(path.name for path in EXAMPLES.glob("*.py"))
    assert [name[:2] for name in programs] == re.findall(r"\btest_(\d\d)_", " ".join(globals()))
    assert programs == re.findall(r"\]\((\w+\.py)\)", (EXAMPLES / "README.md").read_text(encoding="utf-8"))


def test_01_gives_pytorch_s_scores(example):
    made = example()
    with torch.no_grad():
        np.testing.assert_allclose(made["scores"], made["model"](made["image"])["scores"], atol=1e-5)


def test_02_gives_every_row_s_probabilities_with_our_own_kernels(example):
    example()
    weight = np.array([[1, 0, -1], [0, 2, 0], [-1, 0, 1], [0.5, 0.5, 0]])
    odds = np.exp(np.load("artifacts/rows.npz")["x"] @ weight)
    given = np.load("artifacts/probabilities.npz")["probabilities"]
    np.testing.assert_allclose(given, odds / odds.sum(1, keepdims=True), atol=1e-5)
    with accelc.load("artifacts/regression") as session:
        assert session.engine == "tvm"


def test_03_is_right_at_each_size_and_refuses_one_beyond_its_range(example, capsys):
    made = example()
    assert "100 rows are refused" in capsys.readouterr().out
    assert len(made["artifact"].variants) == 3
    with made["artifact"].load() as session:
        for rows in (1, 8, 20):
            x = np.random.default_rng(rows).standard_normal((rows, 32), np.float32)
            np.testing.assert_allclose(session.run({"input": x})["output"], in_pytorch(made["model"], x), atol=1e-5)


def test_04_rounds_the_scores_and_keeps_the_answers(example):
    made = example()
    with made["artifact"].load(precision="int8") as session:
        scores = np.concatenate([session.run({"input": row[None]})["output"] for row in made["x"]])
    assert 1e-3 < np.abs(scores - in_pytorch(made["model"], made["x"])).max() < 1
    assert np.mean(scores.argmax(1) == made["labels"]) > 0.95


def test_05_leaves_the_pytorch_model_knowing_the_circle(example):
    points = np.random.default_rng(1).standard_normal((1000, 2), np.float32)
    answers = in_pytorch(example()["model"], points).argmax(1)
    assert np.mean(answers == (np.linalg.norm(points, axis=1) < 1)) > 0.95


USE_THE_WHEEL = """
import sys
sys.modules["accelc"] = sys.modules["torch"] = None
import numpy as np, scorer
np.save("../from-wheel.npy", scorer.load().run({"input": np.load("../dist/rows.npz")["input"][:1]})["output"])
"""


def test_06_ships_a_zip_and_a_wheel_that_give_pytorch_s_scores(example):
    expected = in_pytorch(example()["model"], np.load("dist/rows.npz")["input"])
    np.testing.assert_allclose(np.load("dist/scores.npz")["output"], expected, atol=1e-5)
    shutil.unpack_archive(next(Path("dist").glob("scorer-*.whl")), "site", "zip")
    subprocess.run([sys.executable, "-c", USE_THE_WHEEL], cwd="site", check=True)
    np.testing.assert_allclose(np.load("from-wheel.npy"), expected[:1], atol=1e-5)


def test_07_trains_both_networks_and_clips_the_critic(example):
    Path("photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 40, 48, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"photos/{number}.png")
    example("photos", "--rounds", "2", "--batch", "2", "--budget", "0", "--out", "out")
    start, _ = wgan.generator_step()
    trained = wgan.Wgan()
    trained.load_state_dict(load_file("out/wgan.safetensors"))
    assert 0 < (trained.generator[1].weight - start.generator[1].weight).abs().max() < 0.01
    assert trained.critic[0].weight.abs().max() <= 0.01 < start.critic[0].weight.abs().max()
    with Image.open("out/samples.png") as sheet:
        assert sheet.size == (256, 256)
        assert np.asarray(sheet).std() > 0


def test_08_on_two_kinds_of_device_ends_where_one_process_would(capfd):
    software_gpu("vulkan")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    script = [EXAMPLES / "08_several_cards.py", "cpu", "webgpu"]
    subprocess.run([sys.executable, *launcher, *script], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    assert sorted(re.findall(r"tuning a graph for (\w+)", capfd.readouterr().err)) == ["cpu", "webgpu"]
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x in torch.randn(200, 64, 2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), (x.norm(dim=-1) < 1).long()).backward()
        optimizer.step()
    torch.testing.assert_close(torch.load("circle.pt"), model.state_dict(), atol=1e-3, rtol=0)
