"""The rewrites that suit a graph to ONNX Runtime's GPU providers, or to its fused operators.

All but `fuse_transformer` give standard operators, so any engine on the CPU can check the result.
"""

import warnings

import onnx_ir as ir

from accelc.engines.ort.engine import LOSES_NAN_ON_CPU
from accelc.engines.ort.kernels import KernelTable, kernel_table, retype, skip_round_trips
from accelc.graph.analysis import shape_arithmetic
from accelc.graph.attention import replace_nan_guards
from accelc.graph.edits import nodes_of
from accelc.graph.fold import fold
from accelc.graph.nonfinite import keep_nan
from accelc.graph.opsets import lower_opset
from accelc.graph.schemas import definition_of, inline
from accelc.graph.spellings import RULES, spell_out
from accelc.graph.tidy import tidy
from accelc.graph.writer import separate_output
from accelc.runtime.errors import AccelcWarning, EngineError

_MOST_ROUNDS = 6


def keep_nan_on_cpu(model: ir.Model) -> None:
    keep_nan(model, LOSES_NAN_ON_CPU)


def for_dml(model: ir.Model) -> None:
    _lower(model, "dml", opset=17)  # later opsets lose the scatters, Gelu, GridSample and ConstantOfShape
    _shield_outputs(model.graph)


def for_rocm(model: ir.Model) -> None:
    _lower(model, "rocm", opset=17)


def for_cuda(model: ir.Model) -> None:
    _lower(model, "cuda", opset=20)


def for_webgpu(model: ir.Model) -> None:
    opset = 19 if any(nodes_of(model, "GridSample")) else 20  # the last with a kernel for it
    _lower(model, "webgpu", opset, narrow=True)  # its int64 kernels keep only 32 bits as it is


def _lower(model: ir.Model, provider: str, opset: int, narrow: bool = False) -> None:
    table = kernel_table(provider)
    if table is None:
        raise FileNotFoundError(f"accelc was installed without its table of {provider} kernels")
    fold(model)
    refusal = None
    try:
        lower_opset(model, opset)
    except EngineError as error:  # the graph is at the lowest opset that can express it, which is the next best
        refusal = error.message
    for _ in range(_MOST_ROUNDS):
        if not _replace_lacking(model, table, narrow):
            break
        for node in nodes_of(model, "Cast"):
            skip_round_trips(node)
        tidy(model)
    if refusal and (names := ", ".join(_lost_kernels(model, table, opset))):
        warnings.warn(f"With the {provider} provider, {names} will run on the CPU. {refusal}", AccelcWarning, 2)


def _lost_kernels(model: ir.Model, table: KernelTable, wanted: int) -> list[str]:
    """The operators that are left without a kernel, and have other kernels at the `wanted` opset."""
    lacking = {node.op_type for node in {*table.lacking(model)} - shape_arithmetic(model)}
    reached = model.opset_imports[""]
    return sorted(name for name in lacking if table.types_of(name, wanted) not in (None, table.types_of(name, reached)))


def _replace_lacking(model: ir.Model, table: KernelTable, narrow: bool) -> bool:
    opset, on_cpu_anyway = model.opset_imports[""], shape_arithmetic(model)
    changed, definitions = False, {}
    for node in [node for node in table.lacking(model) if node not in on_cpu_anyway]:
        if any(value is not None and value.dtype == ir.DataType.DOUBLE for value in node.inputs):
            continue  # no other form would have kernels either
        has_kernel = table.types_of(node.op_type, opset) is not None
        if retype(node, table, opset, narrow) or spell_out(node):
            changed = True
        elif not has_kernel and (function := definition_of(node, opset)) and _can_run(function, table, opset):
            definitions[node] = function
    inline(model, definitions)
    return changed or bool(definitions)


def _shield_outputs(graph: ir.Graph) -> None:
    """DirectML fuses a node with the activation that follows, and loses its result even where that is an output."""
    for index, value in enumerate(graph.outputs):
        if value.uses() and value.producer() is not None:
            name, value.name = value.name, f"{value.name}.inner"
            separate_output(graph, index, name).name = f"{name}.shield"


def _can_run(function: ir.Function, table: KernelTable, opset: int) -> bool:
    """One operator on the CPU is better than a dozen that go back and forth."""
    folded = ("Constant", "CastLike", "Size")
    return all(
        node.op_type in (*folded, *RULES) or table.types_of(node.op_type, opset) is not None for node in function
    )


def fuse_transformer(model: ir.Model) -> None:
    """Fuses attention, layer norm and GELU into ONNX Runtime's own operators. No other engine can run the result."""
    from onnxscript.rewriter.ort_fusions import optimize_for_ort  # takes seconds

    replace_nan_guards(model)
    optimize_for_ort(model)
    tidy(model)  # joins the weights of each attention, which would otherwise be done at every load
