"""Checks the times of `accelc bench` against MLPerf LoadGen's single-stream result on the same artifact.

pip install -c constraints.txt mlcommons-loadgen
accelc compile resnet18 --target cpu
python benchmarks/loadgen.py artifacts/resnet18
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import mlperf_loadgen as loadgen

import accelc
from accelc.artifact.archives import artifact_folder
from accelc.runtime.files import read_samples
from accelc.runtime.manifest import read_manifest
from accelc.support.timing import time_calls

BOUND = 0.10
PERCENTILES = {"median_ms": "50.00", "p90_ms": "90.00"}


def by_accelc(artifact: Path, target: str, folder: Path) -> dict[str, float]:
    command = ["bench", str(artifact), "--target", target, "--json", "--again", "-o", str(folder / "results.json")]
    printed = subprocess.check_output([sys.executable, "-m", "accelc", *command], stderr=subprocess.DEVNULL)
    (row,) = [row for row in json.loads(printed)["results"] if row["role"] == "artifact"]
    return {name: row[name] for name in PERCENTILES}


def by_loadgen(artifact: Path, target: str, folder: Path, seconds: float) -> dict[str, float]:
    with artifact_folder(artifact) as root:
        samples = read_samples(root / read_manifest(root).exports[0].samples)
    settings, logs = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.SingleStream, loadgen.TestMode.PerformanceOnly
    settings.min_duration_ms, settings.min_query_count = round(1000 * seconds), 64
    logs.log_output.outdir, logs.enable_trace = str(folder), False
    with accelc.load(artifact, target) as session:

        def answer(queries: list) -> None:
            for query in queries:
                session.run(samples[query.index].inputs)
                loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query.id, 0, 0)])

        # LoadGen makes its queries ahead, and must not run out of them.
        warming = time_calls(lambda: session.run(samples[0].inputs), 10)
        settings.single_stream_expected_latency_ns = round(1e9 * min(warming) / 2)
        system = loadgen.ConstructSUT(answer, lambda: None)
        library = loadgen.ConstructQSL(len(samples), len(samples), lambda _: None, lambda _: None)
        loadgen.StartTestWithLogSettings(system, library, settings, logs)
        loadgen.DestroyQSL(library)
        loadgen.DestroySUT(system)
    summary = (folder / "mlperf_log_summary.txt").read_text()
    if "Result is : VALID" not in summary:
        sys.exit(f"LoadGen does not accept its run:\n{summary}")
    return {
        name: int(re.search(rf"{percentile} percentile latency \(ns\)\s*: (\d+)", summary)[1]) / 1e6
        for name, percentile in PERCENTILES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path, help="one with a single variant for the target")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="of each LoadGen run")
    asked = parser.parse_args()
    pairs = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(asked.rounds):
            ours = by_accelc(asked.artifact, asked.target, Path(folder))
            theirs = by_loadgen(asked.artifact, asked.target, Path(folder), asked.seconds)
            pairs.append((ours, theirs))
            print("; ".join(f"{name}: accelc {ours[name]:.2f}, LoadGen {theirs[name]:.2f}" for name in PERCENTILES))
    ratios = {name: statistics.median(ours[name] / theirs[name] for ours, theirs in pairs) for name in PERCENTILES}
    print("; ".join(f"{name}: accelc's over LoadGen's is {ratio:.3f}" for name, ratio in ratios.items()))
    sys.exit(any(abs(ratio - 1) > BOUND for ratio in ratios.values()))


if __name__ == "__main__":
    main()
