"""Runs the machine code for Radeons. Optional: set ACCELC_TEST_TINYGRAD to a checkout of tinygrad's repository."""

import os
import sys
from pathlib import Path

import pytest

from accelc.runtime.launchers import LAUNCHERS
from generative_models import check_on_kernels, compiled, decoder
from gpu import test_imported
from gpu.radeon_emulator import FAMILIES, EmulatedRadeon
from gpu.small_graphs import SMALL_GRAPHS, UNIT_GRAPHS, check_on_matrix_unit
from workshops import GpuWorkshop

CHECKOUT = "ACCELC_TEST_TINYGRAD"

pytestmark = pytest.mark.skipif(CHECKOUT not in os.environ, reason=f"{CHECKOUT} names no checkout of tinygrad.")
on_rdna = pytest.mark.parametrize("workshop", ["gfx1100", "gfx1201"], indirect=True)


@pytest.fixture(scope="module")
def emulator():
    """The checkout's packages take the places of the installed tinygrad, and of Python's own `test`."""

    def take_modules():
        names = [name for name in sys.modules if name.partition(".")[0] in ("tinygrad", "test")]
        return {name: sys.modules.pop(name) for name in names}

    checkout = Path(os.environ[CHECKOUT])
    assert (checkout / "test/mockgpu/amd/emu.py").is_file(), f"{checkout} has no emulator."
    installed = take_modules()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(checkout)
        patch.setitem(LAUNCHERS, "emulator", f"{EmulatedRadeon.__module__}:{EmulatedRadeon.__name__}")
        yield
    take_modules()
    sys.modules.update(installed)


@pytest.fixture(params=FAMILIES)
def workshop(request, emulator, tmp_path):
    return GpuWorkshop(tmp_path, provider="emulator", architecture=request.param)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", SMALL_GRAPHS)
def test_every_template_runs_right(workshop, name, dtype):
    SMALL_GRAPHS[name].check(workshop, dtype=dtype)


@on_rdna
@pytest.mark.parametrize("name", UNIT_GRAPHS)
def test_wmma_multiplies_right(workshop, name):
    check_on_matrix_unit(name, workshop)


@pytest.mark.filterwarnings("ignore:overflow")
@on_rdna
@pytest.mark.parametrize("name", test_imported.CASES)
def test_the_operators_from_relax_run_right(workshop, name):
    test_imported.test_operators_match_the_reference(workshop, name)


@pytest.mark.filterwarnings("ignore::accelc.AccelcWarning")
@pytest.mark.parametrize("workshop", ["gfx1100"], indirect=True)
def test_a_decoder_runs_right(workshop):
    artifact = compiled(decoder(num_hidden_layers=1), workshop.folder, precision="w4", context=8)
    for precision in ("fp32", "w4"):
        check_on_kernels(workshop, artifact, precision)


@on_rdna
def test_functions_are_accurate_without_a_library(workshop):
    test_imported.test_functions_are_accurate_for_any_argument(workshop)
