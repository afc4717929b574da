"""The passes that a candidate can name, which make its variant of the canonical graph."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import onnx_ir as ir

from accelc.graph.store import Graph, save_graph
from accelc.runtime.errors import engine_errors

# Each is a function that changes a model in place. Names are stored in tuning logs, so they never change meaning.
REWRITES = {
    "fold": "accelc.graph.fold:fold",
    "transformer-fusions": "accelc.engines.ort.rewrites:fuse_transformer",
    "for-dml": "accelc.engines.ort.rewrites:for_dml",
    "for-rocm": "accelc.engines.ort.rewrites:for_rocm",
    "for-cuda": "accelc.engines.ort.rewrites:for_cuda",
    "for-webgpu": "accelc.engines.ort.rewrites:for_webgpu",
    "for-tinygrad": "accelc.engines.ort.rewrites:for_tinygrad",
}


def rewrite(graph: Graph, names: Sequence[str], folder: Path) -> Graph:
    if not names:
        return graph
    model = graph.load()
    for name in names:
        with engine_errors(f"The rewrite {name!r} failed"):
            rewrite_named(name)(model)
    return save_graph(model, folder)


def rewrite_named(name: str) -> Callable[[ir.Model], None]:
    module, _, function = REWRITES[name].partition(":")
    found: Callable[[ir.Model], None] = getattr(import_module(module), function)
    return found
