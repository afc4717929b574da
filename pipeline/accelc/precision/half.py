"""fp16, for the nodes whose values fit in it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from accelc.graph.analysis import shape_arithmetic
from accelc.graph.edits import attribute, constant, nodes_of, set_attribute, sizes_of
from accelc.graph.schemas import parameters_of, schema_of
from accelc.graph.store import Graph
from accelc.graph.tidy import sweep
from accelc.graph.writer import Writer, write_after
from accelc.precision.probe import Probe, in_runs
from accelc.runtime.generation.steps import SOURCE
from accelc.runtime.runner import CACHE
from accelc.runtime.tensors import Array, Arrays

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

_LARGEST = float(np.finfo(np.float16).max) / 4  # leaves room for inputs unlike the samples
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
MOST_LAYERS = 32
# Their types are set by attributes, or they count, accumulate or rank, where rounding changes the answer outright.
_NEVER = {
    "Cast", "CastLike", "CumSum", "DequantizeLinear", "DynamicQuantizeLinear", "EyeLike", "NonMaxSuppression",
    "QuantizeLinear", "RandomNormalLike", "RandomUniformLike", "Range", "TopK", "Bernoulli",
}  # fmt: skip
# Some kernels form these squares and sums in the type of the input.
_SQUARING = {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization", "LRN", "ReduceL2"}
_AVERAGING = {"AveragePool", "GlobalAveragePool", "ReduceMean"}


class Half:
    def __init__(self, graph: Graph, batches: Sequence[Arrays], probe: Probe) -> None:
        self._graph, self._probe = graph, probe
        model = graph.load()
        spared = {*shape_arithmetic(model), *_on_stored_keys(model)}
        nodes = [node for node in model.graph if node not in spared and _narrowable_inputs(node, model)]
        largest = _magnitudes(model, nodes, batches, probe)
        self.unfit = [str(node.name) for node in nodes if not _fits(node, largest)]
        self._nodes_in = in_runs([str(node.name) for node in nodes if node.name not in self.unfit], MOST_LAYERS)
        self.layers = list(self._nodes_in)

    def narrowed(self, layers: Collection[str]) -> ir.Model:
        model, names = self._graph.load(), {name for layer in layers for name in self._nodes_in[layer]}
        narrow(model, [node for node in model.graph if node.name in names])
        return model

    def run(self, layers: Collection[str], batches: Iterable[Arrays]) -> list[dict[str, Array]]:
        model = self.narrowed(layers)
        emulate(model)
        return list(self._probe.run(model, batches, fuse=False))


def narrow(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    halves: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        _narrow(node, model, halves)
    sweep(model)


def _on_stored_keys(model: ir.Model) -> Iterator[ir.Node]:
    """A decoder's keys and values stay in fp32, and to cast them would copy them all in each step."""
    waiting = [value for value in model.graph.inputs if str(value.name).startswith((CACHE, SOURCE))]
    while waiting:
        for user in waiting.pop().consumers():
            waiting += user.outputs if user.op_type in ("ScatterND", "Transpose", "Unsqueeze") else ()
            yield user


def _narrowable_inputs(node: ir.Node, model: ir.Model) -> dict[int, str]:
    """By position, the type parameter of each fp32 input that may be fp16."""
    schema = schema_of(node.op_type, model.opset_imports[""]) if node.domain == "" else None
    has_body = any(item.type == ir.AttributeType.GRAPH for item in node.attributes.values())
    is_typed = all(
        isinstance(value.type, ir.TensorType) for value in (*node.inputs, *node.outputs) if value and value.name
    )
    if schema is None or node.op_type in _NEVER or has_body or not is_typed:
        return {}
    return {
        index: parameter.type_str
        for index, value, parameter in parameters_of(node.inputs, schema.inputs)
        if value.dtype == FLOAT and "tensor(float16)" in parameter.types
    }


def _floats_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *node.outputs) if value and value.name and value.dtype == FLOAT]


def _magnitudes(
    model: ir.Model, nodes: list[ir.Node], batches: Sequence[Arrays], probe: Probe
) -> dict[ir.Value, float]:
    """The largest finite magnitude of each value. Infinities, as in a mask, are the same in either type."""
    largest: dict[ir.Value, float] = defaultdict(float)

    def see(value: ir.Value, array: Array) -> None:
        largest[value] = max(largest[value], float(np.abs(array).max(initial=0, where=np.isfinite(array))))

    values = dict.fromkeys(value for node in nodes for value in _floats_of(node))
    for value in values:
        if (array := constant(value)) is not None:
            see(value, array)
    probe.watch(model, [value for value in values if value not in largest], batches, see)
    return largest


def _fits(node: ir.Node, largest: dict[ir.Value, float]) -> bool:
    sizes = [largest[value] for value in _floats_of(node)]
    if node.op_type in _SQUARING:
        sizes.append(max(sizes[0], 1.0) ** 2)
    elif node.op_type in _AVERAGING:
        given, made = (math.prod(sizes_of(value)) for value in (_floats_of(node)[0], node.outputs[0]))
        sizes.append(sizes[-1] * given / max(made, 1))
    # A weight that is all but zero does no harm by vanishing; an epsilon that guards a division does.
    tiny = [value for value in _floats_of(node) if 0 < largest[value] < _SMALLEST]
    return max(sizes) <= _LARGEST and (not tiny or (node.op_type in ("Conv", "Gemm") and tiny == [*node.inputs[2:]]))


def _narrow(node: ir.Node, model: ir.Model, halves: dict[ir.Value, ir.Value]) -> None:
    """Each fp32 output lives on as a cast of the fp16 one, and is swept away if nothing is left that needs it."""
    parameters, inputs = _narrowable_inputs(node, model), list(node.inputs)
    for index, value in enumerate(inputs):
        if value is not None and index in parameters:
            if value not in halves:
                halves[value] = _as_half(value, node, model)
            node.replace_input_with(index, halves[value])
    schema = schema_of(node.op_type, model.opset_imports[""])
    for _, output, parameter in parameters_of(node.outputs, schema.outputs if schema else ()):
        if parameter.type_str in parameters.values():
            wide = write_after(output, "uncast", "Cast", to=FLOAT)
            output.type = ir.TensorType(HALF)
            halves[wide] = output


def _as_half(value: ir.Value, user: ir.Node, model: ir.Model) -> ir.Value:
    if (array := constant(value)) is None:
        half = Writer(user)("Cast", value, to=HALF)
    else:
        half = ir.Value(name=f"{value.name}.fp16", const_value=ir.tensor(array.astype(np.float16)))
        model.graph.register_initializer(half)
    half.type, half.shape = ir.TensorType(HALF), value.shape
    return half


def emulate(model: ir.Model) -> None:
    """Computes in fp32 and rounds after every node. Given fp16 itself, the CPU would skip the rounding."""
    for value in model.graph.initializers.values():
        if value.dtype == HALF and (array := constant(value)) is not None:
            value.const_value, value.type = ir.tensor(array.astype(np.float32)), ir.TensorType(FLOAT)
    for node in list(nodes_of(model)):
        if node.op_type == "Cast" and attribute(node, "to") == HALF:
            set_attribute(node, "to", FLOAT)
        for value in [value for value in node.outputs if value.dtype == HALF]:
            rounded = write_after(value, "uncast", "Cast", to=HALF)
            widened = write_after(rounded, "uncast", "Cast", to=FLOAT)
            value.type = widened.type = ir.TensorType(FLOAT)
    sweep(model)
