"""The most that a device does in practice, which every other rate is a share of."""

import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from accelc.engines.base import Route
from accelc.engines.compiling import default_plan
from accelc.engines.registry import engines
from accelc.measure.rounds import rounded
from accelc.runtime.errors import AccelcError, AccelcWarning, CheckError
from accelc.runtime.runner import Plan, runner_class
from accelc.support import progress
from accelc.support.files import File
from accelc.support.timing import time_calls
from accelc.workers.server import scratch_folder

_MATRICES = 4
_FEWEST_CALLS = 3
_SECONDS_FOR_EACH = 0.4
_LONG_ENOUGH_SECONDS = 0.03
_SQUARES = (512, 1024, 2048, 4096)
_STREAMED = 4096
"""The side of matrices that, together, overflow every cache."""


@dataclass(frozen=True)
class Peak:
    gflops: float
    """In fp32."""
    gigabytes_per_second: float


def peak_of(routes: Sequence[Route], timeout: float) -> Peak | None:
    """By the first of the routes that reach a device, and on a GPU by accelc's own kernels too, which may be faster.

    None for a software adapter, whose peak would say nothing, and with a warning if it cannot be measured.
    """
    first, *others = routes
    if first.device.software:
        return None
    progress.step(f"Measuring the peak of {first.device.label}")
    peaks, problems = [], []
    for route in (first, *(route for route in others if engines()[route.engine].routes_for_code_of(route))):
        try:
            peaks.append(measure_peak(route, timeout))
        except AccelcError as error:
            problems.append(error.message)
    if not peaks:
        warnings.warn(f"The peak of {first.device.label} cannot be measured. {problems[0]}", AccelcWarning, 2)
        return None
    return Peak(max(peak.gflops for peak in peaks), max(peak.gigabytes_per_second for peak in peaks))


def measure_peak(route: Route, timeout: float) -> Peak:
    """The fastest of several calls: products of square matrices for arithmetic, and of a row by them for bandwidth.

    The operands stay on the device.
    """
    with TemporaryDirectory(prefix="accelc-") as folder, route.interpreter.start(timeout) as worker:

        def seconds(rows: int, side: int) -> float:
            graph = _save_products(Path(folder, f"products-{rows}-{side}.onnx"), rows, side)
            plan, files = default_plan(route, graph, timeout)
            worker.put(files)
            return worker.call(_fastest_call, plan, rows, side, _SECONDS_FOR_EACH)

        def rates() -> Iterator[float]:
            for side in _SQUARES:
                taken = seconds(side, side)
                yield 2 * _MATRICES * side**3 / taken
                if taken > _LONG_ENOUGH_SECONDS:  # the cost of a call no longer matters
                    return

        return Peak(_giga(max(rates())), _giga(4 * _MATRICES * _STREAMED**2 / seconds(1, _STREAMED)))


def _save_products(path: Path, rows: int, side: int) -> File:
    """Only MatMul, which every provider has. The last product sums the rows, so that little is read back."""
    import onnx  # workers import this module, and may lack it

    matrices = ", ".join(f"float[{side}, {side}] m{number}" for number in range(_MATRICES))
    products = " ".join(f"x{number + 1} = MatMul(x{number}, m{number})" for number in range(_MATRICES))
    text = f"""
        <ir_version: 8, opset_import: ["": 17]>
        products (float[1, {rows}] ones, float[{rows}, {side}] x0, {matrices}) => (float[1, {side}] sums)
        {{ {products} sums = MatMul(ones, x{_MATRICES}) }}
    """
    onnx.save(onnx.parser.parse_model(text), path)
    return File.at(path)


def _fastest_call(plan: Plan, rows: int, side: int, seconds: float) -> float:
    """Runs in the worker."""
    random = np.random.default_rng(0)
    matrix = (random.random((side, side), np.float32) - 0.5) * np.float32((12 / side) ** 0.5)
    arrays = {"ones": np.ones((1, rows), np.float32), "x0": random.random((rows, side), np.float32)}
    expected = arrays["ones"] @ arrays["x0"]
    for number in range(_MATRICES):
        arrays[f"m{number}"] = matrix
        expected = expected @ matrix
    runner = runner_class(plan.engine, plan.provider)(scratch_folder(), plan)
    try:
        buffers = {name: runner.upload(array) for name, array in arrays.items()}
        call = partial(runner.run_on_device, buffers)
        if np.abs(runner.download(call()["sums"]) - expected).max() > 1e-2 * np.abs(expected).max():
            raise CheckError("The device gets a plain matrix product wrong.")
        times: list[float] = []
        until = time.perf_counter() + seconds
        while len(times) < _FEWEST_CALLS or time.perf_counter() < until:
            times += time_calls(lambda: runner.download(call()["sums"]), 1)
        return min(times)
    finally:
        runner.close()


def _giga(rate: float) -> float:
    return rounded(rate / 1e9)
