"""Runs an export's graph on ONNX Runtime's plainest kernels, as a yardstick, and measures how it amplifies rounding."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import onnx_ir as ir

from accelc.graph.nonfinite import keep_nan
from accelc.graph.reference import UNOPTIMISED
from accelc.graph.rounding import add_rounding_noise
from accelc.graph.store import Graph, save_graph
from accelc.runtime.errors import EngineError
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Array, Arrays
from accelc.workers.connection import Remote
from accelc.workers.runner import Loaded
from accelc.workers.worker import DeadlineError, Worker, WorkerDiedError

Pass = Callable[[ir.Model], bool]
"""Says whether it changed the graph."""

KEEPING_NAN: tuple[Pass, ...] = (keep_nan,)
_ROUNDING_AT_RANDOM: tuple[Pass, ...] = (add_rounding_noise, keep_nan)


class Reference:
    """One worker, started on first use, which holds one form of the graph at a time."""

    def __init__(self, graph: Graph, timeout: float) -> None:
        self._graph, self._timeout = graph, timeout
        self._worker: Worker | None = None
        self._loaded: tuple[tuple[Pass, ...], Remote[Loaded]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, feeds: Arrays, form: tuple[Pass, ...] = KEEPING_NAN) -> dict[str, Array]:
        try:
            return self._load(form).call(Loaded.run, dict(feeds))
        except (WorkerDiedError, DeadlineError):
            self.close()
            raise

    def rounded_at_random(self, inputs: Sequence[Arrays]) -> list[dict[str, Array]] | None:
        """None where that breaks the graph, as by changing a size."""
        try:
            return [self.run(feeds, _ROUNDING_AT_RANDOM) for feeds in inputs]
        except DeadlineError:
            raise
        except EngineError:
            return None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._loaded = None

    def _load(self, form: tuple[Pass, ...]) -> Remote[Loaded]:
        if self._loaded and self._loaded[0] == form:
            return self._loaded[1]
        worker = self._worker = self._worker or Worker(timeout=self._timeout)
        if self._loaded:
            self._loaded[1].call(Loaded.close)
            self._loaded = None
        graph = self._graph
        with tempfile.TemporaryDirectory(prefix="accelc-") as folder:
            model = graph.load()
            if sum(change(model) for change in form):
                graph = save_graph(model, Path(folder))
            worker.put(graph.files)
        self._loaded = form, worker.keep(Loaded, Plan("ort", "cpu", graph.name, settings=UNOPTIMISED))
        return self._loaded[1]
