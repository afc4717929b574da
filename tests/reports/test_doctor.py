"""What `doctor` prints, on made-up machines."""

import pytest

from accelc.runtime.devices import Device
from accelc.targets.doctor import Checkup, Clash, Diagnosis, RouteReport


def finding(provider, device=None, reason=None, hint=None):
    return RouteReport("ort", provider, device=device, computed=reason is None, reason=reason, hint=hint)


NO_NVIDIA = "This machine has no NVIDIA GPU."
CUDA = Diagnosis("cuda", [finding("cuda", None, f"{NO_NVIDIA} No libcuda.", "Install a driver.")], NO_NVIDIA)
CPU = Diagnosis("cpu", [finding("cpu", Device("Ryzen [red]"))])
WEBGPU = Diagnosis("webgpu", [finding("webgpu", Device("llvmpipe", software=True))], "This machine has no GPU.")


@pytest.fixture
def doctor(invoke, monkeypatch):
    def doctor(diagnoses, *options, clashes=()):
        monkeypatch.setattr("accelc.targets.doctor.examine", lambda: Checkup(diagnoses, list(clashes)))
        return [line.strip() for line in invoke("doctor", *options).stdout.splitlines() if line]

    return doctor


def test_what_works_comes_first_an_absent_gpu_has_one_line_and_a_verdict_ends_it(doctor):
    lines = doctor([CUDA, CPU, WEBGPU])
    assert lines[:2] == ["Works here", "cpu: Ryzen [red]"]
    *_, absent, verdict, _, command = lines
    assert absent == f"cuda: {NO_NVIDIA}"
    assert verdict.startswith("Verdict: accelc is ready to compile for cpu. Software adapters (webgpu)")
    assert verdict.endswith("Nothing needs mending.")
    assert command == "accelc compile mlp"


def test_verbose_says_why_an_absent_gpu_cannot_run(doctor):
    assert {"ort/cuda: No libcuda.", "Install a driver."} < set(doctor([CUDA, CPU], "--verbose"))


@pytest.mark.parametrize("device", [None, Device("Radeon")], ids=["without its software", "computing wrongly"])
def test_a_gpu_that_is_here_and_fails_keeps_its_reason_and_remedy(doctor, device):
    lines = doctor([CPU, Diagnosis("rocm", [finding("rocm", device, "It is broken.", "Run: accelc setup rocm")])])
    name, reason, remedy, verdict = lines[lines.index("Does not work") + 1 :][:4]
    assert (name, remedy) == ("rocm: unavailable", "Run: accelc setup rocm")
    assert reason == f"ort/rocm: {'Fails (rocm:0, Radeon). ' if device else ''}It is broken."
    assert verdict.endswith("To mend, as told above: rocm.")


def test_where_nothing_real_works_the_verdict_says_so(doctor):
    lines = doctor([WEBGPU], clashes=[Clash("python", "Two builds.", "Uninstall both.")])
    assert lines[-3:-1] == ["Clash: Two builds.", "Uninstall both."]
    assert lines[-1].startswith("Verdict: No real device works.")
    assert lines[-1].endswith("the clash of packages.")
