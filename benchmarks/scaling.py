"""Compiles each model for a batch and for ten times that, and compares their time and memory."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import accelc
import contenders
from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.runtime.files import read_samples
from accelc.workers.worker import Worker
from contenders import Contender

_ROUNDS = 15


def compare(artifacts: list[accelc.Artifact]) -> str:
    """Memory is what a process holds after its calls, less what it held before it loaded the artifact."""
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker()) for _ in artifacts]
        before, timers = [worker.call(contenders.resident_bytes) for worker in workers], {}
        for number, (worker, artifact) in enumerate(zip(workers, artifacts, strict=True)):
            feeds = read_samples(artifact.path / artifact.manifest.exports[0].samples)[0].inputs
            contender = worker.keep(Contender, contenders.artifact, (artifact.path, "fp32"), feeds)
            timers[number] = partial(contender.call, Contender.time)
        timing = Rounds(timers)
        timing.run(_ROUNDS)
        held = [worker.call(contenders.resident_bytes) - start for worker, start in zip(workers, before, strict=True)]
    if timing.failures:
        raise SystemExit(str(timing.failures))
    small, large = timing.times.values()
    growth = speedup(small, large)
    times = f"{percentile_ms(small, 50):.3g} | {percentile_ms(large, 50):.3g}"
    memory = f"{held[0] / 1e6:.0f} | {held[1] / 1e6:.0f} | {held[1] / held[0]:.1f}"
    return f"{times} | {growth.value:.1f} ({growth.low:.1f}-{growth.high:.1f}) | {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--budget", default="60s")
    parser.add_argument("--engine")
    given = parser.parse_args()
    print("| Model | ms | At 10 times the batch | Growth | MB | At 10 times the batch | Growth |")
    for model in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            build = partial(accelc.compile, model, target="cpu", budget=given.budget, engine=given.engine)
            artifacts = [
                build(batch=batch, out=Path(scratch, str(batch)), logs=Path(scratch, "logs"))
                for batch in (given.batch, 10 * given.batch)
            ]
            print(f"| {model} | {compare(artifacts)} |", flush=True)


if __name__ == "__main__":
    main()
