"""Loads graphs on one route, as the tuner does."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from accelc.conformance.cases import Case
from accelc.engines.base import Candidate, Route, Space
from accelc.engines.compiling import compile_in
from accelc.engines.guarding import guard
from accelc.engines.registry import engines, rewrite
from accelc.graph.store import Graph, save_graph
from accelc.runtime.runner import Plan
from accelc.support.files import File, Files
from accelc.workers.runner import RemoteRunner
from accelc.workers.worker import DEFAULT_TIMEOUT

Caches = Mapping[str, File]


@dataclass(frozen=True)
class Rig:
    route: Route
    folder: Path
    timeout: float = DEFAULT_TIMEOUT
    not_after: float = math.inf
    """As a worker has them."""

    def graph(self, case: Case | Graph) -> Graph:
        return case if isinstance(case, Graph) else save_graph(case.model(), self.folder)

    def space(self, case: Case | Graph) -> Space:
        return engines()[self.route.engine].space(self.route, self.graph(case).operators)

    def build(
        self, case: Case | Graph, candidate: Candidate | None = None, caches: Caches | None = None
    ) -> tuple[Plan, Files]:
        space = self.space(graph := self.graph(case))
        candidate = candidate or space.default
        graph = rewrite(graph, candidate.rewrites, self.folder)
        if space.compiler:
            with self.route.interpreter.start(self.timeout, self.not_after) as worker:
                worker.put(graph.files)
                folder = Path(mkdtemp(dir=self.folder))
                caches, _ = compile_in(worker, space.compiler, graph.name, candidate, (), folder)
        files = {**graph.files, **guard(graph, candidate, self.folder)}
        files |= {file.path.name: file for file in (caches or {}).values()}
        roles = {role: file.path.name for role, file in (caches or {}).items()}
        index = self.route.device.index
        plan = Plan(candidate.engine, candidate.provider, graph.name, index, candidate.settings, roles, tuple(files))
        return plan, files

    def start(self, plan: Plan, files: Files) -> RemoteRunner:
        return RemoteRunner(plan, files, self.route.interpreter, self.timeout, self.not_after)

    @contextmanager
    def load(
        self, case: Case | Graph, candidate: Candidate | None = None, caches: Caches | None = None
    ) -> Iterator[RemoteRunner]:
        with self.start(*self.build(case, candidate, caches)) as runner:
            yield runner
