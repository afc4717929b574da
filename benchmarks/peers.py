"""Compiles each model for the CPU, and times the loaded artifact against the peers in alternating rounds.

In a reduced precision, each peer that has that precision runs in it.

python benchmarks/peers.py resnet18 resnet benchmarks/networks.py:unet --fresh
python benchmarks/peers.py resnet distilbert --precision int8
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import accelc
import contenders
import real_data
from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.runtime.files import read_samples
from accelc.runtime.metrics import agreement
from accelc.runtime.session import run_all
from accelc.runtime.tensors import Sample
from accelc.workers.worker import Worker
from contenders import Contender

_CALIBRATION_ROWS, _UNSEEN_ROWS = 200, 300
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.2, "int8": None}
"""int8 is calibrated on real data and the timed sample is generated, so its results need only be finite."""


def compare(model: str, artifact: accelc.Artifact, precision: str, theirs: str, rounds: int) -> str:
    sample = read_samples(artifact.path / artifact.manifest.exports[0].samples)[0]
    graph = artifact.path / "model.onnx"
    if theirs == "int8":  # PyTorch has no int8 of its own that takes the same ranges
        (kept,) = (variant.reduction for variant in artifact.variants if variant.precision == precision)
        field = {
            "ONNX Runtime": (contenders.onnx_runtime, (artifact.path / kept.graph,)),
            "ONNX Runtime, dynamic": (contenders.quantised_dynamically, (graph,)),
            "OpenVINO": (contenders.openvino, (artifact.path / kept.graph, "fp32")),
        }
    else:  # ONNX Runtime has no bf16 on x86, and stays in fp32
        field = {
            "PyTorch": (contenders.pytorch, (model, False, theirs)),
            "torch.compile": (contenders.pytorch, (model, True, theirs)),
            "ONNX Runtime": (contenders.onnx_runtime, (graph,)),
            "OpenVINO": (contenders.openvino, (graph, theirs)),
        }
    field["accelc"] = contenders.artifact, (artifact.path, precision)
    with ExitStack() as stack:
        timers = {}
        for name, (make, arguments) in field.items():
            contender = stack.enter_context(Worker()).keep(Contender, make, arguments, sample.inputs)
            outputs = contender.call(Contender.outputs)
            for given, expected in zip(outputs, sample.outputs.values(), strict=True):
                assert np.isfinite(given).all(), name
                if tolerance := _TOLERANCES[precision]:
                    np.testing.assert_allclose(given, expected, atol=tolerance * np.abs(expected).max(), err_msg=name)
            timers[name] = partial(contender.call, Contender.time)
        timing = Rounds(timers)
        timing.run(rounds)
    if timing.failures:
        raise SystemExit(f"{model}: {timing.failures}")
    ratios = {name: speedup(timing.times["accelc"], timing.times[name]) for name in field if name != "accelc"}
    fastest = min(ratios, key=lambda name: ratios[name].value)
    ratio, times = ratios[fastest], " | ".join(f"{name} {percentile_ms(timing.times[name], 50):.3g}" for name in field)
    return f"{times} | {ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f}) over {fastest}"


def unseen_agreement(artifact: accelc.Artifact, data: dict[str, np.ndarray]) -> str:
    narrow, wide = (run_all(accelc.load(artifact.path, precision=name), data) for name in ("int8", "fp32"))
    found = agreement(next(iter(wide)), [narrow], [Sample(data, wide)])
    return f"top-1 {found.agreed} of {found.rows}, confident {found.confident_agreed} of {found.confident_rows}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--budget", default="60s")
    parser.add_argument("--engine")
    parser.add_argument("--fresh", action="store_true", help="start from empty logs, and not the shipped ones")
    parser.add_argument("--logs", type=Path, help="keeps the tuning logs here")
    parser.add_argument(
        "--precision", choices=_TOLERANCES, default="fp32", help="int8 is for ImageNet classifiers and distilbert"
    )
    parser.add_argument("--peers-in-fp32", action="store_true")
    parser.add_argument("--photographs", type=Path, help="a folder of JPEG files, on which int8 is judged")
    parser.add_argument("--rounds", type=int, default=11)
    given = parser.parse_args()
    precision = given.precision
    for model in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            real = real_data.sentences if model == "distilbert" else real_data.photographs
            calibration = Path(scratch, "calibration.npz") if precision == "int8" else None
            if calibration:
                np.savez(calibration, **real(_CALIBRATION_ROWS, for_calibration=True))
            artifact = accelc.compile(
                model, target="cpu", out=Path(scratch, "artifact"), logs=given.logs or Path(scratch, "logs"),
                fresh=given.fresh, budget=given.budget, engine=given.engine, batch=given.batch, precision=precision,
                calibration=calibration,
            )  # fmt: skip
            (variant,) = (variant for variant in artifact.variants if variant.precision == precision)
            notes = [f"search {variant.measurements.search_seconds:.0f} s"]
            row = compare(model, artifact, precision, "fp32" if given.peers_in_fp32 else precision, given.rounds)
            if variant.reduction:
                notes.append(f"{len(variant.reduction.narrowing.float_layers)} layers in float")
            if calibration:
                unseen = real(_UNSEEN_ROWS, for_calibration=False)
                if given.photographs and real is real_data.photographs:
                    unseen = real_data.photographs_in(given.photographs, _UNSEEN_ROWS)
                notes.append(unseen_agreement(artifact, unseen))
            print(f"| {model} | {variant.engine} | {row} | {'; '.join(notes)}", flush=True)


if __name__ == "__main__":
    main()
