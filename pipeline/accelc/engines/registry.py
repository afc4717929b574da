"""Every engine: accelc's own, and those that other packages offer under the entry point `accelc.engines`."""

from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from accelc.engines.base import Engine
from accelc.engines.openvino import OpenVinoEngine
from accelc.engines.ort.engine import OrtEngine
from accelc.engines.tinygrad import TinygradEngine
from accelc.engines.tvm.engine import TvmEngine
from accelc.runtime.errors import engine_errors

if TYPE_CHECKING:
    from accelc.graph.store import Graph


@cache
def engines() -> dict[str, Engine]:
    """By name. Of those that reach a target, the first is its default."""
    plugins = (plugin.load() for plugin in metadata.entry_points(group="accelc.engines"))
    return {kind.routes[0].engine: kind() for kind in (OrtEngine, TinygradEngine, OpenVinoEngine, TvmEngine, *plugins)}


def rewrite(graph: "Graph", names: Sequence[str], folder: Path) -> "Graph":
    from accelc.graph.store import save_graph

    if not names:
        return graph
    known = {name: place for engine in engines().values() for name, place in engine.rewrites.items()}
    model = graph.load()
    for name in names:
        with engine_errors(f"The rewrite {name!r} failed"):
            resolve_name(known[name])(model)
    return save_graph(model, folder)
