"""Packs an artifact as a zip and as a wheel, verifies the zip, and runs it as someone without accelc would."""

import shutil
import subprocess
import sys

import numpy as np
import torch
from torch import nn

import accelc


def python(arguments: str) -> None:
    print(f"$ python {arguments}", flush=True)
    subprocess.run([sys.executable, *arguments.split()], check=True)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).eval()
accelc.compile(model, torch.randn(1, 16), target="cpu", out="artifacts/scorer", budget=0)

python("-m accelc pack artifacts/scorer -o dist/scorer.zip")
python("-m accelc verify dist/scorer.zip")

# After `pip install` of this wheel, `import scorer; scorer.load()` gives the same session as `accelc.load`.
python("-m accelc pack artifacts/scorer -o dist --format wheel --name scorer")

# The zip carries its own runtime, which needs only NumPy and the engine that won.
shutil.unpack_archive("dist/scorer.zip", "dist/scorer")
np.savez("dist/rows.npz", input=np.random.default_rng(0).standard_normal((3, 16), np.float32))
python("dist/scorer/run.py --inputs dist/rows.npz -o dist/scores.npz")
print(np.load("dist/scores.npz")["output"])
