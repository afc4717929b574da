"""ONNX Runtime with faults on request. Run as a program, this is a Python whose `ort` engine has them.

The setting `fault` names one, `after` the number of calls that go well first, and `delay` the seconds each call takes.
"""

import ctypes
import os
import sys
import time

import numpy as np

from accelc.engines.base import Compiled
from accelc.runtime.errors import EngineError
from accelc.runtime.runner import RUNNERS
from accelc.runtime.runners.ort import OrtRunner

OWN_SETTINGS = ("fault", "after", "delay", "caches")


class FaultyRunner(OrtRunner):
    def __init__(self, root, plan):
        self.fault, self.good_calls, self.delay, self.caches = (plan.settings.get(name, 0) for name in OWN_SETTINGS)
        if self.caches == "poisoned" and plan.files:
            raise EngineError("The cache is unreadable.")
        super().__init__(root, type(plan)("ort", "cpu", plan.graph))

    def run(self, feeds):
        time.sleep(self.delay)
        outputs = super().run(feeds)
        self.good_calls -= 1
        if self.good_calls >= 0:
            return outputs
        if self.fault == "segfault":
            ctypes.string_at(0)
        elif self.fault == "hang":
            time.sleep(3600)
        elif self.fault == "removed":
            b"887A0005 \x83f\x83o\x83C\x83X".decode()
        elif self.fault == "chatter":
            os.write(1, b"\xff\x00 driver says hello\n")
        elif self.fault == "saturates":
            outputs["a"] = outputs["a"].clip(-100, 100)
        elif self.fault == "crashes on NaN" and np.isnan(feeds["x"]).any():
            ctypes.string_at(0)
        elif self.fault == "wrong":
            outputs["a"][0, 0] += 1
        return outputs

    def upload(self, array):
        return super().upload(array.clip(-50, 50) if self.fault == "clips uploads" and array.ndim == 2 else array)

    def save_caches(self, folder):
        if not self.caches:
            return {}
        (folder / "kernels.bin").write_bytes(b"tuned")
        return {"kernels": folder / "kernels.bin"}


class Compiler:
    """Says which records it was given by the notice that it leaves."""

    def kind_of(self, device):
        return "kind"

    def borrowed(self, device, logs):
        return []

    def search(self, *_):
        yield from ()

    def build(self, graph, candidate, known, folder):
        (folder / "code").write_text(repr(known))
        return Compiled({"code": folder / "code"}, ("own",), (f"Built with {len(known)} records.",))


if __name__ == "__main__":
    print("a launcher's banner", flush=True)
    RUNNERS["ort"] = "faulty_engines:FaultyRunner"
    exec(sys.argv[sys.argv.index("-c") + 1])
