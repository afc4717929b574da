import os
from types import SimpleNamespace

import pytest

from accelc.engines.registry import engines
from accelc.runtime.devices import Device
from accelc.runtime.errors import EngineError, InputError, UnavailableError
from accelc.runtime.runners.providers import adapters
from accelc.targets import hardware, survey
from accelc.targets.registry import ROCM, TARGETS, parse_target


@pytest.mark.parametrize(
    ("text", "name", "index"),
    [
        ("cpu", "cpu", None),
        ("DirectML", "dml", None),
        (" dml:1 ", "dml", 1),
        ("HIP:0", "rocm", 0),
        ("cl", "opencl", None),
    ],
)
def test_names_ignore_case_and_take_aliases_and_an_index(text, name, index):
    target, found = parse_target(text)
    assert (target.name, found) == (name, index)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rcom", "Did you mean 'rocm'"),
        ("", "cpu"),
        ("dml:", "whole number"),
        ("dml:-1", "whole number"),
        ("dml:²", "whole"),
    ],
)
def test_bad_names_are_explained(text, words):
    with pytest.raises(InputError, match=words):
        parse_target(text)


@pytest.mark.skipif("sys.platform != 'linux'")
@pytest.mark.parametrize(
    ("word", "makers", "hint"),
    [
        ("amd", {hardware.AMD}, "On this machine, use --target rocm or --target webgpu."),
        ("gpu", {hardware.NVIDIA}, "On this machine, use --target cuda or --target webgpu."),
        ("vulkan", {hardware.INTEL}, "On this machine, use --target webgpu."),
        ("amd", set(), "This machine has no such device."),
        ("amd", {hardware.NVIDIA}, "This machine has no such device."),
    ],
)
def test_makers_and_interfaces_get_a_suggestion_that_fits_the_machine(monkeypatch, word, makers, hint):
    monkeypatch.setattr(hardware, "gpu_makers", lambda: makers)
    monkeypatch.setattr(hardware, "is_wsl", lambda: False)
    with pytest.raises(InputError) as raised:
        parse_target(word)
    assert raised.value.hint.startswith(hint)


def test_every_target_is_prepared_with_its_first_route():
    for target in TARGETS:
        route = target.routes[0]
        default = engines()[route.engine].space(route, {}).default
        assert default == route.default
        assert default.target == target.name


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.skipif("sys.platform != 'linux'")
def test_gpus_are_told_from_other_devices_on_the_bus(tmp_path):
    cards = {"radeon": ("0x1002", "0x030000"), "network": ("0x8086", "0x020000"), "console": ("0x1a03", "0x030000")}
    for name, (vendor, kind) in cards.items():
        write(tmp_path / "sys/bus/pci/devices" / name, {"vendor": f"{vendor}\n", "class": f"{kind}\n"})
    assert hardware.gpu_makers(tmp_path) == {hardware.AMD}
    write(tmp_path, {"dev/nvidiactl": ""})
    assert hardware.gpu_makers(tmp_path) == {hardware.AMD, hardware.NVIDIA}


@pytest.mark.skipif("sys.platform != 'linux'")
@pytest.mark.parametrize(
    ("driver", "maker"),
    [
        ("u0397033.inf_amd64_bf2b/B396953/amdxc64.so", hardware.AMD),
        ("iigd_dch.inf_amd64_d7/igd12umd64.dll", hardware.INTEL),
    ],
)
def test_under_wsl_a_gpu_is_known_by_its_windows_driver(tmp_path, driver, maker):
    write(tmp_path / "usr/lib/wsl/drivers", {driver: ""})
    assert hardware.gpu_makers(tmp_path) == {maker}


def test_a_macs_gpu_is_named_by_its_chip(monkeypatch):
    monkeypatch.setattr(adapters, "cpu_name", lambda: "Apple M3 Pro")
    gpu = SimpleNamespace(vendor="Apple", vendor_id=0x106B, metadata={}, type=SimpleNamespace(name="GPU"))
    assert adapters.describe(SimpleNamespace(device=gpu), 0, {}).name == "Apple M3 Pro"


def test_radeon_architectures_are_read_from_the_drivers_topology(tmp_path):
    versions = (0, 100302, 90010)
    write(tmp_path / "sys/class/kfd/kfd/topology/nodes", {
        f"{node}/properties": f"simd_count 4\ngfx_target_version {version}\n" for node, version in enumerate(versions)
    })  # fmt: skip
    assert hardware.radeon_architectures(tmp_path) == ["gfx1032", "gfx90a"]


@pytest.fixture
def reachable(monkeypatch, own_home):
    """The devices of each provider. One that is not listed crashes."""
    devices = {}

    def find_devices(engine, provider, interpreter):
        if provider not in devices:
            raise EngineError("The worker died with signal SIGSEGV.")
        return devices[provider]

    monkeypatch.setattr(survey, "find_devices", find_devices)
    return devices


def test_every_route_is_taken_to_the_same_device(reachable):
    card, integrated = Device("card", 1), Device("integrated", 0)
    reachable.update(rocm=[card, integrated], migraphx=[integrated, card], amd=[integrated])
    best = survey.survey(ROCM)
    assert [route.device for route in best.working] == [card, card]
    assert [route.provider for route in best.failing] == ["amd", "hip"]
    assert [route.device for route in survey.survey(ROCM, 0).working] == [integrated] * 3


def test_an_index_that_cannot_be_honoured_is_refused(reachable):
    with pytest.raises(UnavailableError, match="no device rocm:1"):
        survey.survey(ROCM, 1)
    reachable["rocm"] = [Device("card")]
    with pytest.raises(InputError, match=r"offers rocm:0 \(card\)"):
        survey.survey(ROCM, 1)


def test_software_adapters_are_never_picked_unasked(reachable, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_makers", lambda: {hardware.INTEL})
    reachable.update(cpu=[Device("cpu")], webgpu=[Device("llvmpipe", software=True)], opencl=[Device("Arc")])
    assert [found.target.name for found in survey.present_targets()] == ["cpu", "opencl"]


@pytest.mark.parametrize(("architecture", "is_advised"), [("gfx1031", True), ("gfx1032", True), ("gfx1030", False)])
def test_the_override_is_suggested_for_cards_that_need_it_and_never_set(
    reachable, monkeypatch, architecture, is_advised
):
    monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION", raising=False)
    monkeypatch.setattr(hardware, "radeon_architectures", lambda: [architecture])
    hint = survey.survey(ROCM).failing[0].hint or ""
    assert ("export HSA_OVERRIDE_GFX_VERSION=10.3.0" in hint) == is_advised
    assert "HSA_OVERRIDE_GFX_VERSION" not in os.environ
