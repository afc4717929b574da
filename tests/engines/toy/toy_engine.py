"""A whole engine and a target of its own, as a package outside accelc would add them."""

from typing import ClassVar

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from accelc.engines.base import Engine, Route, Space, Tweak
from accelc.runtime.devices import Device
from accelc.runtime.runner import Runner
from accelc.targets.registry import Target

ABACUS = Target("abacus", aliases=("beads",))


class ToyEngine(Engine):
    routes = (Route("abacus", "toy", "toy", ("onnx",), ("for-toy",)), Route("cpu", "toy", "toy", ("onnx",)))
    rewrites: ClassVar = {"for-toy": "toy_engine:sign"}

    def space(self, route, operators, stateful=False):
        return Space(route, route.default, (Tweak({"beads": 2}),))


def sign(model):
    model.doc_string = "rewritten for the abacus"


class ToyRunner(Runner):
    def __init__(self, root, plan):
        self._model = ReferenceEvaluator(onnx.load(root / plan.graph))

    @classmethod
    def devices(cls, provider):
        return [Device("Abacus")]

    def run(self, feeds):
        return dict(zip(self._model.output_names, self._model.run(None, dict(feeds)), strict=True))

    def upload(self, array):
        return np.array(array)

    run_on_device, download = run, upload
