"""Which operators a provider has kernels for. `scripts/kernel_tables.py` reads the tables from the real wheels."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import resources

import onnx_ir as ir

from accelc.graph.edits import attribute, nodes_of
from accelc.graph.schemas import bound_types, schema_of


@dataclass(frozen=True)
class KernelTable:
    provider: str
    kernels: dict[str, dict[str, dict[str, str]]]
    """By operator, by the opset that defined this version of it, by type parameter: the types, between spaces."""

    def lacking(self, model: ir.Model) -> Iterator[ir.Node]:
        """The nodes without a kernel. The caller may edit the graph meanwhile."""
        opset = model.opset_imports[""]
        for node in nodes_of(model):
            if node.op_type != "Constant" and (self.refused_types(node, opset) != set() or self._is_exception(node)):
                yield node

    def refused_types(self, node: ir.Node, opset: int) -> set[str] | None:
        """The type parameters whose types keep the node off the device, or None if no type would do."""
        schema, allowed = schema_of(node.op_type, opset), self.types_of(node.op_type, opset)
        if schema is None or allowed is None:
            return None
        bound = bound_types(schema, node.inputs, node.outputs)
        return {name for name, types in bound.items() if name in allowed and not types <= allowed[name]}

    def types_of(self, op_type: str, opset: int) -> dict[str, set[str]] | None:
        schema = schema_of(op_type, opset)
        found = self.kernels.get(op_type, {}).get(str(schema.since_version)) if schema else None
        return None if found is None else {name: set(types.split()) for name, types in found.items()}

    def _is_exception(self, node: ir.Node) -> bool:
        """Limits that a provider applies after it has found a kernel, and that no table shows."""
        is_scatter = node.op_type in ("ScatterElements", "ScatterND")
        return self.provider == "dml" and is_scatter and attribute(node, "reduction", "none") != "none"


@cache
def kernel_table(provider: str) -> KernelTable | None:
    file = resources.files(__package__) / "tables" / f"{provider}.json"
    return KernelTable(provider, json.loads(file.read_bytes())["kernels"]) if file.is_file() else None
