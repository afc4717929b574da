"""Writes the `Guards` with which a candidate behaves as those of every other engine do."""

import json
from pathlib import Path
from pkgutil import resolve_name

from onnx_ir.passes.common import NameFixPass

from accelc.engines.base import Candidate, Lapses, engine_name
from accelc.engines.registry import engines
from accelc.graph.integers import IntegerGuards
from accelc.graph.nonfinite import keep_nan, rounds_inputs
from accelc.graph.store import Graph, save_graph
from accelc.runtime.errors import engine_errors
from accelc.runtime.guards import GUARD, GUARDS, Guards
from accelc.runtime.records import to_json
from accelc.support.files import File, short_hash

_QUANTISING = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})


def guard(graph: Graph, candidate: Candidate, folder: Path) -> dict[str, File]:
    """The files that a plan needs for that, beside those of `graph`, whose weights they share."""
    lapses = engines()[candidate.engine].lapses(candidate.provider)
    quantises = not _QUANTISING.isdisjoint(graph.operators)
    rounds = quantises or ("Cast" in graph.operators and rounds_inputs(graph.load()))
    guards, files = Guards(graph.name, quantises=rounds), {}
    if lapses != Lapses():
        name = engine_name(candidate.engine, candidate.provider)
        with engine_errors(f"The graph cannot be guarded for {name}"):
            model = graph.load()
            is_mended = sum(resolve_name(mend)(model) for mend in lapses.mends)
            integers = IntegerGuards(model, name, lapses.follows_indices)
            integers.add(lapses.ignores_indices, lapses.narrow, lapses.through_floats, lapses.float_bits)
            on_inputs = tuple(limit for limit in integers.limits if not limit.name.startswith(GUARD))
            on_outputs = tuple(limit for limit in integers.limits if limit.name.startswith(GUARD))
            NameFixPass()(model)  # a rewrite may have given the same names to the same node's steps
            usual = save_graph(model, folder) if is_mended or on_outputs else graph
            is_kept = quantises or any(rewrite.startswith("keep-nan") for rewrite in candidate.rewrites)
            takes_floats = any(value.dtype and value.dtype.is_floating_point() for value in model.graph.inputs)
            needs_exact = takes_floats and not is_kept and keep_nan(model, lapses.loses_nan)
            exact = save_graph(model, folder) if needs_exact else None
        guards = Guards(usual.name, exact.name if exact else None, on_inputs, on_outputs, rounds)
        files = usual.files | (exact.files if exact else {})
    text = json.dumps(to_json(guards))
    path = folder / f"{GUARDS}{short_hash(text)}.json"
    path.write_bytes(text.encode())
    return files | {path.name: File.at(path)}
