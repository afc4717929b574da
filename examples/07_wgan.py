"""Trains the built-in WGAN on a folder of images, its critic and its generator in turn, on any target.

    python examples/07_wgan.py PHOTOS --target dml --rounds 2000

Each network has a compiled step of its own, which holds a frozen copy of the other. The weights that it writes load
into `accelc_models.wgan.Wgan`.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from safetensors.numpy import save_file

import accelc

SIDE = 32
CRITIC_STEPS = 5
RECIPE = {"train": True, "loss": "model", "optimizer": "rmsprop", "lr": 5e-5}


def read_images(folder: Path) -> np.ndarray:
    """Channels first, from -1 to 1."""
    images = []
    for file in sorted(folder.rglob("*")):
        if file.suffix.lower() in (".png", ".jpg", ".jpeg"):
            with Image.open(file) as image:
                images.append(np.asarray(ImageOps.fit(image.convert("RGB"), (SIDE, SIDE))))
    if not images:
        raise SystemExit(f"{folder} has no PNG or JPEG images.")
    return np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1


def hand_over(network: str, source: accelc.Trainer, destination: accelc.Trainer) -> None:
    destination.set_weights({name: array for name, array in source.weights().items() if name.startswith(network)})


def train(critic: accelc.Trainer, generator: accelc.Trainer, images: np.ndarray, rounds: int) -> None:
    random, shape = np.random.default_rng(0), generator.inputs[0].shape
    for number in range(1, rounds + 1):
        for _ in range(CRITIC_STEPS):
            real = images[random.integers(len(images), size=shape[0])]
            distance = -critic.step({"real": real, "noise": random.standard_normal(shape, np.float32)})
        hand_over("critic.", critic, generator)
        generator.step({"noise": random.standard_normal(shape, np.float32)})
        hand_over("generator.", generator, critic)
        if number % 20 == 0 or number == rounds:
            print(f"Round {number} of {rounds}: the critic puts the distance at {distance:.4f}", flush=True)


def save_samples(generator: accelc.Trainer, path: Path, side: int = 8) -> None:
    noise = np.random.default_rng(1).standard_normal((side * side, generator.inputs[0].shape[1]), np.float32)
    images = generator.evaluate({"noise": noise})["images"].reshape(side, side, 3, SIDE, SIDE)
    sheet = images.transpose(0, 3, 1, 4, 2).reshape(side * SIDE, side * SIDE, 3)
    Image.fromarray(np.round((sheet + 1) * 127.5).astype(np.uint8)).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rounds", type=int, default=2000, help=f"each of {CRITIC_STEPS} critic steps and one other")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--budget", default="60s", help="tuning time for each of the two steps")
    parser.add_argument("--out", type=Path, default=Path("artifacts/wgan-example"))
    arguments = parser.parse_args()

    images, out, target = read_images(arguments.images), arguments.out, arguments.target
    options = {"target": target, "require_device": True, "batch": arguments.batch, "budget": arguments.budget, **RECIPE}
    critic = accelc.compile("wgan", clip=0.01, out=out / "critic", **options).load_trainer(target, arguments.batch)
    generator = accelc.compile("wgan-generator", out=out / "generator", **options).load_trainer(target, arguments.batch)
    with critic, generator:
        try:
            train(critic, generator, images, arguments.rounds)
        finally:
            save_file(generator.weights(), out / "wgan.safetensors")
            save_samples(generator, out / "samples.png")
            print(f"The weights and a sheet of samples are in {out}.")


if __name__ == "__main__":
    main()
