"""ONNX's own node tests on the tvm engine. CI runs a slice of them, and benchmarks/tvm_node_tests.py runs them all."""

import copy
import re
import warnings
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

from accelc.graph.canonical import IR_VERSION, OPSET, make_canonical
from accelc.graph.fold import fold
from accelc.graph.opsets import lower_opset, raise_opset
from accelc.runtime.errors import EngineError

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"


@dataclass(frozen=True)
class NodeTest:
    case: object
    has_weights: bool
    """Whether all inputs but the first are constants, as axes, shapes and weights are in a model."""

    @property
    def name(self):
        return self.case.name.removeprefix("test_") + " with weights" * self.has_weights

    @property
    def operator(self):
        """None for a test of several."""
        first, *others = self.case.model.graph.node
        return None if others else first.op_type

    def outcome(self, workshop):
        """With the refusal or the difference. A refusal that names nothing is wrong. Any other error is raised."""
        given, expected = ([np.asarray(array) for array in arrays] for arrays in self.case.data_sets[0])
        feeds = dict(zip((value.name for value in self.case.model.graph.input), given, strict=True))
        model = self._as_exported(feeds)
        ir.save(model, graph := workshop.folder / "graph.onnx")
        try:
            runner = workshop.load(workshop.build(graph))
        except EngineError as error:
            named = {node.op_type for node in chain(self.case.model.graph.node, model.graph)}
            unused = any(f"Input {value.name!r} of the model" in error.message for value in model.graph.inputs)
            return REFUSED if unused or named & set(re.findall(r"\w+", error.message)) else WRONG, error.message
        try:
            results = runner.run({value.name: feeds[value.name] for value in model.graph.inputs})
        finally:
            runner.close()
        for result, wanted in zip(results.values(), expected, strict=True):
            if not self._agrees(result, wanted):
                return WRONG, f"{result!r} is not {wanted!r}"
        return RIGHT, ""

    def _agrees(self, result, wanted):
        if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
            return False
        if wanted.dtype.kind != "f":
            return np.array_equal(result, wanted)
        return np.allclose(result, wanted, max(self.case.rtol, 1e-3), max(self.case.atol, 1e-5), equal_nan=True)

    def _as_exported(self, feeds):
        """As for a user's file, which keeps its opset if it cannot be converted."""
        model = self._model(feeds)
        try:
            if model.opset_imports.get("", OPSET) < OPSET:
                model = raise_opset(model, OPSET)
            elif "" in model.opset_imports:
                lower_opset(model, OPSET)
        except EngineError:
            model = self._model(feeds)
        for value in (value for node in model.graph for value in node.outputs):
            value.shape = None
        make_canonical(model, ())
        fold(model)
        return model

    def _model(self, feeds):
        model = ir.from_proto(copy.deepcopy(self.case.model))  # renaming a tensor would reach the original
        model.ir_version = IR_VERSION
        for value in model.graph.inputs[1:] if self.has_weights else ():
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(feeds[value.name], name=value.name)
            model.graph.register_initializer(value)
        return model


@cache
def node_tests():
    """Those on tensors of NumPy's own numbers. An expanded case spells an operator out in others."""
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if all(map(_is_plain, chain(*case.data_sets[0])))]
    return [
        NodeTest(case, has_weights)
        for case in cases
        for has_weights in sorted({False, len(case.model.graph.input) > 1 and "expanded" not in case.name})
    ]


def _is_plain(array):
    return isinstance(array, np.ndarray | np.generic) and array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf"
