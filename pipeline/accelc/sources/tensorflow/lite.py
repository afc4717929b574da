"""A TensorFlow Lite file. Its framework is TensorFlow Lite's interpreter."""

import copy
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from accelc.runtime.devices import usable_cores
from accelc.runtime.errors import InputError
from accelc.runtime.inputs.files import FETCH_AGAIN
from accelc.runtime.tensors import Array, Arrays
from accelc.sources.framework import Conversion, FrameworkModel, ModuleCall, Run, model_errors
from accelc.sources.layouts import Layout
from accelc.sources.tensorflow.exporter import convert_lite
from accelc.sources.tensorflow.files import choose_signature
from accelc.sources.tensorflow.model import declared_by
from accelc.support.files import File, short_hash

_FLOAT = schema.TensorType.FLOAT32
_EXPANDED = (
    "{} has 8-bit weights, for which TensorFlow Lite also rounds each layer's input to 8 bits. accelc computes with "
    "those weights in fp32, and is checked against TensorFlow Lite doing the same."
)
_DEQUANTISED = "Output {!r} of {} is quantised. The artifact gives the fp32 numbers that its integers stand for."


class LiteModel(FrameworkModel):
    framework = "TensorFlow Lite"
    version = tf.__version__

    def __init__(self, path: Path, signature: str | None, example: object) -> None:
        self._path, self._signature = path, signature
        with model_errors(f"{path} is a TensorFlow Lite file that is cut off or damaged", FETCH_AGAIN):
            model = flatbuffer_utils.read_model(str(path))
        _make_first(model, _subgraph_of(path, model, signature))
        self._names = _name_tensors(model)
        _refuse_state(path, model)
        self._notices = [_DEQUANTISED.format(name, path.name) for name in _dequantise_outputs(model)]
        self._content = self._original = bytes(flatbuffer_utils.convert_object_to_bytearray(model))
        if _expand_weights(model):
            self._notices.append(_EXPANDED.format(path.name))
            self._content = bytes(flatbuffer_utils.convert_object_to_bytearray(model))
        self._reference = self._interpreter(self._content, is_plain=True)
        self._served: Any = None
        details = self._reference.get_input_details()
        specs = [
            tf.TensorSpec([None if size < 0 else size for size in item["shape_signature"]], item["dtype"])
            for item in details
        ]
        self.inputs = declared_by([item["name"] for item in details], specs, example)

    def fingerprint(self) -> str:
        return short_hash(repr((File.at(self._path).sha256, self._signature)))

    def convert(self, layout: Layout, example: Arrays) -> Conversion:
        outputs = [item["name"] for item in self._reference.get_output_details()]
        with tempfile.TemporaryDirectory(prefix="accelc-", ignore_cleanup_errors=True) as folder:
            (file := Path(folder, "model.tflite")).write_bytes(self._content)
            model = convert_lite(file, layout, outputs, self._names)
        return Conversion(model, frozenset(), notices=tuple(self._notices))

    @contextmanager
    def running(self) -> Iterator[Run]:
        yield lambda feeds: _run(self._reference, feeds)

    @contextmanager
    def serving(self) -> Iterator[Run]:
        self._served = self._served or self._interpreter(self._original, is_plain=False)
        yield lambda feeds: _run(self._served, feeds)

    def trace(self, feeds: Arrays) -> list[ModuleCall]:
        interpreter = self._interpreter(self._content, is_plain=True, experimental_preserve_all_tensors=True)
        _run(interpreter, feeds)
        names = {item["index"]: item["name"] for item in interpreter.get_tensor_details()}
        return [
            ModuleCall(self._names.get(names[index], ""), [], [interpreter.get_tensor(index)])
            for operator in interpreter._get_ops_details() for index in operator["outputs"][:1]
        ]  # fmt: skip

    def _interpreter(self, content: bytes, is_plain: bool, **settings: bool) -> Any:
        """A plain one does without XNNPACK, which rounds in its own way and loses NaN."""
        kinds = tf.lite.experimental.OpResolverType
        resolver = kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES if is_plain else kinds.AUTO
        with model_errors(f"TensorFlow Lite cannot load {self._path}"), warnings.catch_warnings(action="ignore"):
            interpreter = tf.lite.Interpreter(
                model_content=content, experimental_op_resolver_type=resolver, num_threads=usable_cores(), **settings
            )
            interpreter.allocate_tensors()
        return interpreter


def _run(interpreter: Any, feeds: Arrays) -> dict[str, Array]:
    inputs = interpreter.get_input_details()
    if resized := [item for item in inputs if tuple(item["shape"]) != feeds[item["name"]].shape]:
        for item in resized:
            interpreter.resize_tensor_input(item["index"], feeds[item["name"]].shape)
        interpreter.allocate_tensors()
    for item in inputs:
        interpreter.set_tensor(item["index"], feeds[item["name"]])
    interpreter.invoke()
    return {
        item["name"]: np.asarray(interpreter.get_tensor(item["index"])) for item in interpreter.get_output_details()
    }


def _subgraph_of(path: Path, model: Any, signature: str | None) -> int:
    places = {item.signatureKey.decode(): item.subgraphIndex for item in model.signatureDefs or ()}
    if not model.subgraphs:
        raise InputError(f"{path} is a TensorFlow Lite file that is cut off or damaged.", FETCH_AGAIN)
    return int(places[choose_signature(path, list(places), signature)]) if places or signature else 0


def _make_first(model: Any, index: int) -> None:
    """The interpreter and tf2onnx both start from the first subgraph. No other refers to that of a signature."""
    chosen = [item for item in model.signatureDefs or () if item.subgraphIndex == index][:1]
    others = {item.subgraphIndex for item in model.signatureDefs or ()} - {0}
    model.subgraphs[0] = model.subgraphs[index]
    for other in others:
        model.subgraphs[other] = empty = schema.SubGraphT()
        empty.name, empty.tensors, empty.operators, empty.inputs, empty.outputs = f"unused{other}", [], [], [], []
    model.signatureDefs = chosen
    for item in chosen:
        item.subgraphIndex = 0


def _name_tensors(model: Any) -> dict[str, str]:
    """tf2onnx needs names that differ. Inputs and outputs get the signature's. Gives each tensor's former name."""
    main, former = model.subgraphs[0], {}
    public = {index: main.tensors[index].name for index in (*main.outputs, *main.inputs)}
    for signature in model.signatureDefs:
        public |= {item.tensorIndex: item.name for item in (*(signature.outputs or ()), *(signature.inputs or ()))}
    for place, graph in enumerate(model.subgraphs):
        graph.name = f"graph{place}"
        for index, tensor in enumerate(graph.tensors or ()):
            name = f"tensor{place}.{index}"
            if graph is main and public.get(index):
                name = re.sub(r":(\d+)$", r"_\1", public[index].decode().removesuffix(":0"))
            while name in former:
                name += "_output"
            former[name], tensor.name = (tensor.name or b"").decode().partition(";")[0], name
    return former


def _refuse_state(path: Path, model: Any) -> None:
    """Recurrent operators keep theirs in variable tensors."""
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            name = flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)
            if name == "ASSIGN_VARIABLE" or any(graph.tensors[i].isVariable for i in operator.inputs if i >= 0):
                raise InputError(
                    f"{path} keeps state between calls, in its {name} operator, and an artifact would drop it.",
                    "Give the Keras model or the SavedModel that it was made from.",
                )


def _dequantise_outputs(model: Any) -> list[str]:
    """Engines may differ by a step, and integers would have to match exactly. Gives the names of those it changed."""
    main, code = model.subgraphs[0], schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    places = {}
    for index in dict.fromkeys(main.outputs):
        if _is_quantised(steps := main.tensors[index]):
            result, operator = copy.copy(steps), schema.OperatorT()
            result.type, result.quantization, steps.name = _FLOAT, None, f"{steps.name}.steps"
            places[index] = len(main.tensors)
            operator.opcodeIndex, operator.inputs, operator.outputs = len(model.operatorCodes), [index], [places[index]]
            main.tensors.append(result)
            main.operators.append(operator)
    if places:
        model.operatorCodes.append(code)
    main.outputs = [places.get(index, index) for index in main.outputs]
    return [main.tensors[index].name for index in places.values()]


def _expand_weights(model: Any) -> bool:
    """Gives fp32 weights to the operators that have 8-bit weights and fp32 results. Says whether there were any."""
    found = False
    for graph in model.subgraphs:
        expanded: dict[int, int] = {}
        for operator in graph.operators or ():
            is_dequantising = flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex) == "DEQUANTIZE"
            if is_dequantising or not len(operator.outputs) or graph.tensors[operator.outputs[0]].type != _FLOAT:
                continue
            for index in operator.inputs:
                if index >= 0 and index not in expanded and _is_quantised_weight(model, graph.tensors[index]):
                    expanded[index] = len(graph.tensors)
                    graph.tensors.append(_as_floats(model, graph.tensors[index]))
            operator.inputs = [expanded.get(index, index) for index in operator.inputs]
            if hasattr(operator.builtinOptions, "asymmetricQuantizeInputs"):
                operator.builtinOptions.asymmetricQuantizeInputs = False
        found = found or bool(expanded)
    return found


def _is_quantised(tensor: Any) -> bool:
    return tensor.type != _FLOAT and tensor.quantization is not None and tensor.quantization.scale is not None


def _is_quantised_weight(model: Any, tensor: Any) -> bool:
    return (
        tensor.type == schema.TensorType.INT8
        and _is_quantised(tensor)
        and model.buffers[tensor.buffer].data is not None
    )


def _as_floats(model: Any, tensor: Any) -> Any:
    steps = np.frombuffer(bytes(model.buffers[tensor.buffer].data), np.int8).reshape(tensor.shape)
    along = [-1 if axis == tensor.quantization.quantizedDimension else 1 for axis in range(steps.ndim)]
    scale, zero = (np.reshape(item, along) for item in (tensor.quantization.scale, tensor.quantization.zeroPoint))
    buffer, result = schema.BufferT(), copy.copy(tensor)
    buffer.data = np.frombuffer(((steps - zero) * scale).astype(np.float32).tobytes(), np.uint8)
    result.name, result.type, result.quantization = f"{tensor.name}.fp32", _FLOAT, None
    result.buffer = len(model.buffers)
    model.buffers.append(buffer)
    return result
