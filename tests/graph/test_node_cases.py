"""ONNX's own node tests, through every pass. Each runs as it is, and again with all inputs but the first as weights."""

import copy
import warnings

import numpy as np
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

from accelc.conformance.cases import on_cpu
from accelc.graph.canonical import IR_VERSION, OPSET, make_canonical
from accelc.graph.fold import fold
from accelc.graph.opsets import lower_opset, raise_opset
from accelc.runtime.errors import EngineError

RANDOM = {"Bernoulli", "Dropout", "RandomUniformLike"}


def node_cases():
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases():
            inputs, outputs = case.data_sets[0]
            if all(map(is_plain, [*inputs, *outputs])) and not RANDOM & {n.op_type for n in case.model.graph.node}:
                yield case


def is_plain(array):
    return isinstance(array, np.ndarray | np.generic) and array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf"


def agrees(case, model, feeds):
    used = {value.name: feeds[value.name] for value in model.graph.inputs}
    return all(
        (given.shape, given.dtype) == (wanted.shape, wanted.dtype)
        and np.allclose(given, wanted, rtol=max(case.rtol, 1e-3), atol=max(case.atol, 1e-5), equal_nan=True)
        for given, wanted in zip(on_cpu(ir.to_proto(model), used).values(), case.data_sets[0][1], strict=True)
    )


def model_of(case, feeds, has_weights):
    model = ir.from_proto(copy.deepcopy(case.model))  # renaming a tensor would reach the original
    model.ir_version = IR_VERSION
    for value in model.graph.inputs[1:] if has_weights else ():
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(feeds[value.name], name=value.name)
        model.graph.register_initializer(value)
    return model


def at_our_opset(case, feeds, has_weights):
    """As for a user's file, which stays as it is where it cannot be converted."""
    model = model_of(case, feeds, has_weights)
    try:
        if model.opset_imports.get("", OPSET) < OPSET:
            return raise_opset(model, OPSET)
        if "" in model.opset_imports:
            lower_opset(model, OPSET)
    except EngineError:
        return model_of(case, feeds, has_weights)
    return model


def is_judged(case, feeds, has_weights):
    """Only where ONNX Runtime gets the case right as it stands can a wrong result be blamed on a pass."""
    try:
        return agrees(case, model_of(case, feeds, has_weights), feeds)
    except Exception:  # noqa: BLE001 (its errors share no other base)
        return False


def test_no_pass_changes_a_result():
    judged, changed = set(), {}
    for case in node_cases():
        feeds = dict(
            zip([value.name for value in case.model.graph.input], map(np.asarray, case.data_sets[0][0]), strict=True)
        )
        # An expanded case is a long graph of operators that have cases of their own.
        for has_weights in {False, len(feeds) > 1 and "expanded" not in case.name}:
            if not is_judged(case, feeds, has_weights):
                continue
            judged.add(case.name)
            try:
                model = at_our_opset(case, feeds, has_weights)
                make_canonical(model, ())
                fold(model)
                if not agrees(case, model, feeds):
                    changed[case.name, has_weights] = "another result"
            except Exception as error:  # noqa: BLE001 (so that one run lists them all)
                changed[case.name, has_weights] = repr(error)
    print(f"{len(judged)} cases")
    assert not changed
    assert len(judged) > 1300
