"""Finds out what works on this machine, by computing on each device, and why the rest does not."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from accelc.engines.base import Route
from accelc.engines.compiling import default_plan
from accelc.engines.registry import engines
from accelc.runtime.devices import Device
from accelc.runtime.errors import AccelcError, CheckError
from accelc.runtime.runners.ort_builds import installed_builds
from accelc.support.files import File
from accelc.support.packages import has_no_wheel, how_to_get, is_installed
from accelc.targets.environments import interpreters_for
from accelc.targets.registry import CPU, Target, all_targets
from accelc.targets.survey import explore
from accelc.workers.interpreter import THIS_PYTHON, Interpreter
from accelc.workers.runner import RemoteRunner
from accelc.workers.worker import Worker

# With a convolution, since providers load cuDNN and MIOpen's kernels only when they meet one.
_MODEL = """
    <ir_version: 8, opset_import: ["": 17]>
    check (float[1, 4, 8, 8] image, float[4, 4, 3, 3] kernel, float[6, 6] matrix) => (float[1, 4, 6, 6] y) {
        features = Conv(image, kernel)
        y = MatMul(features, matrix)
    }
"""
_SHAPES = {"image": (1, 4, 8, 8), "kernel": (4, 4, 3, 3), "matrix": (6, 6)}
_TIMEOUT = 120.0
_NEEDED_FOR = {
    "tvm": "compiling accelc's own kernels",
    "openvino": "the openvino engine",
    "onnxruntime_ep_webgpu": "ONNX Runtime on webgpu",
    "torch": "compiling PyTorch models",
    "tensorflow": "compiling Keras and TensorFlow models",
    "clevercsv": "reading CSV files",
    "soxr": "reading sound",
}


@dataclass(frozen=True)
class RouteReport:
    """How one route did on one device, or why it has none."""

    engine: str
    provider: str
    device: Device | None = None
    python: str | None = None
    """The vendor environment that it runs in, if any."""
    computed: bool = False
    """Whether it gave the right result. An engine that must compile first for the CPU is only looked for."""
    reason: str | None = None
    hint: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    target: str
    findings: list[RouteReport]
    """Those that found a device come first."""
    absence: str | None = None
    """Why this machine cannot have a real device of the kind."""

    @property
    def working(self) -> RouteReport | None:
        return next((finding for finding in self.findings if finding.computed), None)

    @property
    def cause(self) -> RouteReport:
        return next(finding for finding in self.findings if finding.reason)


@dataclass(frozen=True)
class Clash:
    python: str
    reason: str
    hint: str


@dataclass(frozen=True)
class Omission:
    module: str
    needed_for: str
    hint: str


@dataclass(frozen=True)
class Checkup:
    targets: list[Diagnosis]
    clashes: list[Clash]
    omissions: list[Omission] = field(default_factory=list)


def examine(targets: tuple[Target, ...] = ()) -> Checkup:
    targets = targets or all_targets()
    with tempfile.TemporaryDirectory(prefix="accelc-") as folder, ThreadPoolExecutor() as pool:
        path = Path(folder, "check.onnx")
        onnx.save(onnx.parser.parse_model(_MODEL), path)
        diagnoses = pool.map(lambda target: _diagnose(target, File.at(path)), targets)
        clashes = pool.map(_clash_in, _interpreters(targets))
        return Checkup(list(diagnoses), [clash for clash in clashes if clash], _omissions())


def _omissions() -> list[Omission]:
    """TensorFlow is an extra, so its absence is news only where it cannot be had."""
    return [
        Omission(module, needed_for, how_to_get(module))
        for module, needed_for in _NEEDED_FOR.items()
        if not is_installed(module) and (module != "tensorflow" or has_no_wheel(module))
    ]


def _diagnose(target: Target, model: File) -> Diagnosis:
    routes = [route for found in explore(target) for route in found if not route.is_foreign]
    findings = [_compute(target, route, model) for route in sorted(routes, key=lambda route: bool(route.reason))]
    return Diagnosis(target.name, findings, target.absence())


def _compute(target: Target, route: Route, model: File) -> RouteReport:
    engine, provider, device = route.engine, route.provider, route.device
    if route.reason:
        return RouteReport(engine, provider, reason=route.reason, hint=route.hint)
    python = route.interpreter.name if route.interpreter.command else None
    if engine == "tvm" and not is_installed("tvm"):  # its kernels run without it, so the survey does not ask
        return RouteReport(engine, provider, device, reason="TVM is not installed, so nothing can be compiled for it.")
    if target is CPU and engines()[engine].space(route, {}).compiler:
        return RouteReport(engine, provider, device, python)
    random = np.random.default_rng(0)
    feeds = {name: random.standard_normal(shape, np.float32) for name, shape in _SHAPES.items()}
    windows = np.lib.stride_tricks.sliding_window_view(feeds["image"][0], (4, 3, 3))[0]
    expected = np.einsum("hwcij,ocij->ohw", windows, feeds["kernel"]) @ feeds["matrix"]
    try:
        with RemoteRunner(*default_plan(route, model, _TIMEOUT), route.interpreter, _TIMEOUT) as runner:
            if not np.allclose(runner.run(feeds)["y"], expected, rtol=1e-3, atol=1e-3):
                raise CheckError("It gets a small convolution and product wrong.", "Another driver version may help.")
            if left := runner.cpu_nodes():
                raise CheckError(f"It leaves {' and '.join(left)} on the CPU.")
    except AccelcError as error:
        hint = " ".join(filter(None, [error.hint, target.advice()])) or None
        return RouteReport(engine, provider, device, python, reason=error.message, hint=hint)
    return RouteReport(engine, provider, device, python, computed=True)


def _interpreters(targets: tuple[Target, ...]) -> list[Interpreter]:
    found = {THIS_PYTHON.name: THIS_PYTHON}
    for target in targets:
        for route in target.routes:
            with suppress(AccelcError):  # the target's own finding tells of it
                found |= {item.name: item for item in interpreters_for(target.name, route.provider)}
    return list(found.values())


def _clash_in(interpreter: Interpreter) -> Clash | None:
    try:
        with Worker(interpreter, _TIMEOUT) as worker:
            builds = worker.call(installed_builds)
    except AccelcError:  # the target's own finding tells of it
        return None
    if len(builds) < 2:
        return None
    python = interpreter.name if interpreter.command else sys.executable
    vendor = next(name for name in builds if name != "onnxruntime")
    keep = vendor if interpreter.command else "onnxruntime"
    repair = f'"{python}" -m pip uninstall -y {" ".join(builds)}, then "{python}" -m pip install {keep}'
    return Clash(
        python,
        f"{' and '.join(builds)} are installed in {interpreter.name}, and have overwritten each other's files.",
        f"Run {repair}. `accelc setup` gives each vendor's build an environment of its own.",
    )
