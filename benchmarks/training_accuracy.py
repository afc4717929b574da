"""Trains one network on scikit-learn's digits in each way, and gives its accuracy on the third that is held out.

Each way starts from the same weights and sees the same batches, the last of which is short.
"""

import argparse
import tempfile

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import accelc
from accelc.runtime.devices import BF16, cpu_features

EPOCHS, BATCH, TRAINING_ROWS = 15, 64, 1200


def network():
    torch.manual_seed(0)
    features = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 10))


def in_a_loop(run, loss, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        loss(run(x), y).backward()
        optimizer.step()


def eager(model, loss, optimizer, batches, _):
    in_a_loop(model, loss, optimizer, batches)


def with_the_backend(model, loss, optimizer, batches, options):
    in_a_loop(torch.compile(model, backend="accelc", options=options), loss, optimizer, batches)


def as_a_compiled_step(model, loss, optimizer, batches, options, precision="fp32"):
    with tempfile.TemporaryDirectory() as out:
        step = accelc.compile(
            model, batches[0][0], train=True, loss=loss, optimizer=optimizer, out=out, precision=precision, **options
        )
        with step.load_trainer(precision=precision) as trainer:
            for x, y in batches:
                trainer.step({"input": x, "labels": y})
            trainer.write_back(model)


def in_fp16(*arguments):
    as_a_compiled_step(*arguments, precision="fp16")


def in_bf16(*arguments):
    as_a_compiled_step(*arguments, precision="bf16")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--engine", default="tvm")
    options = vars(parser.parse_args()) | {"budget": 0, "require_device": True}
    digits, random = load_digits(), np.random.default_rng(0)
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    training, held_out = np.split(random.permutation(len(labels)), [TRAINING_ROWS])
    orders = (torch.tensor(random.permutation(training)) for _ in range(EPOCHS))
    batches = [(images[rows], labels[rows]) for order in orders for rows in order.split(BATCH)]
    reduced = [in_bf16] * (BF16 in cpu_features()) if options["target"] == "cpu" else [in_fp16]
    for train in (eager, with_the_backend, as_a_compiled_step, *reduced):
        optimizer = torch.optim.AdamW((model := network()).parameters(), lr=0.003)
        train(model, nn.CrossEntropyLoss(label_smoothing=0.1), optimizer, batches, options)
        hits = model.eval()(images[held_out]).argmax(1) == labels[held_out]
        print(f"{train.__name__}: {hits.float().mean():.2%} of {len(hits)}", flush=True)


if __name__ == "__main__":
    main()
