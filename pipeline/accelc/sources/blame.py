"""Says where an export first parts from its framework."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from accelc.graph.divergence import describe_node, with_outputs
from accelc.graph.edits import MODULE
from accelc.graph.store import Graph
from accelc.runtime.compare import compare
from accelc.runtime.errors import EngineError, InputError
from accelc.runtime.noise import NOISE
from accelc.runtime.tensors import Array, Arrays
from accelc.sources.framework import ModuleCall, OperatorCall
from accelc.sources.host import HostHandle, ModelHost
from accelc.sources.options import SourceOptions
from accelc.sources.reference import Reference

_ONLY_MOVE = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def where_it_differs(graph: Graph, feeds: Arrays, host: HostHandle[ModelHost], options: SourceOptions) -> str:
    """A sentence or two."""
    model = graph.load()
    names = [str(value.name) for node in model.graph for value in node.outputs if isinstance(value.type, ir.TensorType)]
    try:
        with (
            tempfile.TemporaryDirectory(prefix="accelc-") as folder,
            Reference(with_outputs(graph, names, Path(folder)), options.timeout) as reference,
        ):
            computed = reference.run(feeds)
        calls = host.call(ModelHost.operator_calls, feeds)
        operator = _first_operator(calls, [*feeds.values(), *computed.values()], options.tolerance)
        modules = [] if NOISE in feeds else host.call(ModelHost.trace, feeds)  # which would draw other numbers
    except (EngineError, InputError) as failure:
        return f"The search for the first node that diverges failed: {failure.message}"
    sentences = [operator, _first_node(model, computed, modules, options.tolerance)]
    last = model.graph.outputs[0].producer() if len(model.graph.outputs) == 1 else None
    otherwise = "Every module agrees, so it diverges in the model's own code after them"
    return " ".join(filter(None, sentences)) or otherwise + (f", at or before {describe_node(last)}." if last else ".")


def _first_operator(calls: Sequence[OperatorCall], computed: Iterable[Array], tolerance: float) -> str | None:
    """From the outputs, back through the calls whose results the graph has nowhere. Layouts may differ."""
    by_size: dict[int, list[Array]] = defaultdict(list)
    for array in computed:
        if array.dtype.kind in "biuf":
            by_size[array.size].append(np.sort(array, axis=None))

    def is_computed(wanted: Array) -> bool:
        ordered = np.sort(wanted, axis=None)
        return wanted.dtype.kind == "c" or any(_is_close(array, ordered, tolerance) for array in by_size[wanted.size])

    suspects, first = {number for number, call in enumerate(calls) if call.gives_output}, None
    for number, call in reversed(list(enumerate(calls))):
        if number in suspects and not all(map(is_computed, call.outputs)):
            first = call
            suspects.update(call.reads)
    if first is None:
        return None
    return f"The first operator whose result differs is {first.name}{f' ({first.place})' * bool(first.place)}."


def _first_node(model: ir.Model, computed: Arrays, calls: list[ModuleCall], tolerance: float) -> str | None:
    """In the first module whose result is nowhere among the results of its own nodes."""
    results = [(node, computed[str(v.name)]) for node in model.graph for v in node.outputs if v.name in computed]

    def is_among(wanted: Array, arrays: list[Array]) -> bool:
        return any(_is_close(array, wanted, tolerance) for array in arrays)

    for call in calls:
        own = [(node, array) for node, array in results if _is_within(node, call.module)]
        arrays = [array for _, array in own]
        comparable = [wanted for wanted in call.outputs if any(array.size == wanted.size for array in arrays)]
        if all(is_among(wanted, arrays) for wanted in comparable):
            continue
        # If its input is wrong already, the fault lies in the code that calls it.
        sources = [value for value in own[0][0].inputs if value is not None and value.name in computed]
        for value in sources:
            given = [array for array in call.inputs if array.size == computed[str(value.name)].size]
            if given and not is_among(computed[str(value.name)], given) and (producer := value.producer()):
                return f"The first node that diverges is {describe_node(producer)}."
        suspects = [node for node, _ in own if node.op_type not in _ONLY_MOVE] or [own[-1][0]]
        return f"The first node that diverges is {describe_node(suspects[-1])}."
    return None


def _is_within(node: ir.Node, module: str) -> bool:
    return f"{node.metadata_props.get(MODULE, '')}.".startswith(f"{module}.")


def _is_close(array: Array, wanted: Array, tolerance: float) -> bool:
    """Shapes may differ, since tidying merges reshapes and transposes across modules."""
    if array.size != wanted.size or array.dtype != wanted.dtype:
        return False
    if array.ndim == wanted.ndim > 2 and array.shape != wanted.shape == np.moveaxis(array, 1, -1).shape:
        array = np.moveaxis(array, 1, -1)
    return compare([{"": array.reshape(wanted.shape)}], [{"": wanted}], tolerance).problem is None
