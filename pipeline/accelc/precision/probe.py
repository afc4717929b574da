"""Runs graphs on the CPU, to see what flows through them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from accelc.graph.edits import sizes_of
from accelc.graph.reference import UNOPTIMISED, in_this_process
from accelc.graph.store import save_graph
from accelc.runtime.functions import Driver
from accelc.runtime.runner import Settings
from accelc.runtime.tensors import Array, Arrays

_MOST_BYTES_WATCHED = 1 << 30
_FUSED: Settings = {**UNOPTIMISED, "optimisation": "all", "round_weights": False}


class Probe:
    def __init__(self, folder: Path, driver: Driver | None = None, start: Arrays | None = None) -> None:
        self._folder, self._driver, self._start = folder, driver or Driver(), start or {}

    def run(self, model: ir.Model, batches: Iterable[Arrays], fuse: bool = True) -> Iterator[dict[str, Array]]:
        with in_this_process(save_graph(model, self._folder), _FUSED if fuse else UNOPTIMISED) as loaded:
            self._driver.reset(loaded, self._start)
            yield from (self._driver.run(loaded, batch) for batch in batches)

    def watch(
        self,
        model: ir.Model,
        values: Iterable[ir.Value],
        batches: Sequence[Arrays],
        see: Callable[[ir.Value, Array], None],
    ) -> None:
        """Shows `see` what each value holds for each batch."""
        outputs = list(model.graph.outputs)
        for group in _in_groups(dict.fromkeys(values)):
            model.graph.outputs.extend(value for value in group if value not in outputs and value.producer())
            try:
                for feeds, results in zip(batches, self.run(model, batches), strict=True):
                    arrays = {**feeds, **results}
                    for value in group:
                        see(value, arrays[str(value.name)])
            finally:
                model.graph.outputs[:] = outputs


def in_runs(names: Sequence[str], most: int) -> dict[str, Sequence[str]]:
    """Neighbours together, under a name for each run, since each is tried by itself."""
    length = math.ceil(len(names) / most) or 1
    runs = [names[start : start + length] for start in range(0, len(names), length)]
    return {run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}": run for run in runs}


def _in_groups(values: Iterable[ir.Value]) -> Iterator[list[ir.Value]]:
    group: list[ir.Value] = []
    size = 0
    for value in values:
        group.append(value)
        size += 4 * math.prod(sizes_of(value))
        if size > _MOST_BYTES_WATCHED:
            yield group
            group, size = [], 0
    if group:
        yield group
