"""Tunes a graph that `torch.compile` has captured, keeps the result in the cache, and loads it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import FileLock

from accelc import __version__
from accelc.api.compile import tune_into
from accelc.graph.store import open_graph
from accelc.runtime.errors import CheckError, InputError
from accelc.runtime.files import read_samples, read_weights
from accelc.runtime.functions import only
from accelc.runtime.manifest import Manifest, ModelInfo, Variant, read_manifest, verify_files
from accelc.runtime.ranking import ranked
from accelc.runtime.training.check import judge
from accelc.runtime.training.passes import BACKWARD, FORWARD, GRADIENT, Half, Passes, observed
from accelc.sources.host import HostHandle, InProcess
from accelc.support import progress
from accelc.support.cache import Cache
from accelc.support.files import files_in, short_hash
from accelc.targets.survey import Survey
from accelc.training.frameworks.torch_graphs import CapturedGraph
from accelc.tuning.options import TuningOptions
from accelc.tuning.sites import Site
from accelc.workers.runner import in_scratch_folder

_REVISION = 1  # raise it when a change makes another export of the same graph
_CHECKED = "checked"


@dataclass(frozen=True)
class LoadedPasses:
    passes: HostHandle[Passes]
    variant: Variant
    read_by_backward: frozenset[str]


@dataclass(frozen=True)
class _Checked:
    """That the two passes, run apart, gave PyTorch's results."""

    error: float


def load_passes(graph: CapturedGraph, surveys: Sequence[Survey], options: TuningOptions) -> LoadedPasses:
    """Another device, driver or engine has its own place in the cache, so what is found there needs no check."""
    devices = [(route.key, route.device) for found in surveys for route in found.working]
    choices = replace(options, logs=Path(), fresh=False)
    cache = Cache("passes", short_hash(repr((_REVISION, __version__, graph.fingerprint, devices, choices))))
    folder = cache.folder / "artifact"
    with FileLock(cache.folder / "lock"):  # the ranks of a distributed run may all want it
        if not options.fresh and cache.find(_CHECKED, _Checked):
            try:
                return _loaded(folder, read_manifest(folder), surveys, options)
            except InputError as error:
                progress.step(f"The cache is damaged, and the graph is tuned again. {error.message}")
        cache.forget(_CHECKED)
        manifest = _tuned(graph, folder, surveys, options)
        loaded = _loaded(folder, manifest, surveys, options)
        cache.add(_CHECKED, _Checked(_error_of(loaded, folder, manifest)), {})
        return loaded


def _tuned(graph: CapturedGraph, folder: Path, surveys: Sequence[Survey], options: TuningOptions) -> Manifest:
    with TemporaryDirectory(prefix="accelc-") as workspace:
        progress.step("Exporting a captured graph, and checking it against PyTorch")
        export = graph.export(Path(workspace), options.tolerance)
        targets = " and ".join(found.target.name for found in surveys)
        progress.logger.warning(f"accelc is tuning a graph for {targets}. The next start will find it in the cache.")
        model = ModelInfo("torch.compile", "PyTorch", torch.__version__, graph.fingerprint)
        return tune_into(folder, model, [export], surveys, Site(), options).manifest


def _loaded(folder: Path, manifest: Manifest, surveys: Sequence[Survey], options: TuningOptions) -> LoadedPasses:
    ((variant, *_), *_) = ranked(manifest.variants)
    routes = (route for found in surveys for route in found.working if route.target == variant.target)
    route = next(route for route in routes if route.key == (variant.engine, variant.provider))
    plans = [variant.functions[name][0] for name in (FORWARD, BACKWARD) if name in variant.functions] or [
        variant.plan()
    ]
    needs = {name for plan in plans for name in plan.needs}
    verify_files(folder, manifest, {*needs, *(plan.graph for plan in plans)})
    halves = [
        Half(replace(plan, device_index=route.device.index), frozenset(str(value.name) for value in graph.inputs))
        for plan in plans
        for graph in [open_graph(folder / plan.graph).load().graph]
    ]
    passes: HostHandle[Passes]
    if route.interpreter.command:  # a vendor's environment
        worker = route.interpreter.start(options.trial_timeout, float("inf"))
        worker.put(files_in(folder, manifest, needs))
        passes = worker.keep(in_scratch_folder, Passes, *halves)
    else:
        passes = InProcess(Passes(folder, *halves))
    return LoadedPasses(passes, variant, halves[-1].inputs)


def _error_of(loaded: LoadedPasses, folder: Path, manifest: Manifest) -> float:
    (export,) = manifest.exports
    (sample,), weights = read_samples(folder / export.samples), read_weights(folder / str(export.state))
    results = loaded.passes.call(Passes.forward, weights, sample.inputs, 0)
    if BACKWARD in loaded.variant.functions:
        seeds = only(sample.inputs, [name for name in sample.inputs if name.startswith(GRADIENT)])
        results |= loaded.passes.call(Passes.backward, 0, seeds, True)
    if (verdict := judge([observed(results)], [sample], loaded.variant.tolerance)).problem:
        raise CheckError(f"With its two passes run apart, {verdict.problem.removeprefix('in step 1, ')}.")
    return verdict.error
