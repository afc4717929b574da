"""A training step whose products are in fp16 or bf16. Its weights, its optimiser and all else stay in fp32."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from accelc.graph.reference import in_this_process
from accelc.graph.store import save_graph
from accelc.precision import bf16, half
from accelc.precision.accuracy import TOLERANCES
from accelc.runtime.errors import CheckError, EngineError
from accelc.runtime.files import read_weights
from accelc.runtime.reduction import Narrowing
from accelc.runtime.training.recipe import WEIGHT
from accelc.sources.export import Export, Function
from accelc.support import progress
from accelc.workers.server import scratch_folder
from accelc.workers.worker import Worker

_MOST_ERROR = 0.3
"""Rounding switches a few ReLUs, and each of those changes a gradient outright."""


def mixed(export: Export, precision: str, tolerance: float | None, workspace: Path, timeout: float) -> Function:
    """Raises `CheckError` unless it follows the framework's steps in fp32, as the CPU emulates it."""
    progress.step(f"{precision}: narrowing the step's products, and checking it on the CPU")
    with Worker(timeout=timeout) as worker:
        return worker.call(_mixed, export, precision, tolerance, workspace)


def _mixed(export: Export, precision: str, tolerance: float | None, workspace: Path) -> Function:
    assert export.state
    function, scheme = export.to_narrow[precision], half if precision == "fp16" else bf16
    model = function.graph.load()
    if not (products := list(_products(model))):
        raise EngineError(f"The model has no layer that {precision} applies to.")
    scheme.narrow(model, products)
    graph = save_graph(model, workspace)
    scheme.emulate(model)
    with in_this_process(save_graph(model, scratch_folder())) as step:
        verdict = function.driver.check(
            step, read_weights(export.state.path), function.samples, tolerance or _MOST_ERROR
        )
    if verdict.problem:
        raise CheckError(f"With its products in {precision}, {verdict.problem}.")
    bound = tolerance or max(TOLERANCES[precision], float(f"{2 * verdict.error:.2g}"))
    return replace(function, graph=graph, tolerance=bound, narrowing=Narrowing(len(products), ()))


def _products(model: ir.Model) -> Iterator[ir.Node]:
    """Those that follow from a weight. Others make dropout's random numbers, which need every digit."""
    reached = {value for value in model.graph.inputs if str(value.name).startswith(WEIGHT)}
    for node in model.graph:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            if bf16.is_product(node):
                yield node
