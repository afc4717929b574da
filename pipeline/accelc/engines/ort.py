"""ONNX Runtime's own CPU kernels."""

from collections.abc import Mapping

from accelc.engines.base import Candidate, Space, Tweak
from accelc.runtime.devices import Device

CPU_DEFAULT = Candidate("cpu", "ort", "cpu")


def cpu_space(device: Device, operators: Mapping[str, int]) -> Space:
    has_attention = "Softmax" in operators and "MatMul" in operators
    tweaks = [
        *([Tweak(rewrites=("fold", "transformer-fusions"))] if has_attention else []),
        *thread_tweaks(device),
        Tweak({"spinning": False}),
        Tweak({"io_binding": True}),
        # Leaves out the blocked layout for convolutions, whose reordering can cost more than it gains.
        *([Tweak({"optimisation": "extended"})] if "Conv" in operators else []),
    ]
    return Space(CPU_DEFAULT, tuple(tweaks))


def thread_tweaks(device: Device) -> list[Tweak]:
    """Engines count the machine's cores and not a container's, and small graphs run fastest on few."""
    counts = {device.threads, max(1, device.threads // 2), 1}
    return [Tweak({"threads": count}) for count in sorted(counts, reverse=True)]
