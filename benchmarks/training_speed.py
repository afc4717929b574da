"""Times `Trainer.step` on the CPU against PyTorch eager in alternating rounds, and compares their peak memory.

Artifacts that are in the folder already are used again.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import training_contenders as contenders
from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.runtime.manifest import MANIFEST, read_manifest
from accelc.workers.worker import Worker
from training_contenders import Loop, Workload

WORKLOADS = {
    "mlp": Workload("mlp", ("1000x100",), "adam", 1e-4),
    "resnet18": Workload("resnet18", ("32x3x64x64",), "sgd", 1e-4),
    **{
        kind: Workload(f"{Path(__file__).with_name('networks.py')}:{kind}", ("32x50x128",), "adam", 1e-4)
        for kind in ("lstm", "gru", "rnn")
    },
}
ROUNDS = 9


def compare(workload: Workload, folder: Path, long_run: int) -> None:
    manifest = read_manifest(folder)
    batches = contenders.batches_for(manifest)
    with Worker() as one, Worker() as other:
        ours = one.keep(Loop, contenders.artifact, (folder, "cpu"), batches)
        theirs = other.keep(Loop, contenders.framework, (workload,), batches)
        np.testing.assert_allclose(ours.call(Loop.losses, 3), theirs.call(Loop.losses, 3), rtol=0.01)
        timing = Rounds({loop: partial(loop.call, Loop.time) for loop in (ours, theirs)})
        timing.run(ROUNDS)
        for error in timing.failures.values():
            raise error
        ratio = speedup(timing.times[ours], timing.times[theirs])
        our_ms, their_ms = (percentile_ms(timing.times[loop], 50) for loop in (ours, theirs))
        (before, our_peak), (_, their_peak) = (loop.call(Loop.memory) for loop in (ours, theirs))
        print(
            f"{workload.model} with {manifest.variants[0].engine}: {our_ms:.0f} ms, against {their_ms:.0f} ms: "
            f"{ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f}) times as fast. "
            f"Peak memory {our_peak / 1e6:.0f} MB, against {their_peak / 1e6:.0f} MB.",
            flush=True,
        )
        for _ in range(long_run):
            ours.call(Loop.losses, 1)
        if long_run:
            print(f"Over {long_run} more steps: {before / 1e6:.1f} MB to {ours.call(Loop.memory)[0] / 1e6:.1f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=WORKLOADS, help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("-o", "--out", type=Path, default=Path("artifacts/training-speed"), help="for the artifacts")
    parser.add_argument("--engine", help="let only this engine compete")
    parser.add_argument("--budget", default="60s")
    parser.add_argument("--steps", type=int, default=1000, help="further steps, over which memory is watched")
    parser.add_argument("--batch", help="in place of the model's usual one")
    arguments = parser.parse_args()
    for name in arguments.models:
        folder = arguments.out / "-".join(filter(None, [name, arguments.engine, arguments.batch]))
        if not (folder / MANIFEST).exists():
            options = {"engine": arguments.engine, "budget": arguments.budget, "batch": arguments.batch}
            WORKLOADS[name].compile(folder, target="cpu", **options)
        compare(WORKLOADS[name], folder, arguments.steps)


if __name__ == "__main__":
    main()
