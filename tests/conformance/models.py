"""The suite's graphs, for the many tests that borrow them."""

from accelc.conformance.cases import ATTENTION, CONVOLUTIONAL, DYNAMIC, HALF, RECURRENT, Case, ints, on_cpu

__all__ = ["ATTENTION", "CONVOLUTIONAL", "DYNAMIC", "HALF", "RECURRENT", "Case", "ints", "on_cpu"]
