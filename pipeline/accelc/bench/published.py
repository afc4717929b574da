"""What others have published: times of the workloads that users quote, and the speed of GPUs."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Quotation:
    """It is never a row, and in no ratio or chart."""

    workload: str
    definition: str
    published: str
    source: str


_REPORTS = "users' reports"

DENSE_NETWORK = Quotation(
    "Dense network",
    "Keras, 100 → 2500 → 2500 → 250 → 10, Adam, 3,000,000 random rows an epoch in batches of 150,000",
    "24 s an epoch, or 125,000 samples a second, on a Radeon 7900 XTX with ROCm 5.5: about 5.3 of its 61 TFLOPS.",
    "cprimozic.net",
)
RESNET_TRAINING = Quotation(
    "ResNet-style training",
    "batch 1000, small images; here ResNet-18 on 32×32",
    "On one NVIDIA card, TensorFlow-DirectML was 3 times faster than the CPU and 12 times slower than "
    "CUDA. On Intel HD 620 it crashed in the shader compiler. Small batches showed no gain.",
    _REPORTS,
)
WGAN_TRAINING = Quotation(
    "WGAN training",
    "torch-directml; no size was published, so here the critic's step at the paper's batch of 64",
    "It trained without trouble. Another user found DirectML at least 4 times slower than ROCm.",
    _REPORTS,
)
DRIVER_UPDATE = Quotation(
    "Driver and runtime update",
    "to measure your own, bench before and after it, then run accelc compare",
    "TensorFlow-DirectML 1.15.4 to 1.15.5, with Radeon driver 21.5.2 to 21.8.1, was up to 4.4 times faster "
    "on an RX 6900 XT.",
    _REPORTS,
)

# In fp32, of the shaders at the boost clock.
_TFLOPS = {
    "radeon rx 6600": 8.9, "radeon rx 6600 xt": 10.6, "radeon rx 6700 xt": 13.2, "radeon rx 6800": 16.2,
    "radeon rx 6800 xt": 20.7, "radeon rx 6900 xt": 23.0, "radeon rx 6950 xt": 23.7,
    "radeon rx 7600": 21.8, "radeon rx 7700 xt": 35.2, "radeon rx 7800 xt": 37.3, "radeon rx 7900 gre": 46.0,
    "radeon rx 7900 xt": 51.6, "radeon rx 7900 xtx": 61.4,
    "radeon rx 9060 xt": 25.6, "radeon rx 9070": 36.1, "radeon rx 9070 xt": 48.7,
    "instinct mi100": 23.1, "instinct mi210": 22.6, "instinct mi300x": 163.4,
    "arc a750": 17.2, "arc a770": 19.7, "arc b580": 13.7,
    "geforce rtx 3060": 12.7, "geforce rtx 3070": 20.3, "geforce rtx 3080": 29.8, "geforce rtx 3090": 35.6,
    "geforce rtx 4060": 15.1, "geforce rtx 4070": 29.1, "geforce rtx 4080": 48.7, "geforce rtx 4090": 82.6,
    "geforce rtx 5080": 56.3, "geforce rtx 5090": 104.8,
    "tesla t4": 8.1, "l4": 30.3, "h100 80gb hbm3": 66.9, "h200": 66.9,
}  # fmt: skip


def published_gflops(device: str) -> float | None:
    """Only for the very name: a laptop part, or one with "Ti" after it, is another chip."""
    words = re.sub(r"\(.*?\)|[®™]|\b(amd|intel|nvidia|graphics)\b", " ", device.lower()).split()
    tflops = _TFLOPS.get(" ".join(words))
    return tflops and round(1000 * tflops)
