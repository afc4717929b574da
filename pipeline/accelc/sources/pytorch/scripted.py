"""Gives the exporter of TorchScript, which has no translation table, the table's spellings of elementwise functions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch.onnx._internal.torchscript_exporter import utils
from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

from accelc.graph.canonical import OPSET
from accelc.graph.edits import SOURCE_OPERATOR
from accelc.graph.schemas import inline

Export = Callable[[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]], ir.Model]

_DOMAIN = "accelc_elementwise"
_OPERATORS = (
    *("log1p", "expm1", "log_sigmoid", "logaddexp", "logaddexp2", "xlogy", "special_xlog1py", "special_expm1"),
    *("erfc", "erfinv", "special_erfcx", "special_log_ndtr", "special_ndtri", "lgamma", "atan2", "hypot", "sinc"),
)


@contextmanager
def placeholders() -> Iterator[None]:
    """Has the exporter write each of these operators as one node, which `spell_out` replaces."""
    with ExitStack() as stack:
        for name in _OPERATORS:
            utils.register_custom_op_symbolic(f"aten::{name}", partial(_placeholder, name), OPSET)
            stack.callback(utils.unregister_custom_op_symbolic, f"aten::{name}", OPSET)
        yield


def _placeholder(name: str, graph: Any, *operands: Any) -> Any:
    kinds = [JitScalarType.from_value(operand, JitScalarType.FLOAT) for operand in operands]
    result = graph.op(f"{_DOMAIN}::{name}", *operands, types_i=[int(kind) for kind in kinds])
    dtype = getattr(torch.ops.aten, name)(*_scalars(kinds)).dtype
    broadcast = graph.op("Sum", *(graph.op("Cast", operand, to_i=int(ir.DataType.FLOAT)) for operand in operands))
    return result.setType(broadcast.type().with_dtype(dtype))


def _scalars(kinds: Any) -> tuple[torch.Tensor, ...]:
    return tuple(torch.ones((), dtype=JitScalarType(kind).dtype()) for kind in kinds)


def spell_out(model: ir.Model, export: Export) -> None:
    """What is exported for scalars serves every shape."""
    exports: dict[tuple[str, tuple[int, ...]], ir.Graph] = {}
    definitions = {}
    for node in (node for node in model.graph.all_nodes() if node.domain == _DOMAIN):
        key = name, kinds = node.op_type, tuple(node.attributes.pop("types").as_ints())
        if key not in exports:
            exports[key] = export(getattr(torch.ops.aten, name), _scalars(kinds)).graph
        definitions[node] = ir.Function("", name, graph=_for_any_shape(exports[key].clone(), name), attributes=())
    inline(model, definitions)
    model.opset_imports.pop(_DOMAIN, None)


def _for_any_shape(body: ir.Graph, operator: str) -> ir.Graph:
    for name, value in tuple(body.initializers.items()):  # a function has none
        del body.initializers[name]
        body.insert_before(body[0], ir.node("Constant", [], {"value": value.const_value}, outputs=[value]))
    for node in body:
        node.metadata_props[SOURCE_OPERATOR] = f"aten.{operator}"
        for value in node.outputs:
            value.shape = None
    return body
