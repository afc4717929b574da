"""Times text models whose batch and length are open: against the peers, and against variants for one size.

python benchmarks/open_axes.py FOLDER [minilm] [distilbert]

Each engine is tuned by itself, in fp32 and in int8. What has been compiled is kept in FOLDER.
"""

import argparse
import math
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

import accelc
from accelc.graph.fold import fold
from accelc.graph.store import open_graph, save_graph
from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.support.files import copy_files
from accelc.support.timing import time_calls
from real_data import texts

MODELS = {"minilm": "sentence-transformers:sentence-transformers/all-MiniLM-L6-v2", "distilbert": "distilbert"}
OPEN = ("input_ids:0=1..32", "input_ids:1=5..512")
SINGLE_SIZES = ((1, 5), (1, 19), (1, 128), (32, 64), (2, 512))
LEAST_LEAD, MOST_SLOWDOWN = 1.1, 1.15


def mix(count: int) -> list[tuple[int, int]]:
    """Batches of 1 to 32 and lengths of 5 to 512, each spread evenly over the logarithm, and paired at random."""
    batches, lengths = np.geomspace(1, 32, count), np.random.default_rng(0).permutation(np.geomspace(5, 512, count))
    return [(round(batch), round(length)) for batch, length in zip(batches, lengths, strict=True)]


def feeds_for(session: accelc.Session, size: tuple[int, int]) -> dict[str, np.ndarray]:
    fills = {"input_ids": np.random.default_rng(0).integers(1000, 30000, size), "attention_mask": np.ones(size)}
    return {spec.name: fills.get(spec.name, np.zeros(size)).astype(spec.dtype) for spec in session.inputs}


def compiled(folder: Path, model: str, engine: str, budget: str, **options) -> Path:
    if not folder.exists():
        accelc.compile(
            model, target="cpu", engine=engine, budget=budget, out=folder, logs=folder.parent / "logs", **options
        )
    return folder


def dynamically_quantised(artifact: Path, folder: Path):
    """ONNX Runtime's own recipe for transformers, which needs no calibration."""
    if not (path := folder / "dynamic.onnx").exists():
        from accelc.engines.ort.rewrites import fuse_transformer

        fold(model := open_graph(artifact.absolute() / "model.onnx").load())
        fuse_transformer(model)
        copy_files((graph := save_graph(model, folder / "parts")).files, folder)
        plain = onnxruntime.SessionOptions()  # which also works out the weights that the graph derives
        plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        plain.optimized_model_filepath = str(folder / "plain.onnx")
        onnxruntime.InferenceSession(folder / graph.name, plain)
        quantize_dynamic(folder / "plain.onnx", path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    return partial(onnxruntime.InferenceSession(path).run, None)


def timed(calls: dict, feeds: dict, rounds: int) -> Rounds:
    timing = Rounds({name: partial(time_calls, partial(call, feeds)) for name, call in calls.items()})
    timing.run(rounds)
    return timing


def against_peers(name: str, artifacts: dict[str, Path], precision: str, asked: argparse.Namespace) -> bool:
    with ExitStack() as stack:
        sessions = {
            engine: stack.enter_context(accelc.load(path, precision=precision)) for engine, path in artifacts.items()
        }
        calls = {engine: session.run for engine, session in sessions.items()}
        if precision == "int8":
            calls["ort, dynamic"] = dynamically_quantised(artifacts["ort"], asked.folder / f"{name}-dynamic")
        times = {size: timed(calls, feeds_for(sessions["tvm"], size), asked.rounds).times for size in mix(asked.sizes)}
    ms = {size: {engine: percentile_ms(own, 50) for engine, own in each.items()} for size, each in times.items()}
    leads = [min(time for engine, time in each.items() if engine != "tvm") / each["tvm"] for each in ms.values()]
    totals = {engine: sum(each[engine] for each in ms.values()) for engine in calls}
    lead = min(total for engine, total in totals.items() if engine != "tvm") / totals["tvm"]
    print(f"{name}, {precision}: the mix takes", ", ".join(f"{ms:.0f} ms on {engine}" for engine, ms in totals.items()))
    print(
        f"  {lead:.2f}x the fastest peer. Against the fastest at each size: {math.prod(leads) ** (1 / len(leads)):.2f}x"
    )
    print("  " + ", ".join(f"{batch}x{length} {each:.2f}" for (batch, length), each in zip(ms, leads, strict=True)))
    return lead >= LEAST_LEAD


def against_one_size(name: str, artifact: Path, size: tuple[int, int], asked: argparse.Namespace) -> bool:
    shape = "x".join(map(str, size))
    single = compiled(asked.folder / f"{name}-{shape}", MODELS[name], "tvm", asked.budget, shape=f"input_ids={shape}")
    with accelc.load(artifact, precision="fp32") as any_size, accelc.load(single) as one_size:
        timing = timed({"open": any_size.run, "fixed": one_size.run}, feeds_for(one_size, size), 3 * asked.rounds)
    ratio = speedup(timing.times["fixed"], timing.times["open"])
    print(f"{name}, {shape}: {ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f}) of the time of its own variant")
    return ratio.value <= MOST_SLOWDOWN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--budget", default="60s")
    parser.add_argument("--sizes", type=int, default=12, help="how many the mix has")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("peers", "single"))
    asked = parser.parse_args()
    asked.folder.mkdir(parents=True, exist_ok=True)
    (calibration := asked.folder / "calibration.txt").write_text("\n".join(texts(128, for_calibration=True)))
    sys.stdout.reconfigure(line_buffering=True)
    verdicts = []
    for name in asked.models:
        artifacts = {
            engine: compiled(
                asked.folder / f"{name}-{engine}", MODELS[name], engine, asked.budget,
                dynamic=OPEN, precision="int8", calibration=calibration,
            )
            for engine in (("tvm",) if asked.only == "single" else ("tvm", "ort", "openvino"))
        }  # fmt: skip
        if asked.only != "single":
            verdicts += [against_peers(name, artifacts, precision, asked) for precision in ("fp32", "int8")]
        if asked.only != "peers":
            verdicts += [against_one_size(name, artifacts["tvm"], size, asked) for size in SINGLE_SIZES]
    sys.exit(int(not all(verdicts)))


if __name__ == "__main__":
    main()
