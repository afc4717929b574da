from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

import pytest

from accelc.engines.base import Route
from accelc.engines.compiling import compile_in
from accelc.engines.guarding import guard
from accelc.engines.registry import engines, rewrite
from accelc.graph.store import Graph, save_graph
from accelc.runtime.errors import AccelcError
from accelc.runtime.functions import Guarded
from accelc.runtime.runner import Plan
from accelc.support.files import File
from accelc.workers.runner import RemoteRunner
from conformance import in_worker

WINES_REFUSAL = "80004005"
"""What Wine's Direct3D answers to the shader of a lone Add, Sub, Mul or Div."""
_HELPERS = {"conformance/in_worker.py": File.at(Path(in_worker.__file__))}


@dataclass(frozen=True)
class Rig:
    """Loads graphs on one route, as the tuner does."""

    route: Route
    folder: Path

    @property
    def is_under_wine(self):
        return self.route.provider == "dml" and self.route.device.name.startswith("llvmpipe")

    def graph(self, case):
        return case if isinstance(case, Graph) else save_graph(case.model(), self.folder)

    def space(self, case):
        return engines()[self.route.engine].space(self.route, self.graph(case).operators)

    def candidate(self, case, **settings):
        return replace(self.space(case).default, settings=settings)

    def directml_placement(self, graph):
        with self.route.interpreter.start(600) as worker:
            worker.put(graph.files | _HELPERS)
            return worker.call(in_worker.directml_placement, graph.name)

    def build(self, case, candidate=None, caches=None):
        """A plan, and its files."""
        candidate = candidate or self.space(case).default
        graph = rewrite(self.graph(case), candidate.rewrites, self.folder)
        if compiler := self.space(case).compiler:
            with self.route.interpreter.start(600) as worker:
                worker.put(graph.files)
                caches, _ = compile_in(worker, compiler, graph.name, candidate, (), Path(mkdtemp(dir=self.folder)))
        files = graph.files | guard(graph, candidate, self.folder)
        files |= {file.path.name: file for file in (caches or {}).values()}
        roles = {role: file.path.name for role, file in (caches or {}).items()}
        index = self.route.device.index
        plan = Plan(candidate.engine, candidate.provider, graph.name, index, candidate.settings, roles, tuple(files))
        return plan, files

    def start(self, plan, files):
        return RemoteRunner(plan, files | _HELPERS, self.route.interpreter)

    @contextmanager
    def load(self, case, candidate=None, caches=None):
        plan, files = self.build(case, candidate, caches)
        try:
            with self.start(plan, files) as runner:
                yield runner
        except AccelcError as error:
            if self.is_under_wine and WINES_REFUSAL in error.message:
                graph = rewrite(self.graph(case), (candidate or self.space(case).default).rewrites, self.folder)
                assert self.directml_placement(graph).keys() == {"DmlExecutionProvider"}
                pytest.xfail(f"Wine's driver: {error.message}")
            raise


def load_here(engine, case, folder, with_remedy=False):
    """On the CPU, in this process, for an engine without a compiler."""
    graph, route = save_graph(case.model(), folder), engines()[engine].routes[0]
    candidate = route.default
    if with_remedy:
        candidate = engines()[engine].space(route, graph.operators).remedy.applied_to(candidate)
    graph = rewrite(graph, candidate.rewrites, folder)
    needs = graph.files | guard(graph, candidate, folder)
    return Guarded(folder, Plan(engine, route.provider, graph.name, settings={"threads": 1}, needs=tuple(needs)))
