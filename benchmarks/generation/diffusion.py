"""Times one guided step of a Stable Diffusion 1.5 UNet with random weights, at 512x512, against the peers.

accelc compile benchmarks/generation/diffusion.py:pipeline --generate -o sd
python benchmarks/generation/diffusion.py sd

The peers take turns to be loaded beside accelc, since all at once would need over 24 GB.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np

from accelc.measure.rounds import speedup
from accelc.runtime.files import read_samples
from accelc.runtime.manifest import read_manifest
from accelc.workers.worker import Worker


def unet():
    import diffusers
    import torch

    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768).eval()


def pipeline():
    """Only its UNet has the full size."""
    import diffusers
    import transformers

    denoiser = unet()
    config = transformers.CLIPTextConfig(hidden_size=768, num_attention_heads=12, num_hidden_layers=1)
    vae = diffusers.AutoencoderKL(
        block_out_channels=[32] * 4,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
    )
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    parts = vae, transformers.CLIPTextModel(config), transformers.CLIPTokenizer(), denoiser, scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def pytorch(compiled: bool):
    import torch
    import torch._inductor.config

    torch._inductor.config.freezing = True
    model = unet().to(memory_format=torch.channels_last)
    forward = torch.no_grad()(torch.compile(model) if compiled else model)
    return lambda feeds: [forward(*map(torch.tensor, feeds.values()))[0].numpy()]


def denoiser(folder: Path):
    import accelc

    part = accelc.load_generator(folder, "cpu", "fp32")._parts["denoiser"]
    return lambda feeds: [part.result(*feeds.values())]


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1]))
    import diffusion  # so that workers can find its functions

    import contenders

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=lambda text: Path(text).absolute())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", default=["OpenVINO", "ONNX Runtime", "PyTorch", "torch.compile"])
    given = parser.parse_args()
    sample = read_samples(given.artifact / read_manifest(given.artifact).exports[0].samples)[0]
    peers = {
        "OpenVINO": (contenders.openvino, (given.artifact / "model.onnx",)),
        "ONNX Runtime": (contenders.onnx_runtime, (given.artifact / "model.onnx",)),
        "PyTorch": (diffusion.pytorch, (False,)),
        "torch.compile": (diffusion.pytorch, (True,)),
    }

    def timer(worker: Worker, make, arguments):
        contender, (wanted,) = (
            worker.keep(contenders.Contender, make, arguments, sample.inputs),
            sample.outputs.values(),
        )
        (result,) = contender.call(contenders.Contender.outputs)
        np.testing.assert_allclose(result, wanted, atol=1e-3 * np.abs(wanted).max())
        return partial(contender.call, contenders.Contender.time, 1)

    with Worker() as own:
        ours = timer(own, diffusion.denoiser, (given.artifact,))
        for name in given.peers:
            with Worker() as other:
                theirs = timer(other, *peers[name])
                times = list(zip(*((ours(), theirs()) for _ in range(given.rounds)), strict=True))
            ratio, (first, second) = speedup(*times), map(np.median, times)
            print(
                f"{first:.2f} s against {name}'s {second:.2f} s: {ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
