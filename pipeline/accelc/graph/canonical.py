"""Turns what an exporter wrote into the canonical graph, whose bytes depend on the model and its shapes alone."""

import itertools
from collections.abc import Collection, Iterator

import onnx_ir as ir
from onnx_ir.passes import common

from accelc.graph.edits import ORIGINS
from accelc.graph.tidy import tidy
from accelc.graph.writer import separate_output

OPSET = 20
IR_VERSION = 10


def make_canonical(model: ir.Model, parameters: Collection[str]) -> None:
    """Inputs that no output depends on are removed. Inputs, outputs and `parameters` keep their names."""
    graph = model.graph
    # Before folding, so that an input that gives only its shape stays, and every export has the same inputs.
    common.RemoveUnusedNodesPass()(model)
    for value in tuple(graph.inputs):
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)
    names = [value.name for value in graph.outputs]
    tidy(model, parameters)
    for value, name in zip(graph.outputs, names, strict=True):
        value.name = name
    _forget_origins(model)
    _renumber(model, parameters)
    _rename_sizes(model)
    if model.opset_imports.get("", OPSET) <= OPSET:
        model.ir_version = IR_VERSION


def name_ends(model: ir.Model, input_names: list[str], output_names: list[str]) -> None:
    """Each output gets a node of its own, since the model may return an input, a weight, or one tensor twice."""
    graph = model.graph
    wanted = {*input_names, *output_names}
    for value in (*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.name in wanted:
            value.name = f"{value.name}.inner"
    for value, name in zip(graph.inputs, input_names, strict=True):
        value.name = name
    for index, name in zip(range(len(graph.outputs)), output_names, strict=True):
        separate_output(graph, index, name)


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def _forget_origins(model: ir.Model) -> None:
    """Exporters record stack traces, with the paths of the machine that they ran on."""
    model.producer_name, model.producer_version, model.doc_string = "accelc", None, None
    model.metadata_props.clear()
    for graph in model.graphs():
        graph.name, graph.doc_string = "graph", None
        graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        kept = {key: origin for key in ORIGINS if (origin := node.metadata_props.get(key))}
        node.doc_string = None
        node.metadata_props.clear()
        node.metadata_props.update(kept)
    for value in _values(model):
        value.doc_string = None
        value.metadata_props.clear()


def _renumber(model: ir.Model, parameters: Collection[str]) -> None:
    """Exporters number their names from counters that live as long as the process."""
    named = {*model.graph.inputs, *model.graph.outputs}
    named.update(value for name, value in model.graph.initializers.items() if name in parameters)
    taken = {value.name for value in _values(model)}
    free = (name for number in itertools.count() if (name := f"t{number}") not in taken)
    order: dict[ir.Value, None] = {}
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = f"{node.op_type}_{number}"
        order.update((value, None) for value in (*node.inputs, *node.outputs) if value is not None)
    order.update(dict.fromkeys(_values(model)))
    for value in order:
        if value not in named and value.name:  # an optional output that nobody wants has no name
            value.name = next(free)
        if value.is_initializer() and value.graph is not None:
            value.graph.initializers.add(value.graph.initializers.pop(str(value.name)))


def _rename_sizes(model: ir.Model) -> None:
    names = {size.value: size.value for value in model.graph.inputs for size in _symbols(value)}
    for value in _values(model):
        for size in _symbols(value):
            names.setdefault(size.value, f"size_{len(names)}")
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else names.get(size.value) for size in value.shape])


def _symbols(value: ir.Value) -> list[ir.SymbolicDim]:
    return [size for size in value.shape or () if not isinstance(size, int) and size.value is not None]
