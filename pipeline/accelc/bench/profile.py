"""Profiles the variants of an artifact that this machine can run as they were tuned."""

import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from accelc.artifact.archives import artifact_folder
from accelc.artifact.exports import read_export
from accelc.bench.layers import Layer, layers_of
from accelc.graph.store import open_graph
from accelc.measure.flops import graph_work, sized
from accelc.measure.peak import Peak, measure_peak
from accelc.runtime.errors import AccelcError, AccelcWarning, EngineError, InputError, UnavailableError
from accelc.runtime.manifest import Manifest, Variant, read_manifest, verify_files
from accelc.runtime.tensors import Array, Arrays
from accelc.runtime.training.check import TIMING_LR, batch_of
from accelc.runtime.training.checkpoints import read_weights
from accelc.runtime.training.recipe import MOMENTUM, SQUARES, WEIGHT
from accelc.runtime.training.step import filled, only
from accelc.sources.export import Export
from accelc.support import progress
from accelc.support.files import files_in
from accelc.support.timing import is_busy
from accelc.targets.base import Backend, Survey
from accelc.targets.registry import parse_target
from accelc.targets.survey import survey
from accelc.training.exports import StepExport
from accelc.workers.profilers import time_kernels
from accelc.workers.worker import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Profile:
    variant: str
    device: str
    engine: str
    provider: str
    precision: str
    runs: int
    ms: float
    """Of a whole call without the profiler, NumPy in and out."""
    flops: int | None
    peak: Peak | None
    """None for a software adapter, or if it cannot be measured."""
    software: bool
    launches_only: bool
    """Whether the layers' times are the host's, which does not wait for the device."""
    layers: list[Layer]


def profile_artifact(path: Path) -> list[Profile]:
    """Warns of each variant that cannot run here as it was tuned, and raises if that is true of them all."""
    surveyed, peak_of = cache(_survey), cache(lambda *device: _peak(surveyed(*device).backends[0]))
    profiles, problems = [], []
    with artifact_folder(path) as folder:
        manifest = read_manifest(folder)
        for variant in manifest.variants:
            try:
                if variant.tuned_on is None:
                    raise UnavailableError("It was prepared without its device.")
                device = variant.target, variant.tuned_on.index
                backend = _backend(variant, surveyed(*device))
                profiles.append(_profile(folder.absolute(), manifest, variant, backend, peak_of(*device)))
            except (UnavailableError, EngineError) as error:
                problems.append(f"{variant.name} cannot be profiled here. {error.message}")
    if not profiles:
        raise UnavailableError("\n".join(problems), "`accelc tune ARTIFACT` tunes it for this machine.")
    for problem in problems:
        warnings.warn(problem, AccelcWarning, stacklevel=2)
    return profiles


def _survey(target: str, index: int) -> Survey:
    progress.step("Looking for devices")
    try:
        return survey(parse_target(target)[0], index)
    except InputError as error:  # neither the target nor the index is the user's choice
        raise UnavailableError(error.message) from error


def _backend(variant: Variant, found: Survey) -> Backend:
    assert variant.tuned_on is not None
    route = variant.engine, variant.provider
    for backend in found.backends:
        if (backend.route.engine, backend.route.provider) == route:
            if changes := backend.device.changes_since(variant.tuned_on):
                raise UnavailableError(f"Since it was tuned: {'; '.join(changes)}.")
            return backend
    reasons = (item.reason for item in found.obstacles if (item.route.engine, item.route.provider) == route)
    raise UnavailableError(next(reasons, f"This release of accelc has no provider {variant.provider!r}."))


def _peak(backend: Backend) -> Peak | None:
    if backend.device.software:
        return None
    progress.step(f"Measuring the peak of {backend.device.label}")
    try:
        return measure_peak(backend, DEFAULT_TIMEOUT)
    except AccelcError as error:
        warnings.warn(f"The peak of {backend.device.label} cannot be measured. {error.message}", AccelcWarning, 2)
        return None


def _profile(folder: Path, manifest: Manifest, variant: Variant, backend: Backend, peak: Peak | None) -> Profile:
    progress.step(f"Profiling {variant.name}")
    if is_busy():
        message = "This machine is busy: other programs are using the processor, so times are slower and less sure."
        warnings.warn(message, AccelcWarning, stacklevel=2)
    plan = variant.plan(backend.device)
    verify_files(folder, manifest, {plan.graph, *plan.needs})
    export, graph = read_export(folder, manifest, manifest.export_of(variant)), open_graph(folder / plan.graph)
    feeds = _feeds(export)
    with backend.interpreter.start(DEFAULT_TIMEOUT) as worker:
        worker.put(files_in(folder, manifest, plan.needs))
        timings = worker.call(time_kernels, plan, feeds)
    shapes = {name: array.shape for name, array in feeds.items()}
    work = graph_work(export.graph, shapes)
    return Profile(
        variant.name, backend.device.label, plan.engine, plan.provider, variant.precision,
        timings.runs, 1e3 * timings.seconds, work.flops if work else None, peak, backend.device.software,
        launches_only=plan.engine == "ort" and variant.target != "cpu",
        layers=layers_of(sized(graph, shapes), timings.kernels, plan.engine),
    )  # fmt: skip


def _feeds(export: Export) -> Arrays:
    """The sample that the tuner timed. A training step also takes its state, as it is before the first step."""
    inputs = export.samples[0].inputs
    if not isinstance(export, StepExport):
        return dict(inputs)
    training = export.training
    state: dict[str, Array] = {}
    for name, weight in read_weights(export.weights.path).items():
        state |= {WEIGHT + name: weight} | dict.fromkeys((MOMENTUM + name, SQUARES + name), np.zeros_like(weight))
    given = filled(batch_of(inputs), training.batch) | training.recipe.hyperparameters(1, TIMING_LR)
    return only(state | given, training.step_inputs)
