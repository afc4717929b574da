"""Measures the guards' share of a call, on ONNX Runtime and OpenVINO with their default settings.

python benchmarks/guards.py [MODEL]...

Calls with and without the guards are timed in alternating rounds. The looks at a call's arrays are too short for that
to resolve, so they are also timed within each call, as what they add to its time outside the engine.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import accelc
from accelc.artifact.exports import read_export
from accelc.engines.guarding import guard
from accelc.engines.registry import engines
from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.runtime.functions import Guarded, Resident
from accelc.runtime.guards import Guards
from accelc.runtime.runner import Plan, runner_class
from accelc.runtime.runners.arguments import require_32_bits
from accelc.runtime.tensors import Arrays
from accelc.sources.export import Export
from accelc.support.files import copy_files
from accelc.support.timing import time_calls

MOST_SHARE = 0.02
CALLS = 40


def seconds_outside_engine(function: Resident, feeds: Arrays, checks_width: bool = False) -> float:
    run, inside = function.runner.run, []

    def timed(given: Arrays) -> Arrays:
        if checks_width:  # OpenVINO's runner takes this look itself, so it is taken once more, outside the engine
            require_32_bits("OpenVINO", given)
        started = perf_counter()
        outputs = run(given)
        inside.append(perf_counter() - started)
        return outputs

    with patch.object(function.runner, "run", timed):
        whole = time_calls(partial(function.run, feeds), CALLS)
    return statistics.median(total - part for total, part in zip(whole, inside, strict=True))


def measure(name: str, export: Export, engine: str, folder: Path, rounds: int) -> bool:
    """Prints a row, and says whether the guards are cheap enough."""
    candidate, feeds = engines()[engine].routes[0].default, export.samples[0].inputs
    needs = export.graph.files | guard(export.graph, candidate, Path(tempfile.mkdtemp(dir=folder)))
    copy_files(needs, root := folder / engine)
    plan = Plan(engine, candidate.provider, export.graph.name, needs=tuple(needs))
    with ExitStack() as stack:
        guarded = stack.enter_context(closing(Guarded(root, plan)))
        bare = guarded.runner  # two loads of one graph can differ by more than the guards cost
        if is_changed := Guards.of(root, plan).graph != plan.graph:
            bare = stack.enter_context(closing(runner_class(engine, plan.provider)(root, plan)))
        ways = {"bare": bare, "guarded": guarded}
        timing = Rounds({way: partial(time_calls, partial(each.run, feeds)) for way, each in ways.items()})
        timing.run(rounds)
        looks = seconds_outside_engine(guarded, feeds, checks_width=engine == "openvino")
        looks -= seconds_outside_engine(Resident(guarded.runner), feeds)
    call_ms, ratio = percentile_ms(timing.times["bare"], 50), speedup(timing.times["bare"], timing.times["guarded"])
    share = looks * 1000 / call_ms
    print(
        f"| {name} | {engine} | {call_ms:.2f} | {looks * 1e6:.0f} | {share:.2%} | {'yes' if is_changed else 'no'} "
        f"| {ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f}) |",
        flush=True,
    )
    return share < MOST_SHARE and ratio.low < 1 + MOST_SHARE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["mlp", "mobilenet", "distilbert"])
    parser.add_argument("--rounds", type=int, default=15)
    asked = parser.parse_args()
    print("| Model | Engine | Call, ms | Looks, µs | Their share | Graph changed | Guarded over bare |")
    print("|---|---|--:|--:|--:|---|--:|")
    verdicts = []
    for name in asked.models:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            options = {"target": "cpu", "engine": "ort", "budget": 0, "out": folder / "model", "logs": folder / "logs"}
            artifact = accelc.compile(name, random_weights=True, **options)
            export = read_export(artifact.path, artifact.manifest, artifact.manifest.exports[0])
            verdicts += [measure(name, export, engine, folder, asked.rounds) for engine in ("ort", "openvino")]
    sys.exit(int(not all(verdicts)))


if __name__ == "__main__":
    main()
