"""Compiles a whole training step, trains with it, and loads the result back into the PyTorch model."""

import numpy as np
import torch
from torch import nn

import accelc

random = np.random.default_rng(0)


def samples(count: int) -> dict[str, np.ndarray]:
    """Points in a plane, labelled 1 if they lie within the unit circle."""
    points = random.standard_normal((count, 2), np.float32)
    return {"input": points, "labels": (np.linalg.norm(points, axis=1) < 1).astype(np.int64)}


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

# The forward pass, the loss, the backward pass and the optimiser become one graph.
artifact = accelc.compile(
    model,
    torch.randn(64, 2),
    target="cpu",
    out="artifacts/circle-train",
    train=True,
    loss="cross-entropy",
    optimizer="adam",
    lr=0.01,
    budget="1s",
)

held_out = samples(500)
with artifact.load_trainer() as trainer:
    for step in range(1, 301):
        loss = trainer.step(samples(64))
        if step % 100 == 0:
            print(f"Step {step}: loss {loss:.3f}, held-out loss {trainer.evaluate(held_out)['loss']:.3f}")
    model.load_state_dict({name: torch.from_numpy(array) for name, array in trainer.weights().items()})

answers = model(torch.from_numpy(held_out["input"])).argmax(1).numpy()
print(f"Back in PyTorch, the model gets {np.mean(answers == held_out['labels']):.1%} right.")
