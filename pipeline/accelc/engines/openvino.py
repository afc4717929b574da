"""OpenVINO, as a plugin of ONNX Runtime."""

from collections.abc import Mapping

from accelc.engines.base import Candidate, Space, Tweak
from accelc.engines.ort import thread_tweaks
from accelc.runtime.devices import Device


def cpu_space(device: Device, operators: Mapping[str, int]) -> Space:
    # OpenVINO does best on a graph that ONNX Runtime has left alone, and with no second pool of spinning threads.
    default = Candidate("cpu", "openvino", "openvino", settings={"optimisation": "none", "spinning": False})
    return Space(default, (Tweak(rewrites=("fold",)), *thread_tweaks(device), Tweak({"io_binding": True})))
