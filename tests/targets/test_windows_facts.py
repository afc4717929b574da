"""What only a real Windows would tell, from fakes of its registry and of Python's own answers there."""

import platform
import sys
import sysconfig
from contextlib import nullcontext
from importlib.util import module_from_spec
from types import SimpleNamespace

from accelc.conformance import suite
from accelc.conformance.report import Report, summary
from accelc.runtime import devices
from accelc.runtime.runners.providers import adapters


def test_a_driver_is_found_by_the_name_that_onnx_runtime_has_cut_down_to_ascii(monkeypatch):
    keys = {"0002": {"DriverDesc": "AMD Radeon\u2122 RX 7600", "DriverVersion": "32.0.1"}}

    def open_key(_, path):
        if path[-4:] not in keys:
            raise FileNotFoundError(path)
        return nullcontext(keys[path[-4:]])

    registry = SimpleNamespace(HKEY_LOCAL_MACHINE=0, OpenKey=open_key, QueryValueEx=lambda key, name: (key[name], 1))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "winreg", registry)
        patch.setattr(sys, "platform", "win32")
        adapters.__spec__.loader.exec_module(on_windows := module_from_spec(adapters.__spec__))
    facts = {"Description": "AMD Radeon  RX 7600"}
    card = SimpleNamespace(vendor="AMD", vendor_id=0x1002, type=SimpleNamespace(name="GPU"), metadata=facts)
    assert on_windows.describe(SimpleNamespace(device=card), 0, {}).driver == "32.0.1"


def test_a_report_does_not_pass_wine_off_as_windows(monkeypatch):
    def text():
        return summary(Report("0.1.0", "2027-01-01", suite._system(), "AMD64", "Ryzen", 2, "3.11.7", 1, (), ()))

    assert "Wine" not in text()
    monkeypatch.setattr(suite, "wine_version", lambda: "10.0")
    assert ("Wine 10.0 (as " in text(), "the times mean nothing" in text()) == (True, True)


def test_an_x64_python_that_an_arm_emulates_runs_code_for_x86(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_has_bits", lambda *_: False)
        patch.setattr(platform, "machine", lambda: "ARM64")
        patch.setattr(sysconfig, "get_platform", lambda: "win-amd64")
        patch.setattr(sys, "platform", "win32")
        features = devices.cpu_features.__wrapped__()
    assert (features[0], devices.Device("Snapdragon", features=features).lacks([devices.X86])) == ("win32-amd64", "")
