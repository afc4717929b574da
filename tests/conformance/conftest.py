import os
import sys
from functools import cache

import pytest

from accelc.targets.environments import interpreters_for, register
from accelc.targets.registry import parse_target
from accelc.targets.survey import survey
from conformance.rig import Rig
from target_options import DEVICES, missing

WITHOUT_A_GPU = ("cpu", "dml", "webgpu", "opencl")


def is_covered(route):
    """TVM's kernels for the CPU have a suite of their own."""
    return route.provider != "llvm" and (not route.systems or sys.platform in route.systems)


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("--target") or WITHOUT_A_GPU
    if "rig" in metafunc.fixturenames:
        routes = [(name, route) for name in names for route in parse_target(name)[0].routes if is_covered(route)]
        ids = [f"{name}-{route.engine}-{route.provider}" for name, route in routes]
        metafunc.parametrize("rig", routes, ids=ids, indirect=True)
    elif "target" in metafunc.fixturenames:
        if not metafunc.config.getoption("--target"):
            names = [name for name in names if name != "dml"]  # slow under Wine, where test_directml.py does the same
        metafunc.parametrize("target", names, indirect=True)


@pytest.fixture(scope="module")
def look_for(request, tmp_path_factory):
    """Surveys a target once. One that was asked for by name must be there."""
    is_asked_for = bool(request.config.getoption("--target"))

    @cache
    def look(name):
        found = survey(*parse_target(name))
        if not found.working:
            reason = f"{name} is not available. {found.failing[0].reason}"
            if is_asked_for:
                pytest.fail(f"{reason} {found.failing[0].hint or ''}", pytrace=False)
            missing(reason)
        return found

    with pytest.MonkeyPatch.context() as patch:
        if DEVICES in os.environ and not (is_asked_for and interpreters_for("dml", "dml")):
            patch.setenv("ACCELC_HOME", str(tmp_path_factory.mktemp("home")))
            register("dml", "dml", request.getfixturevalue("windows_python"))
        yield look


@pytest.fixture
def target(request, look_for):
    look_for(request.param)
    return request.param


@pytest.fixture
def rig(request, look_for, tmp_path):
    name, route = request.param
    found = look_for(name)
    (route,) = (surveyed for surveyed in found.routes if surveyed.key == route.key)
    if route.reason:
        pytest.skip(route.reason)
    return Rig(route, tmp_path)
