"""Quantises a classifier to int8, and compares its answers with those of fp32 on data that calibration did not see."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import accelc

random = np.random.default_rng(0)
centres = random.standard_normal((10, 256), np.float32)


def samples(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy points around ten centres, and the centre of each."""
    labels = random.integers(len(centres), size=count)
    return centres[labels] + 2 * random.standard_normal((count, 256), np.float32), labels


# accelc checks that int8 picks the classes that fp32 picks, which says little of an untrained model.
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(50):
    x, labels = map(torch.from_numpy, samples(64))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()

# Calibration data has an array for each input, with samples along the first axis. It needs no labels.
Path("artifacts").mkdir(exist_ok=True)
np.savez("artifacts/calibration.npz", input=samples(200)[0])
artifact = accelc.compile(
    model.eval(),
    torch.randn(1, 256),
    target="cpu",
    out="artifacts/quantised",
    precision="int8",
    calibration="artifacts/calibration.npz",
    engine="ort",  # which keeps this short; without it, OpenVINO and accelc's own kernels are tried too
    budget="1s",
)

x, labels = samples(200)
for precision in ("fp32", "int8"):
    with artifact.load(precision=precision) as session:
        answers = [session.run({"input": row[None]})["output"].argmax() for row in x]
        print(f"{precision} with {session.engine} gets {np.mean(answers == labels):.1%} right.")

with artifact.load() as session:
    print(f"Left to choose, `load` takes {session.precision}. It takes int8 only if that was measured to be faster.")
