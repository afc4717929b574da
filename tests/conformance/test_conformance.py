"""The checks of `accelc doctor --full`, on every provider of every target. With the hardware: pytest --target T"""

import pytest

from accelc.conformance import checks
from conformance.rig import Rig

APART = (checks.unusual_inputs, checks.artifact)


@pytest.mark.parametrize("name", [name for name, check in checks.CHECKS.items() if check not in APART])
def test_a_route_passes(rig, name):
    if name == "graph capture" and rig.is_under_wine:
        pytest.xfail("Wine gives Python's allocator another device than the session's.")
    try:
        checks.CHECKS[name](rig)
    except checks.NotApplicableError as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("place", [0, -1], ids=["first route", "last route"])
def test_a_compiled_artifact_loads_on_its_device(target, look_for, place, tmp_path):
    checks.artifact(Rig(look_for(target).working[place], tmp_path))
