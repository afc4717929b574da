"""What OpenVINO can be asked to try."""

from collections.abc import Mapping

from accelc.engines.base import Candidate, Space, Tweak
from accelc.engines.ort.engine import thread_tweaks
from accelc.runtime.devices import Device


def cpu_space(device: Device, operators: Mapping[str, int]) -> Space:
    tweaks = (Tweak(rewrites=("fold",)), *thread_tweaks(device), Tweak({"pinning": False}))
    return Space(Candidate("cpu", "openvino", "openvino"), tweaks)
