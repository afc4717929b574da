"""Compares the throughput of calls that run side by side with that of calls that take turns.

python benchmarks/callers.py ARTIFACT...
"""

import argparse
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from time import perf_counter

import accelc
from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.runtime.files import read_samples
from accelc.runtime.manifest import read_manifest

FEWEST_CALLS = 6


def seconds_a_call(call, turn, callers: int, count: int) -> list[float]:
    each = max(FEWEST_CALLS, count // callers)

    def serve(_: int) -> None:
        for _ in range(each):
            with turn:
                call()

    with ThreadPoolExecutor(callers) as threads:
        started = perf_counter()
        list(threads.map(serve, range(callers)))
    return [(perf_counter() - started) / (callers * each)] * count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifacts", nargs="+", type=Path)
    parser.add_argument("--callers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=9)
    asked = parser.parse_args()
    for artifact in asked.artifacts:
        feeds = read_samples(artifact / read_manifest(artifact).exports[0].samples)[0].inputs
        with accelc.load(artifact, precision="fp32") as session:
            ways = {"in turns": threading.Lock(), "side by side": nullcontext()}
            call = partial(session.run, feeds)
            timing = Rounds({way: partial(seconds_a_call, call, turn, asked.callers) for way, turn in ways.items()})
            timing.run(asked.rounds)
        ratio = speedup(timing.times["side by side"], timing.times["in turns"])
        times = ", ".join(f"{percentile_ms(times, 50):.3g} ms {way}" for way, times in timing.times.items())
        print(f"{artifact.name}: {times}: {ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f}) times the throughput")


if __name__ == "__main__":
    main()
