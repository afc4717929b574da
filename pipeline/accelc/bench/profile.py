"""Where the time of an artifact's variants goes, layer by layer, against the peak of their device."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir

from accelc.artifact.archives import artifact_folder
from accelc.artifact.exports import read_export
from accelc.engines.base import Route
from accelc.engines.kernel_times import KernelTime, NamedNodes
from accelc.engines.registry import engines
from accelc.graph.edits import MODULE, static_shape
from accelc.graph.store import open_graph
from accelc.measure.flops import graph_work, node_work, sized
from accelc.measure.kernels import time_kernels
from accelc.measure.peak import Peak, peak_of
from accelc.runtime.errors import AccelcWarning, EngineError, InputError, UnavailableError
from accelc.runtime.files import read_weights
from accelc.runtime.generation.steps import has_cache
from accelc.runtime.manifest import Manifest, Variant, read_manifest, verify_files
from accelc.support import progress
from accelc.support.files import files_in
from accelc.support.timing import BUSY, is_busy
from accelc.targets.registry import parse_target
from accelc.targets.survey import Survey, survey
from accelc.workers.worker import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Layer:
    """A node with those that its engine fused with it, or else a kernel of the engine's own."""

    name: str
    operators: tuple[str, ...]
    ms: float
    shape: tuple[int, ...] | None = None
    flops: int | None = None
    bytes: int | None = None
    """Those that its main node cannot avoid reading and writing."""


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
    surveyed = cache(_survey)
    peak = cache(lambda *device: peak_of(surveyed(*device).working, DEFAULT_TIMEOUT))
    profiles, problems = [], []
    with artifact_folder(path) as folder:
        manifest = read_manifest(folder)
        for variant in manifest.variants:
            try:
                device = variant.target, variant.tuned_on.index if variant.tuned_on else None
                route = surveyed(*device).route_of(variant)
                profiles.append(_profile(folder.absolute(), manifest, variant, route, peak(*device)))
            except (UnavailableError, EngineError) as error:
                problems.append(f"{variant.name} cannot be profiled here. {error.message}")
    if not profiles:
        raise UnavailableError("\n".join(problems), "`accelc tune ARTIFACT` tunes it for this machine.")
    for problem in problems:
        warnings.warn(problem, AccelcWarning, stacklevel=2)
    return profiles


def _survey(target: str, index: int | None) -> Survey:
    progress.step("Looking for devices")
    try:
        return survey(parse_target(target)[0], index)
    except InputError as error:  # neither the target nor the index is the user's choice
        raise UnavailableError(error.message) from error


def _profile(folder: Path, manifest: Manifest, variant: Variant, route: Route, peak: Peak | None) -> Profile:
    progress.step(f"Profiling {variant.name}")
    if is_busy():
        warnings.warn(BUSY, AccelcWarning, stacklevel=2)
    plan = variant.plan_for(route.device)
    verify_files(folder, manifest, {plan.graph, *plan.needs})
    export, graph = read_export(folder, manifest, manifest.export_of(variant)), open_graph(folder / plan.graph)
    driver, start = export.driver_in(variant.precision), read_weights(export.state.path) if export.state else {}
    feeds = {**dict(driver.state(start)), **driver.feeds(export.samples[0].inputs)}  # as the tuner timed it
    if has_cache(export.signature):  # a chunk of a prompt
        feeds = {name: np.array(array) for name, array in export.example.items()}
    with route.interpreter.start(DEFAULT_TIMEOUT) as worker:
        worker.put(files_in(folder, manifest, plan.needs))
        seconds, runs, kernels = worker.call(time_kernels, plan, feeds)
    shapes = {name: array.shape for name, array in feeds.items()}
    work = graph_work(export.graph, shapes)
    return Profile(
        variant.name, route.device.label, plan.engine, plan.provider, variant.precision,
        runs, 1e3 * seconds, work.flops if work else None, peak, route.device.software,
        launches_only=engines()[plan.engine].times_only_launches(route),
        layers=layers_of(sized(graph, shapes), kernels, plan.engine),
    )  # fmt: skip


def layers_of(model: ir.Model, kernels: Iterable[KernelTime], engine: str) -> list[Layer]:
    """In the order in which they run. The kernels that make up one node count as one layer."""
    named = NamedNodes(model.graph)
    layers: dict[object, Layer] = {}
    for number, kernel in enumerate(kernels):
        found = engines()[engine].nodes_of(kernel, named)
        nodes = sorted(set(found), key=named.positions.__getitem__)
        if not nodes:
            flops, moved = kernel.work or (None, None)
            layers[number] = Layer(kernel.names[-1], (kernel.kind or "copy",), 1e3 * kernel.seconds, None, flops, moved)
            continue
        main = found[0]
        layer, earlier = _layer(main, nodes, 1e3 * kernel.seconds), layers.get(main)
        if earlier:
            layer = replace(max(layer, earlier, key=lambda item: len(item.operators)), ms=layer.ms + earlier.ms)
        layers[main] = layer
    return list(layers.values())


def _layer(main: ir.Node, nodes: Sequence[ir.Node], ms: float) -> Layer:
    operators = (main.op_type, *(node.op_type for node in nodes if node is not main))
    name = main.metadata_props.get(MODULE) or main.name or main.outputs[0].name or ""
    layer = Layer(name, operators, ms, static_shape(nodes[-1].outputs[0]))
    if (work := node_work(main)) is None:
        return layer
    return replace(layer, flops=sum(each.flops for each in map(node_work, nodes) if each), bytes=work.bytes)
