"""Graphs on disk: a small ONNX file, and one file for each large tensor, all named by their content.

Graphs that have a tensor in common thus share its file, in an artifact and on the way to a worker.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from accelc.graph.derived import WEIGHTS, collapse, spelled_out
from accelc.runtime.files import atomic_write
from accelc.support.files import File, short_hash

_LARGEST_INLINE_BYTES = 16 * 1024


@dataclass(frozen=True)
class Graph:
    """A stored graph. Its files may lie in several folders; `files` says how to lay them out in one."""

    file: File
    weights: dict[str, File]
    """By the location that the ONNX file gives for each."""
    structure: str
    """A hash of operators, wiring, types and shapes, which fine-tuning leaves as it is."""
    operators: dict[str, int]
    former_structure: str = ""
    """Older logs may know it by this: its hash before saving rounded its attributes."""

    @property
    def name(self) -> str:
        return _graph_name(self.file.sha256)

    @property
    def files(self) -> dict[str, File]:
        return {self.name: self.file, **self.weights}

    def load(self) -> ir.Model:
        """A model of the caller's own. Large tensors stay on disk until they are read."""
        model = ir.load(self.file.path)
        for tensor in _external_tensors(model):
            tensor.base_dir = self.weights[str(tensor.location)].path.parent.parent
        collapse(model)
        return model


def save_graph(model: ir.Model, folder: Path) -> Graph:
    """Stores `model`, whose large tensors then point at their files. One that is stored already stays where it is."""
    with spelled_out(model):
        weights = _store_tensors(model, folder)
        proto = ir.to_proto(model)
    content = proto.SerializeToString(deterministic=True)
    sha256 = hashlib.sha256(content).hexdigest()
    path = folder / _graph_name(sha256)
    with atomic_write(path) as partial:
        partial.write_bytes(content)
    saved = _describe(ir.from_proto(proto), File(path, sha256), weights)  # as `open_graph` will find it
    return replace(saved, former_structure=_structure_hash(model))


def _store_tensors(model: ir.Model, folder: Path) -> dict[str, File]:
    weights: dict[str, File] = {}
    for value in _initializers(model):
        tensor = value.const_value
        if tensor is None or tensor.dtype == ir.DataType.STRING:
            continue
        if tensor.nbytes > _LARGEST_INLINE_BYTES:
            file = _stored_file(tensor) or _write_tensor(tensor, folder)
            location = f"{WEIGHTS}/{file.sha256}"
            weights[location] = file
            value.const_value = ir.ExternalTensor(
                location, 0, tensor.nbytes, tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()), name=value.name or "", base_dir=file.path.parent.parent,
            )  # fmt: skip
        elif isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=value.name)
    return weights


def open_graph(path: Path) -> Graph:
    """A graph that `save_graph` wrote, laid out in one folder."""
    model = ir.load(path)
    locations = {str(tensor.location) for tensor in _external_tensors(model)}
    weights = {location: File(path.parent / location, Path(location).name) for location in sorted(locations)}
    return _describe(model, File.at(path), weights)


def _graph_name(sha256: str) -> str:
    return f"graph-{sha256[:16]}.onnx"


def _describe(model: ir.Model, file: File, weights: dict[str, File]) -> Graph:
    collapse(model)
    operators = Counter(node.op_type for node in model.graph.all_nodes())
    return Graph(file, weights, _structure_hash(model), dict(operators))


def _initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    return [value.const_value for value in _initializers(model) if isinstance(value.const_value, ir.ExternalTensor)]


def _stored_file(tensor: ir.TensorProtocol) -> File | None:
    if isinstance(tensor, ir.ExternalTensor) and not tensor.offset:
        path = Path(tensor.path)
        if path.parent.name == WEIGHTS and len(path.name) == 64 and path.stat().st_size == tensor.nbytes:
            return File(path, path.name)
    return None


def _write_tensor(tensor: ir.TensorProtocol, folder: Path) -> File:
    content = tensor.tobytes()
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()  # or its mapped pages would count against the process to the end
    sha256 = hashlib.sha256(content).hexdigest()
    path = folder / WEIGHTS / sha256
    if not path.exists():
        with atomic_write(path) as partial:
            partial.write_bytes(content)
    return File(path, sha256)


def _structure_hash(model: ir.Model) -> str:
    numbers: dict[ir.Value, int] = {}

    def describe(value: ir.Value | None) -> object:
        if value is None:
            return None
        if (tensor := value.const_value) is None:
            return numbers.setdefault(value, len(numbers))
        # Small integer constants are shapes, axes and pads: structure, where other constants are weights.
        is_structure = tensor.dtype.is_integer() and tensor.size <= 16
        return tensor.dtype.name, tensor.shape.numpy(), tensor.numpy().tolist() if is_structure else None

    opaque = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS, ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)
    parts: list[object] = [(describe(value), str(value.dtype), str(value.shape)) for value in model.graph.inputs]
    for node in model.graph.all_nodes():
        attributes = sorted(
            (name, str(item.value)) for name, item in node.attributes.items() if item.type not in opaque
        )
        parts.append((node.domain, node.op_type, attributes, [describe(v) for v in (*node.inputs, *node.outputs)]))
    parts.append([describe(value) for value in model.graph.outputs])
    return short_hash(repr(parts))
