from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from accelc.conformance import rig
from accelc.engines.guarding import guard
from accelc.engines.registry import engines, rewrite
from accelc.graph.store import save_graph
from accelc.runtime.errors import AccelcError
from accelc.runtime.functions import Guarded
from accelc.runtime.runner import Plan
from accelc.support.files import File
from conformance import in_worker

WINES_REFUSAL = "80004005"
"""What Wine's Direct3D answers to the shader of a lone Add, Sub, Mul or Div."""
_HELPERS = {"conformance/in_worker.py": File.at(Path(in_worker.__file__))}


class Rig(rig.Rig):
    """Also sends the tests' own helpers to its workers, and allows for Wine."""

    @property
    def is_under_wine(self):
        return self.route.provider == "dml" and self.route.device.name.startswith("llvmpipe")

    def candidate(self, case, **settings):
        return replace(self.space(case).default, settings=settings)

    def directml_placement(self, graph):
        with self.route.interpreter.start(600) as worker:
            worker.put(graph.files | _HELPERS)
            return worker.call(in_worker.directml_placement, graph.name)

    def start(self, plan, files):
        return super().start(plan, files | _HELPERS)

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
