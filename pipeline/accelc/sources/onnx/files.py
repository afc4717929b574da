"""Reads an ONNX file that may be damaged, may be too new, or may point anywhere for its weights."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from accelc.graph.canonical import IR_VERSION
from accelc.graph.edits import MODULE
from accelc.runtime.errors import InputError
from accelc.runtime.inputs.files import FETCH_AGAIN, refuse_placeholder
from accelc.runtime.memory import require_memory
from accelc.sources.framework import model_errors

_NUMPY_KINDS = "biuf"


def read_onnx(path: Path) -> ir.Model:
    """Its functions are inlined, its initializers are not inputs, and its nodes' names are in their metadata."""
    damaged = InputError(f"{path} is cut off or damaged: it is not a whole ONNX model.", FETCH_AGAIN)
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise damaged from error
    if not proto.graph.output or not proto.opset_import:
        raise damaged
    with model_errors(f"{path} is not a valid ONNX model"):
        model = ir.from_proto(proto)
        _settle_versions(model, path)
        _locate_external_data(model, path)
        common.RemoveInitializersFromInputsPass()(model)
        if model.functions:
            common.InlinePass()(model)
        model.graph.sort()
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.type is not None and (not isinstance(value.type, ir.TensorType) or not _is_numeric(value.type.dtype)):
            raise InputError(
                f"{value.name!r} in {path} is of type {value.type}.",
                "accelc takes models whose inputs and outputs are tensors of integers, floats or booleans.",
            )
    for node in model.graph.all_nodes():
        node.domain = "" if node.domain == "ai.onnx" else node.domain
        node.metadata_props.setdefault(MODULE, node.name or node.outputs[0].name or node.op_type)
    return model


def external_files(model: ir.Model) -> list[Path]:
    return sorted({Path(tensor.path) for tensor in _external_tensors(model)})


def _is_numeric(dtype: ir.DataType) -> bool:
    return dtype != ir.DataType.UNDEFINED and dtype.numpy().isbuiltin == 1 and dtype.numpy().kind in _NUMPY_KINDS


def _settle_versions(model: ir.Model, path: Path) -> None:
    opset = model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx", 1))
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise InputError(
            f"{path} uses opset {opset}, and the installed onnx {onnx.__version__} knows opsets up to {newest}.",
            f"Export it again with opset {newest} or lower, or upgrade onnx and onnxruntime.",
        )
    # Later IR versions add only data types and device annotations. An engine that lacks a type says so by its name.
    model.ir_version = max(4, min(model.ir_version, IR_VERSION))


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    graphs = [*model.graphs(), *(function.graph for function in model.functions.values())]
    tensors: list[object] = [value.const_value for graph in graphs for value in graph.initializers.values()]
    tensors += [item.value for graph in graphs for node in graph for item in node.attributes.values()]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def _locate_external_data(model: ir.Model, path: Path) -> None:
    # A download cache links a model and its data, file by file, to one other folder.
    folders = (path.absolute().parent.resolve(), path.resolve().parent)
    tensors = list(_external_tensors(model))
    require_memory(f"Loading the weights of {path}", sum(tensor.nbytes for tensor in tensors))
    for tensor in tensors:
        location = str(tensor.location)
        file = (folders[0] / location).resolve()
        if PureWindowsPath(location).anchor or not any(file.is_relative_to(folder) for folder in folders):
            raise InputError(
                f"{path} points to {location!r} for its weights, which is outside its own folder.",
                "accelc refuses that, since a model could so copy any file of yours into an artifact.",
            )
        if not file.is_file():
            raise InputError(f"{path} keeps its weights in {location}, which is missing.", "Put it beside the model.")
        if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            refuse_placeholder(file)
            raise InputError(f"{file}, which holds the weights of {path}, is cut off.", FETCH_AGAIN)
        tensor.base_dir = folders[0]
