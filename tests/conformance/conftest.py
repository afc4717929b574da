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


def parametrize_routes(metafunc, fixture, names, but=None):
    routes = [
        (name, route)
        for name in names
        for route in parse_target(name)[0].routes
        if route.provider != but and (not route.systems or sys.platform in route.systems)
    ]
    ids = [f"{name}-{route.engine}-{route.provider}" for name, route in routes]
    if fixture == "any_rig":  # which is built once for all the tests that one process runs
        groups = map(pytest.mark.xdist_group, ids)
        routes = [pytest.param(route, marks=group) for route, group in zip(routes, groups, strict=True)]
    metafunc.parametrize(fixture, routes, ids=ids, indirect=True)


def pytest_generate_tests(metafunc):
    asked = metafunc.config.getoption("--target")
    # Wine is slow, and refuses many shaders. test_directml.py compiles there.
    without_wine = asked or [name for name in WITHOUT_A_GPU if name != "dml"]
    if "rig" in metafunc.fixturenames:  # TVM's kernels for the CPU have a suite of their own for these
        parametrize_routes(metafunc, "rig", asked or WITHOUT_A_GPU, but="llvm")
    elif "any_rig" in metafunc.fixturenames:
        parametrize_routes(metafunc, "any_rig", without_wine)
    elif "target" in metafunc.fixturenames:
        metafunc.parametrize("target", without_wine, indirect=True)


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


def surveyed(look_for, name, declared):
    (route,) = (route for route in look_for(name).routes if route.key == declared.key)
    if route.reason:
        pytest.skip(route.reason)
    return route


@pytest.fixture
def rig(request, look_for, tmp_path):
    return Rig(surveyed(look_for, *request.param), tmp_path)


@pytest.fixture(scope="module")
def any_rig(request, look_for, tmp_path_factory):
    return Rig(surveyed(look_for, *request.param), tmp_path_factory.mktemp("rig"))
