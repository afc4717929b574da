"""Compiles an ONNX file and runs it on a file of samples, with the command line alone."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx


def accelc(arguments: str) -> None:
    print(f"$ accelc {arguments}", flush=True)
    subprocess.run([sys.executable, "-m", "accelc", *arguments.split()], check=True)


# Any ONNX file will do. This one is written here, so that nothing has to be downloaded.
MODEL = """
    <ir_version: 10, opset_import: ["": 20]>
    softmax_regression (float[batch, 4] x) => (float[batch, 3] probabilities)
    <float[4, 3] weight = {1, 0, -1, 0, 2, 0, -1, 0, 1, 0.5, 0.5, 0}>
    {
        scores = MatMul(x, weight)
        probabilities = Softmax(scores)
    }
"""
Path("artifacts").mkdir(exist_ok=True)
onnx.save(onnx.parser.parse_model(MODEL), "artifacts/regression.onnx")
np.savez("artifacts/rows.npz", x=np.random.default_rng(0).standard_normal((5, 4), np.float32))

# --batch fixes the file's dynamic axis. A budget of 0 skips the search for the fastest kernels.
accelc("compile artifacts/regression.onnx --target cpu --batch 2 --engine tvm --budget 0")

# `run` cuts the five rows into the batches of two that the artifact takes.
accelc("run artifacts/regression --inputs artifacts/rows.npz -o artifacts/probabilities.npz")
print(np.load("artifacts/probabilities.npz")["probabilities"].round(2))
