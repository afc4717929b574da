"""A graph in a narrower precision, and which devices have a use for one."""

from dataclasses import dataclass

from accelc.engines.base import Candidate
from accelc.engines.tvm.cpu import instruction_set
from accelc.graph.store import Graph
from accelc.precision.accuracy import Bound
from accelc.runtime.devices import Device
from accelc.runtime.manifest import Narrowing
from accelc.runtime.tensors import Sample

PRECISIONS = ("fp32", "fp16", "int8")


@dataclass(frozen=True)
class Reduction:
    graph: Graph
    samples: tuple[Sample, ...]
    """With fp32's outputs. No range was set from them."""
    bound: Bound
    narrowing: Narrowing


def gains_from(precision: str, candidate: Candidate, device: Device | None) -> bool:
    """Whether the candidate's engine has kernels in that precision, for a device that may not be here."""
    if precision == "int8":
        if candidate.engine == "tvm":
            return device is not None and instruction_set(device.features).dot is not None
        return candidate.provider in ("cpu", "openvino", "dml")
    if candidate.target == "cpu":
        return candidate.engine == "ort" and device is not None and "asimdhp" in device.features
    return candidate.engine != "tvm"
