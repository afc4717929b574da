"""Turns candidates into the files that a runner loads."""

import math
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from accelc import __version__
from accelc.engines.base import WHOLE, Candidate, Compiler, KernelRecord, Share
from accelc.graph.rewrites import rewrite
from accelc.graph.store import Graph
from accelc.runtime.runner import Plan
from accelc.support.files import File, short_hash
from accelc.tuning import build_cache
from accelc.tuning.lanes import Lane
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.workers import compiler as remote
from accelc.workers.connection import Connection
from accelc.workers.worker import Worker


@dataclass(frozen=True)
class Build:
    candidate: Candidate
    graph: Graph
    products: dict[str, File] = field(default_factory=dict)
    """Native code, packed weights and caches, by role."""
    compiled: bool = False
    """Whether the products take the graph's place when it runs."""

    def layout(self, folder: str = "built", device_index: int = 0) -> tuple[Plan, dict[str, File]]:
        """The plan that runs this build with its products under `folder`, and the files that the plan needs."""
        # Named by content, so that a new build never overwrites the files of the one that it replaces.
        edition = short_hash(repr(sorted(file.sha256 for file in self.products.values())))[:8]
        names = {role: f"{folder}/{edition}/{file.path.name}" for role, file in self.products.items()}
        files = {} if self.compiled else self.graph.files
        files |= {names[role]: file for role, file in self.products.items()}
        engine, provider, settings = self.candidate.engine, self.candidate.provider, self.candidate.settings
        return Plan(engine, provider, self.graph.name, device_index, settings, names, tuple(files)), files


class Builder:
    """Builds variants of one canonical graph in `workspace`, each at most once, in workers.

    A rewrite that names one of the `others` starts from that graph instead.
    """

    def __init__(
        self, canonical: Graph, workspace: Path, logs: Logs, options: TuningOptions, others: Mapping[str, Graph] = {}
    ) -> None:
        self._workspace = workspace
        self._logs = logs
        self._options = options
        self._graphs: dict[tuple[str, ...], Graph] = {(): canonical} | {(name,): others[name] for name in others}
        self._others = others
        self._rewriting = threading.Lock()
        self._products: dict[str, dict[str, File]] = {}

    def graph(self, rewrites: tuple[str, ...], not_after: float = math.inf) -> Graph:
        rewrites = tuple(sorted(rewrites, key=lambda name: name not in self._others))
        with self._rewriting:
            if rewrites not in self._graphs:
                done = max((made for made in self._graphs if rewrites[: len(made)] == made), key=len)
                with Worker(timeout=self._options.trial_timeout, not_after=not_after) as worker:
                    graph = worker.call(rewrite, self._graphs[done], rewrites[len(done) :], self._workspace)
                self._graphs[rewrites] = graph
            return self._graphs[rewrites]

    def build(self, lane: Lane, candidate: Candidate, not_after: float = math.inf) -> Build:
        graph = self.graph(candidate.rewrites, not_after)
        key = self._key(lane, candidate)
        if key not in self._products and not self._options.fresh and (cached := build_cache.fetch(key)):
            self._products[key] = cached
        if lane.space.compiler and key not in self._products:
            with lane.backend.interpreter.start(self._options.trial_timeout, not_after) as worker:
                self._compile(worker, lane, lane.space.compiler, candidate)
        return Build(candidate, graph, self._products.get(key, {}), compiled=lane.space.compiler is not None)

    def search_kernels(
        self,
        lane: Lane,
        compiler: Compiler,
        until: float,
        not_after: float,
        share: Share,
        on_record: Callable[[], None],
    ) -> None:
        """Logs each measurement as it arrives. A search of all the kernels goes on to build the lane's default."""
        candidate, kind = lane.space.default, compiler.kind_of(lane.backend.device)
        graph = self.graph(candidate.rewrites, not_after)

        def log(record: KernelRecord) -> None:
            self._logs.add_kernel(kind, record)
            on_record()

        with lane.backend.interpreter.start(self._options.trial_timeout, not_after) as worker:
            worker.put(graph.files)
            seconds = max(0.0, until - time.monotonic())
            worker.timeout += seconds
            worker.stream(log, remote.search, compiler, graph.name, candidate, self._logs.kernels(kind), seconds, share)
            if share == WHOLE:
                worker.timeout = self._options.trial_timeout
                self._compile(worker, lane, compiler, candidate)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._workspace))

    def keep(self, lane: Lane, candidate: Candidate, products: dict[str, File]) -> None:
        key = self._key(lane, candidate)
        self._products[key] = products
        build_cache.store(key, products)

    def forget(self, lane: Lane, candidate: Candidate) -> None:
        """Drops products that turned out not to work."""
        key = self._key(lane, candidate)
        self._products.pop(key, None)
        build_cache.forget(key)

    def _compile(self, worker: Connection, lane: Lane, compiler: Compiler, candidate: Candidate) -> None:
        graph, folder = self.graph(candidate.rewrites), self.new_folder()
        worker.put(graph.files)
        names = worker.call(remote.build, compiler, graph.name, candidate, self._known_kernels(lane))
        self.keep(lane, candidate, {role: worker.get(name, folder / Path(name).name) for role, name in names.items()})

    def _known_kernels(self, lane: Lane) -> list[KernelRecord]:
        compiler = lane.space.compiler
        return self._logs.kernels(compiler.kind_of(lane.backend.device)) if compiler else []

    def _key(self, lane: Lane, candidate: Candidate) -> str:
        graph, device, compiler = self.graph(candidate.rewrites), lane.backend.device, lane.space.compiler
        kind = compiler and compiler.kind_of(device)
        return short_hash(repr((__version__, graph.file.sha256, candidate, device, kind, self._known_kernels(lane))))
