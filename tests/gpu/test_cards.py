"""Which cards wgpu offers, under which indices, and what becomes of a driver's failures."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from accelc.runtime.errors import EngineError, UnavailableError
from accelc.runtime.launchers import launcher_class, wgpu_adapters
from accelc.runtime.launchers.cards import Card, numbered_as, vulkan_cards
from accelc.runtime.runners.providers.webgpu import WebGpu
from accelc.workers.interpreter import Interpreter
from target_options import installed

Wgpu = launcher_class("vulkan")


@pytest.fixture
def lavapipe():
    (manifest,) = installed("lavapipe").glob("share/vulkan/icd.d/lvp_icd*.json")
    return manifest


@pytest.mark.skipif(sys.platform != "linux", reason="Others have one of them.")
@pytest.mark.parametrize(("provider", "title"), [("d3d12", "Direct3D 12"), ("metal", "Metal")])
def test_a_provider_of_another_system_is_unavailable(provider, title):
    with pytest.raises(UnavailableError, match=f"This system has no {title}"):
        launcher_class(provider).devices(provider)


def test_a_software_adapter_is_offered_only_on_request_and_is_onnx_runtimes_device(lavapipe, monkeypatch):
    ((ours,), (theirs,)) = Wgpu.devices("vulkan"), WebGpu.devices()
    assert (ours.name, ours.index, ours.software, ours.memory) == (theirs.name, theirs.index, True, 0)
    monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER")
    with pytest.raises(UnavailableError, match=r"(?s)finds no GPU.*ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1"):
        Wgpu("vulkan", 0)


def test_twins_get_the_indices_and_ranks_that_windows_gives_them():
    card = Card("Radeon", 0x1002, 0x744C)
    windows = [replace(card, index=n, rank=rank, luid=luid) for n, (rank, luid) in enumerate([(1, b"a"), (0, b"b")])]
    vulkan = [replace(card, luid=luid) for luid in (b"b", None, b"a", b"b")]
    assert [(card.index, card.rank) for card in numbered_as(vulkan, windows)] == [(1, 0), (2, 2), (0, 1), (3, 3)]


def test_an_adapter_keeps_its_cards_index_when_wgpu_hides_another(lavapipe, monkeypatch):
    cards = [Card("Too old for wgpu", 0x8086, 0x0412), replace(vulkan_cards()[0], index=1)]
    monkeypatch.setattr(wgpu_adapters, "vulkan_cards", lambda: cards)
    monkeypatch.setattr(wgpu_adapters, "_found", wgpu_adapters._found.__wrapped__)
    assert Wgpu("vulkan", 1).device.name == cards[1].name
    with pytest.raises(UnavailableError, match="no device 0"):
        Wgpu("vulkan", 0)


USE_WHILE_FAILING = """
import os
from accelc.runtime.launchers.webgpu import WgpuLauncher
launcher = WgpuLauncher("vulkan", 0)
os.environ["FAILING_CALL"] = call
launcher.read(launcher.allocate(2**29), 2**25)
"""


@pytest.mark.parametrize(
    ("call", "cause"), [("vkAllocateMemory", "has no memory for 512 MiB more"), ("vkWaitSemaphores", "device is lost")]
)
def test_a_failure_of_the_driver_reaches_the_caller_with_its_cause(lavapipe, tmp_path, call, cause):
    """A device that is lost during a wait makes wgpu abort, which costs the worker."""
    manifest, failing = json.loads(lavapipe.read_text()), tmp_path / "failing.so"
    real = f'-DREAL_DRIVER="{lavapipe.parent / manifest["ICD"]["library_path"]}"'
    subprocess.run(
        ["gcc", "-shared", "-fPIC", real, "-o", failing, Path(__file__).with_name("failing_vulkan.c")], check=True
    )
    manifest["ICD"]["library_path"] = str(failing)
    (tmp_path / "failing.json").write_text(json.dumps(manifest))
    python = Interpreter(environment={"VK_DRIVER_FILES": str(tmp_path / "failing.json")})
    with python.start(60) as worker, pytest.raises(EngineError, match=cause):
        worker.call(exec, USE_WHILE_FAILING, {"call": call})
