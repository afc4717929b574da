"""Do ten steps on each target follow the source framework's losses, with no operator left on the CPU?

Two batches take turns, so without learning the first two losses would repeat. Differences are given as a share of how
far the framework's losses move from those.

A target without a device here is prepared, and only the placement of its operators is shown.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import training_contenders as contenders
from accelc.runtime.manifest import read_manifest
from accelc.workers.worker import Worker
from training_contenders import Loop, Workload

WORKLOADS = {
    "mlp": Workload("mlp", ("16x100",), "adam", 1e-3),
    "keras-mlp": Workload("keras-mlp", ("16x100",), "adam", 1e-3),
    "resnet18": Workload("resnet18", ("16x3x32x32",), "sgd", 1e-5),
    "transformer": Workload(f"{contenders.__file__}:transformer", (), "adam", 1e-3),
    "wgan": Workload("wgan", ("real=8x3x32x32",), "rmsprop", 5e-5, {"loss": "model", "clip": 0.01}),
}
STEPS = 10
BOUND = 0.05


def losses(make, arguments, batches) -> np.ndarray:
    with Worker() as worker:
        return np.array(worker.keep(Loop, make, arguments, batches).call(Loop.losses, STEPS))


def agrees(name: str, targets: list[str] | None, folder: Path) -> bool:
    workload, verdicts = WORKLOADS[name], []
    if not (folder / name).exists():
        with warnings.catch_warnings(action="ignore"):
            targets = targets or ["cpu", "webgpu", "dml", *["opencl"] * (name == "mlp")]
            workload.compile(folder / name, target=targets, budget=0, logs=folder / "logs")
    manifest = read_manifest(folder / name)
    batches = contenders.batches_for(manifest, 2)
    expected = losses(contenders.framework, (workload,), batches)
    for variant in manifest.variants:
        difference, shown = 0.0, "prepared"
        if variant.status == "tuned":
            actual = losses(contenders.artifact, (folder / name, variant.target), batches)
            difference = np.abs(actual - expected).max() / np.abs(expected - np.resize(expected[:2], STEPS)).max()
            shown = f"{difference:.1e}"
        print(f"| {name} | {variant.target} | {shown} | {', '.join(variant.cpu_nodes) or 'none'} |", flush=True)
        verdicts.append(difference < BOUND and not variant.cpu_nodes)
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=WORKLOADS, help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("-t", "--target", action="append", help="by default cpu, webgpu, dml, and for mlp opencl")
    parser.add_argument("-o", "--out", type=Path, help="a folder for the artifacts, whose earlier ones are used again")
    arguments = parser.parse_args()
    print("| Model | Target | Largest difference | On the CPU |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        verdicts = [agrees(name, arguments.target, arguments.out or Path(temporary)) for name in arguments.models]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
