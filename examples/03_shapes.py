"""Compiles one artifact that takes several batch sizes."""

import numpy as np
import torch
from torch import nn

import accelc

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 4)).eval()

# Batches of 1 and 8 each get a variant tuned for just that size. A third variant takes every other size up to 64.
artifact = accelc.compile(
    model,
    torch.randn(8, 32),
    target="cpu",
    out="artifacts/shapes",
    batch=[1, 8],
    dynamic="input:0=1..64",
    budget="1s",
)
for variant in artifact.variants:
    print(f"{variant.engine} takes {variant.shapes}")

with artifact.load() as session:
    for rows in (1, 8, 20, 100):
        try:
            outputs = session.run({"input": np.ones((rows, 32), np.float32)})
        except accelc.InputError as error:
            print(f"{rows} rows are refused: {error.message}")
        else:
            print(f"{rows} rows give {outputs['output'].shape}")
