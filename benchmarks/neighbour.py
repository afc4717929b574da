"""Compiles a model again and again beside a program that takes one core, and counts which engines win.

Each run starts without logs of its own. The neighbour works and rests in turn, for random lengths of time.
"""

import argparse
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter


def neighbour(seed: int, longest_burst: float, longest_rest: float) -> None:
    lengths = random.Random(seed)
    while True:
        until = time.monotonic() + lengths.uniform(0.1, 1) * longest_burst
        while time.monotonic() < until:
            pass
        time.sleep(lengths.uniform(0.1, 1) * longest_rest)


def winner(model: str, options: list[str]) -> str:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "accelc", "compile", model, "--json", *options]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    measured = json.loads(done.stdout)["variants"][-1]["measurements"]
    timed = [each for each in (measured["winner"], *measured["finalists"]) if each["over_default"]]
    ratios = ", ".join(f"{each['engine']} ({each['label']}) {each['over_default']['value']:.2f}" for each in timed)
    print(f"{time.monotonic() - started:.0f} s{', marked busy' * measured['busy']}: {ratios}", flush=True)
    return measured["winner"]["engine"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further options go to accelc compile.")
    parser.add_argument("model", nargs="?", default="resnet")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--burst", type=float, default=3, help="the longest burst in seconds; 0 for a quiet machine")
    parser.add_argument("--rest", type=float, default=3, help="the longest rest in seconds; 0 for a constant load")
    parser.add_argument("--seed", type=int, default=0)
    asked, options = parser.parse_known_args()
    winners = Counter()
    for run in range(asked.runs):
        other = multiprocessing.Process(target=neighbour, args=(asked.seed + run, asked.burst, asked.rest), daemon=True)
        other.start()
        winners[winner(asked.model, options)] += 1
        other.kill()
    print(", ".join(f"{engine} won {count} of {asked.runs}" for engine, count in winners.most_common()))


if __name__ == "__main__":
    main()
