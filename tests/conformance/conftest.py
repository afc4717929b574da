import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from accelc.files import File
from accelc.graph.rewrites import rewrite
from accelc.graph.store import save_graph
from accelc.runtime.errors import AccelcError
from accelc.runtime.runner import Plan
from accelc.targets.base import Backend
from accelc.targets.registry import parse_target
from accelc.targets.survey import survey
from accelc.workers.environments import interpreters_for, register
from accelc.workers.runner import RemoteRunner
from target_options import DEVICES, installed, missing

WITHOUT_A_GPU = ("cpu", "dml", "webgpu", "opencl")
# Wine's Direct3D refuses some shaders, and loses the device when Python allocates on it.
WINES_FAULTS = ("80004005", "887A0005")


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("--target") or WITHOUT_A_GPU
    if "rig" in metafunc.fixturenames:
        # TVM compiles ahead of time, and has a suite of its own.
        routes = [(name, route) for name in names for route in parse_target(name)[0].routes if route.engine != "tvm"]
        metafunc.parametrize("rig", routes, ids=[f"{name}-{route.provider}" for name, route in routes], indirect=True)
    elif "target" in metafunc.fixturenames:
        metafunc.parametrize("target", names, indirect=True)


@pytest.fixture(scope="package")
def look_for(request, tmp_path_factory):
    """Surveys a target once. One that was asked for by name must be there."""
    is_asked_for = bool(request.config.getoption("--target"))

    @cache
    def look(name):
        found = survey(*parse_target(name))
        if not found.backends:
            reason = f"{name} is not available. {found.obstacles[0].reason}"
            if is_asked_for:
                pytest.fail(f"{reason} {found.obstacles[0].hint or ''}", pytrace=False)
            missing(reason)
        return found

    with pytest.MonkeyPatch.context() as patch:
        if DEVICES in os.environ and not (is_asked_for and interpreters_for("dml", "dml")):
            patch.setenv("ACCELC_HOME", str(tmp_path_factory.mktemp("home")))
            register("dml", "dml", installed("windows/python"))
        yield look


@pytest.fixture
def target(request, look_for):
    look_for(request.param)
    return request.param


@pytest.fixture
def rig(request, look_for, tmp_path):
    name, route = request.param
    found = look_for(name)
    for obstacle in found.obstacles:
        if obstacle.route is route:
            pytest.skip(obstacle.reason)
    return Rig(next(backend for backend in found.backends if backend.route is route), tmp_path)


@dataclass(frozen=True)
class Rig:
    """Loads graphs on one backend, as the tuner does."""

    backend: Backend
    folder: Path

    @property
    def is_under_wine(self):
        return self.backend.route.provider == "dml" and self.backend.device.name.startswith("llvmpipe")

    def space(self, case):
        return self.backend.route.space(self.backend.device, save_graph(case.model(), self.folder).operators)

    @contextmanager
    def load(self, case, candidate=None, caches=None):
        candidate = candidate or self.space(case).default
        graph = rewrite(save_graph(case.model(), self.folder), candidate.rewrites, self.folder)
        files = graph.files | {file.path.name: file for file in (caches or {}).values()}
        roles = {role: file.path.name for role, file in (caches or {}).items()}
        index = self.backend.device.index
        plan = Plan(candidate.engine, candidate.provider, graph.name, index, candidate.settings, roles, tuple(files))
        files["conformance/in_worker.py"] = File.at(Path(__file__).with_name("in_worker.py"))
        try:
            with RemoteRunner(plan, files, self.backend.interpreter) as runner:
                yield runner
        except AccelcError as error:
            if self.is_under_wine and any(code in error.message for code in WINES_FAULTS):
                pytest.xfail(f"Wine's driver: {error.message}")
            raise
