"""Exports kept between runs. Each model has a folder, in which its graphs share their weights."""

from dataclasses import dataclass
from importlib.metadata import version

from accelc import __version__
from accelc.graph.store import Graph, open_graph
from accelc.sources.layouts import Layout
from accelc.support.cache import Cache
from accelc.support.files import short_hash

_REVISION = 2  # raise it when a change to the exporters or passes changes the canonical graph


@dataclass(frozen=True)
class Entry:
    """What an export left, besides its graph."""

    graph_name: str
    doubtful_sizes: dict[str, list[int]]
    notices: list[str]


class ExportCache:
    def __init__(self, fingerprint: str, framework_version: str) -> None:
        self._cache = Cache("exports", fingerprint)
        self.folder = self._cache.folder
        self._tools = (_REVISION, __version__, framework_version, *map(version, ("onnx", "onnx-ir", "onnxscript")))

    def find(self, layout: Layout) -> tuple[Graph, Entry] | None:
        found = self._cache.find(self._name(layout), Entry)
        return found and (open_graph(self.folder / found[0].graph_name), found[0])

    def add(self, layout: Layout, graph: Graph, entry: Entry) -> None:
        self._cache.add(self._name(layout), entry, graph.files)

    def _name(self, layout: Layout) -> str:
        return short_hash(repr((self._tools, layout.specs, layout.varying)))
