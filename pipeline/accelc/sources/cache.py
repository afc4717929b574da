"""Exports kept between runs. Each model has a folder, in which its graphs share their weights."""

import json
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from accelc import __version__
from accelc.graph.store import Graph, open_graph
from accelc.runtime.files import atomic_write
from accelc.runtime.records import from_json, to_json
from accelc.sources.layouts import Layout
from accelc.support.cache import cache_folder
from accelc.support.files import File, short_hash

_REVISION = 2  # raise it when a change to the exporters or passes changes the canonical graph
_DAY = 24 * 3600
_LONGEST_UNUSED_SECONDS = 30 * _DAY
_MOST_BYTES = 10 << 30


@dataclass(frozen=True)
class Entry:
    """What an export left, besides its graph."""

    graph_sha256: str
    graph_name: str
    doubtful_sizes: dict[str, list[int]]
    notices: list[str]


class ExportCache:
    """Every file is written atomically and named by its content or key, so that two runs can share a folder."""

    def __init__(self, fingerprint: str, framework_version: str) -> None:
        self.folder = cache_folder() / "exports" / fingerprint
        self._tools = (_REVISION, __version__, framework_version, *map(version, ("onnx", "onnx-ir", "onnxscript")))
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.touch()

    def find(self, layout: Layout) -> tuple[Graph, Entry] | None:
        """Gives nothing if any file is missing or damaged."""
        try:
            entry = from_json(Entry, json.loads(self._index(layout).read_bytes()))
            if not _is_whole(File(self.folder / entry.graph_name, entry.graph_sha256)):
                return None
        except (OSError, ValueError):
            return None
        graph = open_graph(self.folder / entry.graph_name)
        damaged = [file for file in graph.weights.values() if not _is_whole(file)]
        for file in damaged:
            file.path.unlink(missing_ok=True)
        return None if damaged else (graph, entry)

    def add(self, layout: Layout, entry: Entry) -> None:
        with atomic_write(self._index(layout)) as partial:
            partial.write_text(json.dumps(to_json(entry)), encoding="utf-8")
        evict(self.folder.parent)

    def _index(self, layout: Layout) -> Path:
        return self.folder / f"{short_hash(repr((self._tools, layout.specs, layout.varying)))}.json"


def evict(exports: Path, most_bytes: int = _MOST_BYTES) -> None:
    """Removes the least recently used, but none used within a day, which a running compile may still be reading."""
    folders = []
    for folder in exports.iterdir():
        with suppress(FileNotFoundError):  # another run is evicting it, or finishing a file
            size = sum(file.stat().st_size for file in folder.rglob("*"))
            folders.append((time.time() - folder.stat().st_mtime, size, folder))
    total = 0
    for age, size, folder in sorted(folders):
        total += size
        if age > _LONGEST_UNUSED_SECONDS or (total > most_bytes and age > _DAY):
            shutil.rmtree(folder, ignore_errors=True)


def _is_whole(file: File) -> bool:
    return file.path.is_file() and File.at(file.path) == file
